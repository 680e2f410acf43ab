"""A test that tested nothing fails, and every failure names its cause."""

import asyncio
import contextlib
import sys

import pytest
from livekit.agents import Agent, AgentServer, AgentTask, RunContext, ToolError, function_tool
from livekit.plugins.faults import Call, ToolCall

from driver.apps import CHARGE, Teller, serve, session_of
from livekit_hardened import TeardownBudget, set_teardown_budget

pytestmark = pytest.mark.asyncio


@contextlib.asynccontextmanager
async def fails(pattern, app=Teller, **options):
    with pytest.raises(AssertionError, match=pattern):
        async with Call(app, **options) as call:
            yield call


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (ToolCall("chrage"), "offered no tool 'chrage'; did you mean 'charge'"),
        (ToolCall("charge", {"cent": 1}), "has no argument 'cent'; did you mean 'cents'"),
        (ToolCall("charge", {"cents": 1, "tips": 1}), "has no argument 'tips'"),
        (ToolCall("charge", {"cents": "many"}), "'charge' refused its arguments: .*cents"),
        (ToolCall("charge"), "'charge' refused its arguments: .*cents"),
        (ToolCall("crash"), r"error: tool 'crash' raised KeyError.* at .*apps.py:\d+ in crash"),
        (lambda ctx: 1 / 0, "a reply function raised ZeroDivisionError"),
    ],
)
async def test_a_reply_that_goes_wrong(reply, message):
    async with fails(message) as call:
        await call.say("Pay.", reply)


async def test_a_tool_that_raised_before_its_first_wait_is_no_moment():
    class Refusing(Teller):
        @function_tool
        async def refund(self):
            """Refund."""
            raise ToolError("no such order")

    async with fails("'refund' raised ToolError.* before its first wait", Refusing) as call:
        assert await call.say("Refund.", ToolCall("refund"), "Sorry.") == "Sorry."
        call.hang_up_at("tool refund")
        await call.say("Refund!", ToolCall("refund"))


async def test_a_point_that_is_never_visited():
    async with fails("'stt.clsoe' was never visited; did you mean 'stt.close'") as call:
        call.faults.hang("stt.clsoe")
    async with fails("'stt.connect' was never visited; every visit came before") as call:
        call.faults.fail("stt.connect")


async def test_a_moment_that_never_comes():
    async with fails("never reached 'tool chrage'; did you mean 'tool charge'") as call:
        call.hang_up_at("tool chrage")
        await call.say("Pay.", CHARGE)
    async with fails("never reached 'on_enter' again: it had passed already") as call:
        call.hang_up_at("on_enter")
    async with fails("never reached 'handoff'; there were only: .*speaking") as call:
        await call.say("Hello.", until="handoff")


async def test_a_reply_that_is_never_asked_for():
    async with fails("never asked for 'Two.'$") as call:
        await call.say("Hello.", "One.", "Two.")
        pytest.fail("say() should have raised")
    with pytest.raises(AssertionError, match="never asked for 'Hello'"):
        await Call(Teller, greeting="Hello").__aenter__()
    async with fails("never asked for 'Later.'") as call:
        call.script("Later.")
    stuck = r"never asked for 'Done.'; tool 'charge' was still waiting at .*apps.py"
    async with fails(stuck, lambda: Teller(seconds=1000), timeout=10) as call:
        await call.say("Pay.", CHARGE, "Done.")
    async with fails("never took the caller's turn", timeout=5) as call:
        call.faults.go_silent("stt.transcript")
        await call.say("Hello.", "Good day.")


async def test_an_entrypoint_that_starts_nothing():
    async def roomless(ctx):
        await session_of().start(Teller())

    async def broken(ctx):
        raise KeyError("CAL_API_KEY")

    async with contextlib.AsyncExitStack() as stack:
        with pytest.raises(AssertionError, match=r"pass room=ctx\.room"):
            await stack.enter_async_context(Call(roomless, timeout=5))
        with pytest.raises(AssertionError, match=r"entrypoint raised KeyError.* in broken") as info:
            await stack.enter_async_context(Call(broken))
    assert isinstance(info.value.__cause__, KeyError)


async def test_work_that_is_cancelled_is_lost():
    async with fails(r"lost: tool 'charge' was cancelled at .*apps.py:\d+ in charge") as call:
        set_teardown_budget(call.session, TeardownBudget(drain=1))
        call.hang_up_at("tool charge")
        await call.say("Pay.", CHARGE)


