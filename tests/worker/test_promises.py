"""The timeline in docs/deploying.md at its default limits: upstream's job, on virtual time."""

import asyncio
import inspect
import math
import re
from types import SimpleNamespace

import pytest
from livekit.agents import AgentServer, JobExecutorType, job, utils
from livekit.agents.ipc import job_proc_lazy_main, proto
from livekit.plugins.faults import ToolCall, offline_session
from livekit.protocol import agent

from livekit_hardened import TeardownBudget, close_report, set_teardown_budget
from livekit_hardened.fixes.job import supervisor
from support import ends_within, events, now, python, reached, settle
from teardown.sites import Caller
from teardown.test_promises import note_cancellation, run_sample, sample
from teardown.test_slow_work import step_named
from worker.cloud import Cloud
from worker.test_shutdown import assert_delivered


class Job:
    """Points: `entrypoint`, `on_session_end`, `callback`, and the agent's own."""

    def __init__(self, faults):
        self.faults, self.began, self.zero = faults, {}, 0.0

    async def start(self, session_end_timeout=300):
        self.session = offline_session(
            self.faults, [ToolCall("look_up")], session_close_transcript_timeout=0
        )
        self.closes, self._requests = events(self.session, "close"), utils.aio.Chan()
        runner = job_proc_lazy_main._JobProc(
            lambda process: None,
            self._entrypoint,
            lambda context: self._at("on_session_end"),
            session_end_timeout=session_end_timeout,
            executor_type=JobExecutorType.THREAD,
        )
        runner.initialize(proto.InitializeRequest(), self)
        self._running = asyncio.create_task(runner.entrypoint(self._requests))
        accepted = job.JobAcceptArguments(name="", identity="", metadata="")
        info = job.RunningJobInfo(accepted, agent.Job(id="AJ_"), "ws://127.0.0.1", "", "", False)
        start = proto.StartJobRequest()
        start.running_job = info
        self._requests.send_nowait(start)
        await reached(self.faults, "entrypoint")
        self.zero = now()
        return self

    async def send(self, message):
        """To the worker."""

    async def _entrypoint(self, context):
        self.context = context
        context.add_shutdown_callback(lambda: self._at("callback"))
        await self.session.start(Caller(self.faults), record=False)
        await self._at("entrypoint")

    async def _at(self, point):
        self.began[point] = now() - self.zero
        if point == "on_session_end":
            self.closes_before_session_end = len(self.closes)
        await self.faults.at(point)

    async def call_a_tool(self):
        self.session.generate_reply(user_input="hello")
        await reached(self.faults, "agent.tool")
        self.zero = now()

    async def ends(self):
        await ends_within(1000, self._running)

    def ask_to_end(self, shutdown_process_timeout=10, *, hurry=False):
        request = proto.ShutdownRequest()
        supervisor._terms.set(request, supervisor.Terms(shutdown_process_timeout, hurry))
        self._requests.send_nowait(request)


def test_the_default_limits_are_upstreams():
    defaults = {name: p.default for name, p in inspect.signature(AgentServer).parameters.items()}
    assert defaults["drain_timeout"] in (30 * 60, 60 * 60)
    assert (defaults["session_end_timeout"], defaults["shutdown_process_timeout"]) == (300, 10)


@pytest.mark.parametrize(
    ("point", "fault", "next_stage", "seconds"),
    [
        pytest.param("entrypoint", "hang", "on_session_end", 15, id="2"),
        pytest.param("entrypoint", "swallow_cancellation", "on_session_end", 15 + 120, id="3"),
        pytest.param("vad.close", "hang", "on_session_end", 20 + 5, id="4, provider"),
        pytest.param("agent.on_exit", "hang", "on_session_end", 60, id="4"),
        pytest.param("agent.on_exit", "swallow_cancellation", "on_session_end", 65, id="4, stuck"),
        pytest.param("on_session_end", "hang", "callback", 300, id="5"),
        pytest.param("on_session_end", "swallow_cancellation", "callback", 305, id="5, stuck"),
    ],
)
async def test_how_long_each_stage_may_take(faults, point, fault, next_stage, seconds):
    getattr(faults, fault)(point)
    running = await Job(faults).start()
    running.ask_to_end()
    await running.ends()
    assert running.began[next_stage] == pytest.approx(seconds, abs=0.5)
    assert (len(running.closes), faults.visits("callback")) == (1, 1)


