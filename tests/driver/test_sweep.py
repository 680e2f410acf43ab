"""A sweep finds the moments at which a hang-up does harm, and only those."""

import asyncio
import re

import pytest
from livekit.agents import RunContext, StopResponse, function_tool
from livekit.plugins.faults import Call, ToolCall

from driver.apps import CHARGE, UPSTREAMS_LOSS, Teller
from support import ROOT, python

in_a_loop = pytest.mark.asyncio


async def pay(call):
    await call.say("Pay.", CHARGE, "Done.")
    assert call.heard == ["Done."]  # never reached in a call that is cut short


@in_a_loop
async def test_a_sound_agent_passes_and_each_call_is_returned():
    paid = []

    def check(call):
        assert paid == ([500] if "tool charge" in call.moments else paid[:1])

    call = Call(lambda: Teller(paid), allow=UPSTREAMS_LOSS)
    calls = await call.sweep(pay, before=lambda _: paid.clear(), check=check)
    *moments, end = calls
    assert moments == calls[end].moments
    assert all(moment in calls[moment].moments for moment in moments)
    assert (calls["tool charge"].heard, calls[end].heard) == ([], ["Done."])


@in_a_loop
async def test_each_harm_is_reported_with_its_moments():
    class Careless(Teller):
        @function_tool
        async def order(self, context: RunContext):
            """Order."""
            self.music = asyncio.create_task(asyncio.sleep(1000))
            await asyncio.sleep(1)
            if context.speech_handle.interrupted:
                self.music.cancel()
                return
            await asyncio.sleep(1)
            if not context.speech_handle.interrupted:
                self.music.cancel()

    async def order(call):
        await call.say("Order.", ToolCall("order"), expect_reply=False)

    def check(call):
        assert call.history.messages(), "an empty history"

    with pytest.raises(AssertionError) as info:
        await Call(Careless).sweep(order, check=check)
    text = str(info.value)
    assert re.search(r"leaked: task sleep.*\n    at 'tool order at test_sweep.py:\d+'$", text), text
    assert re.search(
        r"lost: the check failed: .*an empty history\n    at 'Careless.on_enter'", text
    )


@in_a_loop
async def test_words_that_a_hang_up_drops_are_lost():
    class Forgetful(Teller):
        async def on_user_turn_completed(self, turn_ctx, new_message):
            await asyncio.sleep(1)
            if self.session._closing:
                raise StopResponse

    lost = r"'Hi' was transcribed, but is not in the history\n.*Forgetful.on_user_turn_completed"
    with pytest.raises(AssertionError, match=lost):
        await Call(Forgetful).sweep(lambda call: call.say("Hi"))


@in_a_loop
async def test_a_script_that_is_wrong_is_not_swept():
    calls = []
    with pytest.raises(AssertionError, match=r"never asked for 'Two.'"):
        await Call(Teller).sweep(lambda c: c.say("Hi.", "One.", "Two."), before=calls.append)
    assert len(calls) == 1


@in_a_loop
async def test_a_moment_that_does_not_recur_fails():
    scripts = iter([lambda call: call.faults.at("once")])

    async def script(call):
        await next(scripts, lambda call: call.wait())(call)

    with pytest.raises(AssertionError, match="never reached 'once'"):
        await Call(Teller).sweep(script)


@in_a_loop
async def test_misuse_is_named():
    with pytest.raises(TypeError, match="pass its class"):
        await Call(Teller()).sweep(pay)
    call = Call(Teller)
    call.faults.hang("stt.close")
    with pytest.raises(ValueError, match="before="):
        await call.sweep(pay)


WITHOUT_FIXES = """
import asyncio, pytest
from livekit.plugins.faults import Call
from driver.apps import CHARGE, Teller, serve

async def test_a_plain_call():
    async with Call(serve()) as call:
        assert await call.say("Pay.", CHARGE, "Done.") == "Done."
    assert call.close_report is None

async def test_a_close_that_never_ends():
    with pytest.raises(AssertionError, match="aclose.. did not return"):
        async with Call(Teller) as call:
            call.faults.swallow_cancellation("stt.close")

async def test_a_callback_that_raises_costs_the_others():
    async def extra(ctx, session):
        async def fail():
            raise KeyError
        async def save():
            await asyncio.sleep(1)
        ctx.add_shutdown_callback(fail)
        ctx.add_shutdown_callback(save)

    with pytest.raises(AssertionError, match="lost: shutdown callback save never finished"):
        async with Call(serve(extra=extra)):
            pass
"""


def test_without_the_fixes_and_in_auto_mode_stocks_losses_show(tmp_path):
    (tmp_path / "test_stock.py").write_text(WITHOUT_FIXES)
    options = ["--asyncio-mode=auto", "-o", f"pythonpath={ROOT / 'tests'}"]
    result = python("-m", "pytest", *options, cwd=tmp_path, DISABLE="all")
    assert "3 passed" in result.stdout, result.stdout
