"""What a test can say to an agent, and what it then sees."""

import asyncio
import math

import pytest
import pytest_asyncio
from livekit.agents import Agent, AgentTask, StopResponse, function_tool, mock_tools
from livekit.plugins.faults import Call, ToolCall

from driver.apps import CHARGE, Teller, messages, serve

pytestmark = pytest.mark.asyncio
LONG = " ".join(f"w{n}" for n in range(50))


@pytest.fixture(params=["agent", "entrypoint"])
def app(request):
    return (lambda make: make) if request.param == "agent" else serve


async def test_several_turns(app):
    async with Call(app(Teller)) as call:
        assert await call.say("Hello.", "Good day.") == "Good day."
        assert await call.say("Pay.", ["One moment.", CHARGE], "Done.") == "One moment. Done."
    assert call.heard == ["Good day.", "One moment.", "Done."]
    assert messages(call) == ["Hello.", "Good day.", "Pay.", "One moment.", "Done."]
    assert call.dead_air[0] < 1
    assert call.dead_air[1] == pytest.approx(3, abs=0.1)  # after "One moment."
    assert call.close_report.complete


async def test_a_handoff_and_a_task(app):
    class AskPin(AgentTask):
        async def on_enter(self):
            self.session.say("Your PIN?")

        @function_tool
        async def pin(self, digits: str):
            """Record it."""
            self.complete(digits)

    class Second(Agent):
        async def on_enter(self):
            await self.session.say(f"Got {await AskPin(instructions='')}.")

    class First(Agent):
        @function_tool
        async def transfer(self):
            """Hand off."""
            return Second(instructions="")

    async with Call(app(lambda: First(instructions=""))) as call:
        assert await call.say("Billing.", ToolCall("transfer")) == "Your PIN?"
        assert await call.say("1234", ToolCall("pin", {"digits": "1234"})) == "Got 1234."
        assert isinstance(call.session.current_agent, Second)
    assert [m for m in call.moments if "handoff" in m] == ["handoff", "handoff #2", "handoff #3"]


async def test_a_reply_can_depend_on_the_request():
    async with Call(Teller) as call:
        assert await call.say("Pay.", CHARGE, lambda ctx: ctx.items[-1].output) == "Paid."


async def test_the_caller_hears_only_what_played(app):
    async with Call(app(Teller)) as call:
        await call.say("Go on.", LONG, until="speaking")
        await asyncio.sleep(1)
        await call.say("Stop.", "Stopped.")
        call.hang_up_at("speaking")
        await call.say("Again.", LONG)
    cut, stopped, last = call.heard
    assert LONG.startswith(cut)
    assert 10 <= len(cut.split()) < 25
    assert (stopped, last) == ("Stopped.", "w0")
    assert messages(call)[1] == cut


async def test_audio_that_the_application_has_processed_is_still_heard():
    class Quiet(Teller):
        async def tts_node(self, text, model_settings):
            async for frame in Agent.default.tts_node(self, text, model_settings):
                yield type(frame).create(24000, 1, frame.samples_per_channel)

    async with Call(Quiet) as call:
        assert await call.say("Hello.", "Good day to you.") == "Good day to you."


async def test_dead_air_follows_a_slow_provider_and_a_missing_answer():
    class Mute(Teller):
        async def on_user_turn_completed(self, turn_ctx, new_message):
            if new_message.text_content == "Hm.":
                raise StopResponse

    async with Call(Mute) as call:
        call.faults.delay("llm.request", 4)
        await call.say("Hello.", "Good day.")
        assert await call.say("Hm.", expect_reply=False) == ""
    assert call.dead_air == [pytest.approx(4.6, abs=0.4), math.inf]


async def test_a_silent_caller_is_noticed():
    async def nudge(ctx, session):
        session.on(
            "user_state_changed", lambda e: e.new_state == "away" and session.generate_reply()
        )

    async with Call(serve(extra=nudge)) as call:
        await call.wait(16, "Still there?")
    assert call.heard == ["Still there?"]


@pytest.mark.parametrize(
    "moment",
    ["caller speaks", "on_user_turn_completed", "llm.request", "llm.chunk", "tool charge"],
)
async def test_hanging_up_at_a_moment(app, moment):
    paid = []
    async with Call(app(lambda: Teller(paid))) as call:
        call.hang_up_at(moment)
        assert await call.say("Pay.", CHARGE, "Done.") == ""
        assert call.close_reason in ("user_initiated", "participant_disconnected")
        with pytest.raises(AssertionError, match="the caller has hung up"):
            await call.say("Hello?")
    if moment != "llm.chunk":  # there, the tool and the close race
        assert paid == ([500] if moment == "tool charge" else [])


async def test_a_later_occurrence_can_be_named():
    async with Call(Teller) as call:
        call.hang_up_at("speaking #2")
        await call.say("One.", "First reply.")
        await call.say("Two.", "Second reply.")
    assert call.heard == ["First reply.", "Second"]


async def test_hanging_up_before_the_greeting(app):
    call = Call(app(Teller))
    call.hang_up_at("Teller.on_enter")
    async with call:
        assert call.close_reason is not None
    assert "caller speaks" not in call.moments


@pytest_asyncio.fixture
async def call():
    async with Call(serve()) as call:
        yield call


async def test_session_run_works_in_a_call_from_a_fixture(call):
    call.script(ToolCall("tag"), "Done.")
    result = await call.session.run(user_input="Tag it.")
    result.expect.next_event().is_function_call(name="tag")
    result.expect.next_event().is_function_call_output(output="Tagged.")
    result.expect.next_event().is_message(role="assistant")
    assert (call.outcome, call.heard) == ("success", ["Done."])


async def test_upstreams_mock_tools_work():
    agent = Teller()
    with mock_tools(Teller, {"charge": lambda: "Mocked."}):
        async with Call(agent, session_options={"userdata": 7}) as call:
            assert await call.say("Pay.", CHARGE, lambda ctx: ctx.items[-1].output) == "Mocked."
    assert (agent.paid, call.session.userdata) == ([], 7)
    assert "tool charge returned" in call.moments