async def test_a_given_drain_shortens_stages_3_and_4(faults, monkeypatch):
    monkeypatch.setenv("LIVEKIT_HARDENED_DRAIN_TIMEOUT", "8")
    faults.swallow_cancellation("entrypoint")
    faults.hang("agent.on_exit")
    running = await Job(faults).start()
    running.ask_to_end()
    await running.ends()
    assert running.began["on_session_end"] == pytest.approx(15 + 8 + 8, abs=0.5)


async def test_a_short_session_end_timeout_leaves_a_tenth_to_unwind(faults):
    faults.swallow_cancellation("on_session_end")
    running = await Job(faults).start(session_end_timeout=10)
    running.ask_to_end()
    await running.ends()
    assert running.began["callback"] == pytest.approx(11, abs=0.1)


@pytest.mark.parametrize(("window", "seconds"), [(10, 2.5), (100, 5)])
async def test_leaving_the_room_goes_on_beside_the_callbacks(faults, monkeypatch, window, seconds):
    running = await Job(faults).start()
    monkeypatch.setattr(running.context.room, "isconnected", lambda: True)
    monkeypatch.setattr(running.context.room, "_drain_rpc_invocation_tasks", asyncio.Event().wait)
    cancelled = note_cancellation(faults, "callback")
    running.ask_to_end(window)
    await running.ends()
    assert running.began["callback"] == pytest.approx(seconds, abs=0.1)
    assert cancelled == [pytest.approx(running.zero + window, abs=0.1)]


@pytest.mark.parametrize(
    ("session_end_timeout", "asked_at", "seconds"), [(3, None, 300), (400, None, 400), (3, 50, 60)]
)
async def test_the_callbacks_of_a_job_that_ends_by_itself(
    faults, session_end_timeout, asked_at, seconds
):
    cancelled = note_cancellation(faults, "callback")
    running = await Job(faults).start(session_end_timeout)
    running.context.shutdown()
    if asked_at:
        await settle(asked_at)
        running.ask_to_end()
    await running.ends()
    assert cancelled == [pytest.approx(running.zero + seconds, abs=0.1)]


@pytest.mark.parametrize(
    ("budget", "job_ends_at", "seconds"),
    [
        (TeardownBudget(), 20, 20 + 60),
        (TeardownBudget(), 100, 120),
        (TeardownBudget(finish=math.inf), 0, 60),
        (TeardownBudget(finish=200), 0, 200),
        (TeardownBudget(100), 0, 100),
    ],
)
async def test_when_the_end_of_a_job_cancels_a_tool(faults, caplog, budget, job_ends_at, seconds):
    cancelled = note_cancellation(faults, "agent.tool")
    running = await Job(faults).start()
    set_teardown_budget(running.session, budget)
    await running.call_a_tool()
    running.session.shutdown()
    await settle(job_ends_at)
    running.ask_to_end()
    await running.ends()
    assert cancelled == [pytest.approx(running.zero + seconds, abs=0.01)]
    assert running.closes_before_session_end == 1
    assert "timed out" not in caplog.text


async def test_a_70_s_tool_finishes_although_the_room_ends_after_20(faults):
    faults.delay("agent.tool", 70)
    running = await Job(faults).start()
    await running.call_a_tool()
    running.session.shutdown(drain=False)
    await settle(20)
    running.ask_to_end()
    await running.ends()
    assert 70 <= running.began["on_session_end"] < 71
    assert not close_report(running.session).degraded


async def test_a_job_does_not_repeat_a_toolsets_close_that_failed(faults):
    faults.fail("agent_tools.close")
    running = await Job(faults).start()
    await running.session.aclose()
    running.ask_to_end()
    await running.ends()
    assert faults.visits("agent_tools.close") == 1


