"""What each metric counts, read from the Prometheus client's registry."""

import collections
import re
import threading
from unittest import mock

import pytest
from livekit.agents import Agent, APIStatusError, JobExecutorType, function_tool, job, llm, utils
from livekit.agents.ipc import proto
from livekit.agents.ipc.job_proc_lazy_main import _JobProc
from livekit.agents.voice.agent_session import SessionConnectOptions
from livekit.plugins import faults as fakes
from livekit.protocol.agent import Job
from prometheus_client import REGISTRY, Counter

from failover.rigs import REQUESTS, Rig
from failover.talk import Phone
from livekit_hardened import set_hedge_delay
from livekit_hardened.fixes.loop_restart.supervision import Loop
from livekit_hardened.fixes.metrics_export.zeros import LOOPS
from livekit_hardened.runtime import metrics
from support import ROOT, before, our_logs, reached, settle


def samples():
    found = (sample for family in REGISTRY.collect() for sample in family.samples)
    return collections.Counter({(s.name, *s.labels.values()): s.value for s in found})


@pytest.fixture
def counted():
    """What a metric has gained during the test, by its label values."""
    earlier = samples()

    def gained(name):
        gains = (samples() - earlier).items()
        return {key[1:]: gain for key, gain in gains if key[0] == f"lk_hardened_{name}"}

    return gained


class Clerk(Agent):
    def __init__(self, faults):
        super().__init__(instructions="")
        self.faults = faults

    @function_tool
    async def charge(self):
        """Charge the card."""
        await self.faults.at("tool")

    async def on_exit(self):
        await self.faults.at("hook")


async def hang_up_on_a_charge(faults):
    session = fakes.offline_session(faults, [fakes.ToolCall("charge")])
    await session.start(Clerk(faults))
    session.generate_reply(user_input="Pay.")
    await reached(faults, "tool")
    await session.aclose()
    await settle(70)
    return session


async def test_a_healthy_close_is_counted_and_nothing_else(faults, counted):
    await hang_up_on_a_charge(faults)
    assert counted("close_duration_seconds_count") == {("user_initiated", "false", "false"): 1}
    assert counted("work_cancelled_total") == counted("close_degraded_steps_total") == {}
    assert (counted("calls_total"), counted("calls_failed_total")) == ({(): 1}, {})


async def test_a_session_counts_as_a_call_each_time_that_it_really_starts(faults, counted):
    session = fakes.offline_session(faults)
    await session.aclose()
    assert counted("calls_total") == {}
    for _ in range(2):
        await session.start(Agent(instructions=""))
        await session.start(Agent(instructions=""))
        await session.aclose()
    assert counted("calls_total") == {(): 2}


@pytest.mark.parametrize(
    ("point", "recovers", "failed"),
    [("llm.request", False, {("outage",): 1}), ("llm.request", True, {}), ("tool", False, {})],
)
async def test_a_caller_who_gives_up_on_a_silent_agent(faults, counted, point, recovers, failed):
    session = fakes.offline_session(faults, [fakes.ToolCall("charge")])
    faults.hang(point)
    await session.start(Clerk(faults))
    await settle()
    session.input.audio.say("Pay.")
    await reached(faults, point)
    await settle(20)
    if recovers:
        faults.recover()
        await settle(20)
    await session.aclose()
    assert counted("calls_failed_total") == failed


async def test_an_error_during_a_close_does_not_fail_the_call(faults, counted):
    class Polite(Agent):
        async def on_exit(self):
            await self.session.generate_reply()

    options = SessionConnectOptions(max_unrecoverable_errors=0)
    session = fakes.offline_session(faults, conn_options=options)
    await session.start(Polite(instructions=""))
    faults.fail("llm.request", APIStatusError("no credit", status_code=402))
    await session.aclose()
    assert faults.visits("llm.request") == 1
    assert counted("calls_failed_total") == {}


@pytest.mark.parametrize(
    ("story", "failed"),
    [
        ("crash", {("crash",): 1}),
        ("start, crash", {("crash",): 1}),
        ("start, close, crash", {("crash",): 1}),
        ("start, error, crash", {("error",): 1}),
        ("start, end, crash", {}),
        ("start, end", {}),
    ],
)
async def test_a_job_is_one_call_and_fails_at_most_once(faults, counted, story, failed):
    options = SessionConnectOptions(max_unrecoverable_errors=0)
    session = fakes.offline_session(faults, conn_options=options)

    async def entrypoint(context):
        if "start" in story:
            await session.start(Agent(instructions=""), record=False)
        if "close" in story:
            await session.aclose()
        if "error" in story:
            faults.fail("llm.request", APIStatusError("no credit", status_code=402))
            session.generate_reply(user_input="Hello.")
            await settle(1)
        if "end" in story:
            context.shutdown("job crashed")
        if "crash" in story:
            raise KeyError

    await run_job(entrypoint)
    assert (counted("calls_total"), counted("calls_failed_total")) == ({(): 1}, failed)


async def run_job(entrypoint):
    runner = _JobProc(
        lambda _: None,
        entrypoint,
        None,
        session_end_timeout=300,
        executor_type=JobExecutorType.THREAD,
    )
    runner.initialize(proto.InitializeRequest(), mock.AsyncMock())
    start, requests = proto.StartJobRequest(), utils.aio.Chan()
    accepted = job.JobAcceptArguments(name="", identity="", metadata="")
    start.running_job = job.RunningJobInfo(accepted, Job(id="AJ_"), "ws://127.0.0.1", "", "", False)
    requests.send_nowait(start)
    await runner.entrypoint(requests)