async def test_a_tool_that_the_hang_up_makes_raise_is_lost():
    class Careful(Teller):
        @function_tool
        async def pay(self, context: RunContext):
            """Pay."""
            await asyncio.sleep(1)
            if context.speech_handle.interrupted:
                raise RuntimeError("too late")

    async with fails("lost: tool 'pay' raised RuntimeError", Careful) as call:
        call.hang_up_at("tool pay")
        await call.say("Pay.", ToolCall("pay"))


async def test_a_result_that_is_not_in_the_history_is_lost():
    async with fails("lost: tool 'charge' finished, but the history lacks its result") as call:
        await call.say("Pay.", CHARGE)
        call.history.items.clear()


async def test_a_request_that_is_never_closed_is_named_with_its_line():
    class Summarising(Teller):
        async def on_exit(self):
            self.summary = [chunk async for chunk in self.session.llm.chat(chat_ctx=self.chat_ctx)]

    async with fails(r"leaked: left open: llm, opened at .*test_failures.py:\d+", Summarising):
        pass


async def test_a_task_that_the_caller_never_answered_is_no_loss():
    class Asking(Teller):
        async def on_enter(self):
            await AgentTask(instructions="")

    async with Call(Asking) as call:
        await call.say("Hello.")
    assert call.problems == []


async def test_an_error_that_the_test_scripted_is_expected():
    class Banking(Teller):
        @function_tool
        async def pay(self):
            """Pay."""
            await call.faults.at("bank")

    async with Call(Banking) as call:
        call.faults.fail("bank")
        await call.say("Pay.", ToolCall("pay"), "Sorry.")
    assert call.problems == []


async def test_what_a_job_leaves_behind():
    async def upload():
        await asyncio.sleep(1000)

    async def fail_unseen():
        raise KeyError

    async def extra(ctx, session):
        ctx.proc.userdata["tasks"] = [asyncio.create_task(f()) for f in (upload, fail_unseen)]
        ctx.add_shutdown_callback(upload)

    async with Call(serve(extra=extra), allow=[""]) as call:
        call.faults.hang("stt.close")
    for start in (
        "lost: shutdown callback upload never finished, and was waiting at ",
        "leaked: task test_what_a_job_leaves_behind.<locals>.upload, waiting at ",
        "error: task fail_unseen raised KeyError() at ",
        "leaked: left open: stt",
        "slow: the job did not end within 120 s",
    ):
        assert any(problem.startswith(start) for problem in call.problems), call.problems
    assert call.callbacks == []


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exceptions have no notes")
async def test_the_tests_own_failure_is_kept_and_explained():
    with pytest.raises(AssertionError, match="mine") as info:
        async with Call(Teller) as call:
            await call.say("Pay.", ToolCall("crash"))
            raise AssertionError("mine")
    assert "tool 'crash' raised KeyError" in info.value.__notes__[0]


async def test_misuse_is_named():
    with pytest.raises(TypeError, match="app must be"):
        Call("agent.py")
    with pytest.raises(ValueError, match="has no entrypoint"):
        Call(AgentServer())
    with pytest.raises(ValueError, match="need an entrypoint"):
        Call(Teller, metadata="{}")
    with pytest.raises(ValueError, match="is for an agent"):
        Call(serve(), session_options={"userdata": 1})
    with pytest.raises(TypeError, match="must return an Agent"):
        await Call(dict).__aenter__()
    with pytest.raises(RuntimeError, match="async with"):
        await Call(Teller).say("Hello.")
    async with Call(Teller) as call:
        with pytest.raises(TypeError, match="a reply is"):
            call.script({"tool": "charge"})
        with pytest.raises(RuntimeError, match="one at a time"):
            await Call(Teller).__aenter__()
    with pytest.raises(RuntimeError, match="only once"):
        await call.__aenter__()


async def test_the_fixture_names_the_async_way(hang_up):
    with pytest.raises(RuntimeError, match=r"async with livekit\.plugins\.faults\.Call"):
        hang_up.during_reply(Teller)


async def test_a_hook_with_the_wrong_signature_is_named():
    class Misspelt(Agent):
        async def on_user_turn_completed(self, turn_ctx, message):
            pass

    with pytest.raises(AssertionError, match=r"on_user_turn_completed raised TypeError"):
        async with Call(Misspelt(instructions="")) as call:
            await call.say("Hello.", expect_reply=False)