async def test_a_job_in_a_hurry_cancels_a_tool_within_80_percent_of_its_time(faults):
    cancelled = note_cancellation(faults, "agent.tool")
    running = await Job(faults).start()
    await running.call_a_tool()
    running.ask_to_end()
    await settle(5)
    running.ask_to_end(hurry=True)
    await running.ends()
    assert 5 < cancelled[0] - running.zero <= running.began["on_session_end"] <= 5 + 8


async def test_the_end_of_a_job_cuts_a_long_goodbye_short(faults):
    running = await Job(faults).start()
    speaker = running.session.output.audio
    running.session.say("word " * 700)
    running.session.shutdown(drain=True)
    running.context.shutdown()
    await running.ends()
    assert speaker.played == pytest.approx(60, abs=0.5)


async def test_a_session_that_closed_first_keeps_its_reason_and_the_job_goes_on(faults):
    running = await Job(faults).start()
    await running.session.aclose()
    await settle(1000)
    assert "on_session_end" not in running.began
    running.ask_to_end()
    await running.ends()
    assert [close.reason.value for close in running.closes] == ["user_initiated"]


@pytest.mark.parametrize(("exit_takes", "outcome"), [(9.5, "ok"), (1000, "cancelled")])
async def test_a_second_session_answers_on_session_end_and_closes_afterwards(
    faults, exit_takes, outcome
):
    second, notes = offline_session(faults, ["A fine call."], stt=None), []
    second.on("close", lambda event: notes.append(event.reason.value))

    async def take_notes():
        notes.append((await second.run(user_input="Notes?")).events[-1].item.text_content)

    faults.call("entrypoint", lambda: second.start(Caller(faults, "next"), record=False))
    faults.call("on_session_end", take_notes)
    faults.delay("next.on_exit", exit_takes)
    running = await Job(faults).start()
    running.ask_to_end(10)
    await running.ends()
    assert notes == ["A fine call.", "job_shutdown"]
    assert step_named(second, "Caller.on_exit").outcome == outcome
    assert now() - running.zero <= running.began["callback"] + 11


async def test_the_settings_for_a_30_s_grace_period_with_everything_stuck(faults, monkeypatch):
    server = (await run_sample("deploying.md", "AgentServer(", AgentServer=SimpleNamespace)).server
    pod = sample("deploying.md", "terminationGracePeriodSeconds: 30")
    for name, value in re.findall(r'name: (LIVEKIT\w+), value: "(\d+)"', pod):
        monkeypatch.setenv(name, value)
    for point in ("agent.on_exit", "vad.close", "on_session_end", "callback"):
        faults.swallow_cancellation(point)
    running = await Job(faults).start(server.session_end_timeout)
    await settle(server.drain_timeout)
    running.ask_to_end(server.shutdown_process_timeout)
    await running.ends()
    assert 27 <= now() - running.zero <= 29


async def test_the_settings_for_payments_with_everything_stuck(faults):
    for point in ("agent.on_exit", "vad.close", "on_session_end", "callback"):
        faults.swallow_cancellation(point)
    running = await Job(faults).start(session_end_timeout=3)
    await settle(5)
    running.ask_to_end(8)
    await running.ends()
    assert 81 <= now() - running.zero <= 83


def test_the_line_for_a_dockerfile_fails_on_a_bad_setting():
    assert "STRICT=1 python -m livekit_hardened" in sample("deploying.md", "RUN ")
    result = python("-m", "livekit_hardened", STRICT="1", CLOSE_TIMEOUT="soon")
    assert (result.returncode, "CLOSE_TIMEOUT='soon'" in result.stderr) == (1, True)


@pytest.mark.real_time
async def test_only_an_entrypoint_that_raises_before_the_end_fails_its_job(tmp_path):
    plans = {"early": {}, "late": {"ends itself": True}}
    async with Cloud(tmp_path).serving(executor="process") as cloud:
        jobs = [
            await cloud.start_job(f"AJ_{name}", {"faults": {"entrypoint": "fail"}} | plan)
            for name, plan in plans.items()
        ]
        for each in jobs:
            assert await each.ends_within(40)
            assert_delivered(each)
    assert [each.status for each in jobs] == ["JS_FAILED", "JS_SUCCESS"]
    assert "non-zero exit code 1" in jobs[0].log