def test_every_loop_has_a_series_from_the_start():
    def names(kind):
        return {vars(kind).get("name")}.union(*map(names, kind.__subclasses__()))

    assert names(Loop) - {None} == set(LOOPS)


async def test_slow_work_that_finishes_does_not_degrade_the_close(faults, counted):
    faults.delay("tool", 40)
    await hang_up_on_a_charge(faults)
    assert counted("close_duration_seconds_count") == {("user_initiated", "false", "false"): 1}
    assert counted("work_cancelled_total") == {}


@pytest.mark.parametrize("drain", ["", "5"])
@pytest.mark.parametrize("fault", ["hang", "swallow_cancellation"])
@pytest.mark.parametrize("kind", ["tool", "hook"])
async def test_cancelled_work_is_counted_once(faults, counted, monkeypatch, kind, fault, drain):
    monkeypatch.setenv("LIVEKIT_HARDENED_DRAIN_TIMEOUT", drain)
    getattr(faults, fault)(kind)
    session = await hang_up_on_a_charge(faults)
    await session.aclose()
    await session.aclose()
    assert counted("work_cancelled_total") == {(kind,): 1}


@pytest.mark.parametrize(("kind", "path"), REQUESTS)
async def test_an_outage_is_one_failover_and_no_race(faults, counted, kind, path):
    rig = Rig(faults, kind, path)
    faults.fail(rig.primary)
    assert [await rig.request(), await rig.request()] == [True, True]
    assert counted("failovers_total") == {(kind, "primary", "0"): 1}
    assert counted("races_total") == {}


@pytest.mark.parametrize(("kind", "path"), REQUESTS)
async def test_a_race_counts_its_winner_and_its_loser(faults, counted, kind, path):
    rig = Rig(faults, kind, path)
    set_hedge_delay(rig.adapter, 1)
    assert await rig.request()
    assert counted("races_total") == {}
    faults.delay(rig.primary, 3)
    assert await rig.request()
    faults.delay(rig.backup, 3)
    assert await rig.request()
    assert counted("races_total") == {
        (kind, *who, result): 1
        for who in (("primary", "0"), ("backup", "1"))
        for result in ("won", "lost")
    }
    assert counted("failovers_total") == {}


async def test_a_deaf_stt_stream_loses_a_race(faults, counted):
    async with Phone(faults, {}, {}) as phone:
        await phone.say("good morning")
        phone.primary.is_frozen = True
        await phone.say("my balance please", pause=11)
        await phone.say("thank you")
    assert counted("races_total") == {
        ("stt", "primary", "0", "lost"): 1,
        ("stt", "backup", "1", "won"): 1,
    }
    assert counted("failovers_total") == {}


@pytest.mark.skipif(before("1.6.5"), reason="the adapter came in 1.6.5")
async def test_two_realtime_models_of_one_name_differ_in_position(faults, counted):
    models = [fakes.RealtimeModel(faults) for _ in range(3)]
    session = llm.RealtimeModelFallbackAdapter(models).session()
    for model in models[:2]:
        model.disconnect()
        await settle()
    await session.aclose()
    assert counted("failovers_total") == {("realtime", "realtime", n): 1 for n in "01"}


@pytest.mark.skipif(before("1.9.0"), reason="the adapter came in 1.9.0")
async def test_a_decision_models_failover_is_counted(faults, counted):
    from livekit_hardened.confirm.decisions import Judges

    faults.fail("primary.evaluate")
    assert await Judges(faults).decide() == "backup"
    assert counted("failovers_total") == {("decision", "primary", "0"): 1}


def test_label_values_are_bounded(counted):
    metric = metrics.Metric("lk.hardened.bounded", "For this test", ("name",))
    for n in range(3 * metrics.MOST_LABEL_VALUES):
        metric.record(name=f"tenant {n}")
    counts = counted("bounded_total")
    assert counts.pop(("other",)) == 2 * metrics.MOST_LABEL_VALUES
    assert len(counts) == metrics.MOST_LABEL_VALUES


@pytest.mark.own_bug
async def test_a_directory_that_has_gone_costs_the_call_nothing(faults, monkeypatch, caplog):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", "/no/such/directory")
    rig = Rig(faults, "llm", "request")
    faults.fail(rig.primary)
    assert await rig.request()
    assert "/no/such/directory" in caplog.text


def test_the_docs_list_each_metric_and_no_other():
    declared = [value for value in vars(metrics).values() if isinstance(value, metrics.Metric)]
    page = (ROOT / "docs/monitoring.md").read_text()
    listed = re.findall(r"^\| `(lk\.hardened\.\S+)`", page, re.MULTILINE)
    assert sorted(listed) == sorted(metric.name for metric in declared)
    served = tuple(name.replace(".", "_") for name in listed)
    assert all(name.startswith(served) for name in re.findall(r"lk_hardened_\w+", page))


def test_a_directory_that_no_worker_has_created_costs_one_warning(caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path / "missing"))
    for _ in range(2):
        metrics.DEAD_AIR.record(1)
        metrics.STALLS.record(cause="tool")
    assert [record.levelname for record in our_logs(caplog)] == ["WARNING"]


def test_a_series_that_another_thread_creates_meanwhile_is_left_alone(monkeypatch, tmp_path):
    class Cause(str):
        def __str__(self):  # the client calls this as it creates our series
            thread = threading.Thread(target=lambda: Counter("theirs", "", registry=None).inc())
            thread.start()
            thread.join()
            return "ours"

    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    metrics.STALLS.record(cause=Cause("ours"))
    written = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert (b"ours" in written, b"theirs" in written) == (True, False)
