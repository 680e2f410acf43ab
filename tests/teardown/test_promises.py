"""What docs/teardown.md and docs/differences.md say of a close, where no other test holds it."""

import ast
import asyncio
import inspect
import re
import sys
from types import SimpleNamespace

import pytest
from livekit.agents import Agent, JobContext, RunContext, function_tool, llm
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall, offline_session

from livekit_hardened import TeardownBudget, close_report, set_teardown_budget
from support import ROOT, ends_within, events, now, reached, settle
from teardown.contract import closes_in_time, hang_up
from teardown.sites import Phone, calls
from teardown.test_slow_work import charging, outputs, step_named, takes


def sample(page, containing):
    """The one code block of a page under docs/ that has this text."""
    blocks = re.findall(r"^```\w*\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)
    [block] = [block for block in blocks if containing in block]
    return block


async def run_sample(page, containing, **names):
    """Returns the names that it has defined."""
    code = compile(sample(page, containing), page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(running := eval(code, names)):
        await running
    return SimpleNamespace(**names)


def note_cancellation(faults, point):
    """Hang at `point`. The list gets the time at which that is cancelled."""
    times = []

    async def wait():
        try:
            await asyncio.Event().wait()
        finally:
            times.append(now())

    faults.call(point, wait, times=1)
    return times


async def in_a_tool(faults):
    phone = Phone(faults)
    await phone.start()
    await calls("look_up")(phone)
    await reached(faults, "agent.tool")
    return phone


# The code samples


@pytest.mark.parametrize(("seconds", "is_unknown"), [(117, False), (121, True)])
async def test_the_payment_is_reconciled_only_if_its_outcome_is_unknown(
    faults, seconds, is_unknown
):
    charged, reconciled = [], []

    class Bank:
        async def charge(self, cents, idempotency_key):
            charged.append(idempotency_key)
            await faults.at("bank")
            return "Paid."

        async def reconcile(self, idempotency_key):
            reconciled.append(idempotency_key)

    imports = {n.__name__: n for n in (Agent, JobContext, RunContext, function_tool)}
    app = await run_sample("teardown.md", "class Teller", bank=Bank(), **imports)
    session = offline_session(faults, [ToolCall("charge", {"cents": 100})])
    await session.start(app.Teller(instructions=""))
    faults.delay("bank", seconds)
    session.generate_reply(user_input="Pay.")
    await reached(faults, "bank")
    await closes_in_time(session, work=True)
    report = SimpleNamespace(chat_history=session.history)
    await app.on_session_end(SimpleNamespace(make_session_report=lambda: report))
    assert (len(charged), reconciled) == (1, charged * is_unknown)


async def test_the_budget_in_the_sample(faults):
    cancelled = note_cancellation(faults, "agent.tool")
    phone = await in_a_tool(faults)
    await run_sample("teardown.md", "set_teardown_budget(", session=phone.session)
    began = now()
    await ends_within(305.5, phone.session.aclose())
    assert cancelled == [pytest.approx(began + 300, abs=0.01)]


async def test_the_report_is_printed_as_shown(faults, capsys):
    def shape(report):
        return re.sub(r"\(\w+\)|[\d.]+ s|at \S+ in \w+|\w+(?=\.on_exit)", "_", report).splitlines()

    session = await charging(faults, takes(1000))
    await run_sample("teardown.md", "def on_close", session=session)
    await closes_in_time(session, work=True)
    shown = shape(sample("teardown.md", "forced close ("))
    assert set(shown[:-1]) <= set(shape(capsys.readouterr().out))


# Budgets


async def test_a_sessions_budget_replaces_all_three_variables(faults, monkeypatch):
    monkeypatch.setenv("LIVEKIT_HARDENED_FINISH_TIMEOUT", "200")
    cancelled = note_cancellation(faults, "agent.tool")
    phone = await in_a_tool(faults)
    set_teardown_budget(phone.session, TeardownBudget(close=1))
    began = now()
    await phone.session.aclose()
    assert cancelled == [pytest.approx(began + 120, abs=0.01)]


async def test_budgets_are_read_when_the_close_begins(faults, monkeypatch):
    cancelled = note_cancellation(faults, "agent.tool")
    phone = await in_a_tool(faults)
    monkeypatch.setenv("LIVEKIT_HARDENED_DRAIN_TIMEOUT", "7")
    began = now()
    phone.session.shutdown()
    await settle()
    monkeypatch.setenv("LIVEKIT_HARDENED_DRAIN_TIMEOUT", "2")
    await phone.session.aclose()
    assert cancelled == [pytest.approx(began + 7, abs=0.01)]


@pytest.mark.parametrize(
    ("point", "options"),
    [("stt.close", {}), ("realtime.close", {"realtime": True}), ("track.close", {})],
)
async def test_when_a_slow_release_is_cancelled(faults, scripted_parts, point, options):
    phone = Phone(faults, **options)
    await phone.start_in_a_room()
    cancelled, began = note_cancellation(faults, point), now()
    await closes_in_time(phone.session)
    assert 24.5 <= cancelled[0] - began <= 25
    assert {"timed_out", "cancelled"} & {s.outcome for s in close_report(phone.session).steps}


async def test_a_toolsets_setup_is_cancelled_when_finish_runs_out(faults):
    phone, cancelled = Phone(faults), note_cancellation(faults, "next_tools.setup")
    await phone.start()
    await phone.hand_off()
    await reached(faults, "next_tools.setup")
    began = now()
    await closes_in_time(phone.session, work=True)
    assert 120 <= cancelled[0] - began <= 121


# Tools


@pytest.mark.regression(until="1.6.5")
async def test_the_result_of_a_tool_that_ends_within_drain_is_kept(faults):
    session = await charging(faults, takes(10))
    await closes_in_time(session)
    assert outputs(session.history) == [("Paid.", False)]


@pytest.mark.regression(until="1.6.6")
async def test_the_result_of_a_tool_that_returned_while_its_reply_played_is_kept(faults):
    phone = Phone(faults)
    await phone.start()

    @function_tool
    async def pay():
        """Take the payment."""
        await faults.at("paid")
        return "Paid."

    async def speak_and_call(*request):
        yield "One moment. " * 20
        async for chunk in Agent.default.llm_node(phone.agent, *request):
            yield chunk

    phone.agent.llm_node = speak_and_call
    await phone.agent.update_tools([pay])
    await phone.reply(ToolCall("pay"))
    await reached(faults, "paid")
    await settle()
    assert phone.session.agent_state == "speaking"
    await closes_in_time(phone.session)
    for history in (phone.session.history, phone.agent.chat_ctx):
        assert outputs(history) == [("Paid.", False)]


async def test_a_finish_that_is_shorter_than_drain_counts_as_drain(faults):
    session = await charging(faults, takes(15))
    set_teardown_budget(session, TeardownBudget(finish=0))
    await closes_in_time(session)
    assert outputs(session.history)[-1] == ("Paid.", False)


@pytest.mark.parametrize(
    ("through", "is_spared"),
    [
        pytest.param(lambda task: task, True, id="await"),
        pytest.param(asyncio.shield, True, id="shield"),
        pytest.param(asyncio.gather, False, id="gather"),
        pytest.param(
            lambda task: asyncio.wait_for(task, 500), sys.version_info >= (3, 12), id="wait_for"
        ),
    ],
)
async def test_whether_a_cancelled_tool_takes_a_task_with_it(faults, through, is_spared):
    task = asyncio.create_task(asyncio.sleep(1000))
    faults.call("agent.tool", lambda: through(task))
    phone = await in_a_tool(faults)
    await closes_in_time(phone.session, work=True)
    assert task.cancelled() != is_spared


async def test_a_task_that_a_toolsets_aclose_awaits_is_cancelled_with_it(faults):
    phone, task = Phone(faults), asyncio.create_task(asyncio.sleep(1000))
    faults.call("agent_tools.close", lambda: task)
    await phone.start()
    await closes_in_time(phone.session, work=True)
    assert task.cancelled()


# Starting, and waiting for a close


async def test_a_tool_that_awaits_aclose_goes_on_at_once(faults):
    async def end_the_call(context):
        await settle()
        began = now()
        await context.session.aclose()
        seen.append((now() - began, len(closes)))

    session, seen = await charging(faults, end_the_call), []
    closes = events(session, "close")
    await settle(10)
    assert (seen, len(closes)) == ([(0, 0)], 1)


@pytest.mark.parametrize(("through", "seconds"), [("await", (3, 3.5)), ("event", (120, 125.5))])
async def test_how_long_a_circular_wait_lasts(faults, through, seconds):
    phone, closed, took = Phone(faults), asyncio.Event(), []

    async def end_the_call():
        began = now()
        await phone.session.aclose()
        took.append(now() - began)
        closed.set()

    async def tool():
        task = asyncio.create_task(end_the_call())
        await (task if through == "await" else closed.wait())

    faults.call("agent.tool", tool)
    await phone.start()
    await calls("look_up")(phone)
    await ends_within(130, closed.wait())
    assert seconds[0] <= took[0] <= seconds[1]


# Reports and retries


async def test_a_release_that_timed_out_is_retried_within_close(faults):
    phone = Phone(faults, realtime=True)
    await phone.start()
    faults.hang("realtime.close", times=2)
    began, seen = now(), []
    for limit in (25.5, 5.5, 0.1):
        await ends_within(limit, phone.session.aclose())
        step = step_named(phone.session, "realtime session")
        seen.append((step.outcome, step.attempts, step.pending))
    assert seen == [("timed_out", 1, True), ("timed_out", 2, True), ("ok", 3, False)]
    assert close_report(phone.session).duration == pytest.approx(now() - began, abs=0.01)


async def test_the_latest_32_streams_that_failed_to_close_are_retried(faults):
    model = fakes.LLM(faults, name="helper")

    async def ask_often():
        for _ in range(40):
            with pytest.raises(ValueError, match="scripted"):
                await model.chat(chat_ctx=llm.ChatContext()).collect()

    faults.fail("helper.close", ValueError("scripted"), times=40)
    faults.call("agent.tool", ask_often)
    phone = await in_a_tool(faults)
    await settle(10)
    await hang_up(phone.session)
    assert faults.still_open == ["helper"] * 8


async def test_only_the_applications_own_aclose_retries(faults):
    phone = Phone(faults)
    faults.fail("agent_tools.close")
    async with phone.session:
        await phone.start()
        await phone.session.aclose()
        phone.session.shutdown()
        await settle()
    assert faults.visits("agent_tools.close") == 1
    await phone.session.aclose()
    assert faults.visits("agent_tools.close") == 2


async def test_a_stuck_toolset_is_cancelled_before_the_close_event(faults):
    phone, cancelled = Phone(faults), note_cancellation(faults, "agent_tools.close")
    phone.session.on("close", lambda: cancelled.append("close"))
    await phone.start()
    began = now()
    await phone.session.aclose()
    assert cancelled == [pytest.approx(began + 120, abs=0.01), "close"]


async def test_a_result_that_the_application_masks_or_removes_stays_so(faults):
    def mask(event):
        for output in event.function_call_outputs:
            output.output = "masked"

    def scrub():
        seen.extend(outputs(session.history))
        session.history.items.clear()

    session, seen = await charging(faults, takes(3)), []
    session.on("function_tools_executed", mask)
    session.on("close", scrub)
    await session.aclose()
    assert set(seen) <= {("masked", False)}
    assert session.history.items == []


async def test_a_watcher_that_a_tool_only_races_waits_for_the_whole_close(faults):
    async def pay_unless_closed(context):
        async def watch():
            await settle()
            await context.session.aclose()

        payment = asyncio.create_task(asyncio.sleep(15, "Paid."))
        racing = [payment, asyncio.create_task(watch())]
        await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
        return payment.result() if payment.done() else "Called off."

    session = await charging(faults, pay_unless_closed)
    await settle(30)
    assert outputs(session.history)[-1] == ("Paid.", False)
