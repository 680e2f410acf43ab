"""Stand-ins fail where real providers would, and the script keeps its place through it."""

import asyncio
import importlib
import math
import socket

import pytest
from livekit.agents import Agent, APIConnectOptions, StopResponse, inference, llm
from livekit.agents.voice.agent_session import SessionConnectOptions
from livekit.plugins.faults import Call, ToolCall

from driver.apps import CHARGE, Teller, realtime_session, serve, session_of
from livekit_hardened.providers.repeatable import may_ask_twice

pytestmark = pytest.mark.asyncio


class OwnLLM(llm.LLM):
    def __init__(self, *, temperature=1.0):
        raise ValueError("no key")

    @classmethod
    def with_region(cls, region):
        raise ValueError("no key")

    def update_options(self, *, temperature):
        raise ValueError("no network")

    chat = None


def limited(**options):
    """With a model that is never asked twice at once, so that only `options` decide."""
    each = {f"{kind}_conn_options": APIConnectOptions(**options) for kind in ("llm", "stt", "tts")}
    return serve(
        make_session=lambda: session_of(llm=OwnLLM(), conn_options=SessionConnectOptions(**each))
    )


async def text_of(model, chat_ctx):
    async with model.chat(chat_ctx=chat_ctx) as stream:
        return "".join([chunk.delta.content async for chunk in stream])


@pytest.mark.parametrize("point", ["llm.request", "tts.stream", "stt.connect"])
async def test_a_silent_provider_times_out_and_is_tried_again(point):
    call = Call(limited(timeout=1.5))
    call.faults.hang(point, times=1)
    async with call:
        assert await call.say("Hello.", "Good day.") == "Good day."
    assert call.faults.visits(point) == 2
    assert 0.8 < call.dead_air[0] < 2.5


async def test_a_slow_provider_within_its_timeout_is_asked_once():
    async with Call(limited(timeout=30)) as call:
        call.faults.delay("llm.request", 25)
        assert await call.say("Hello.", "Good day.") == "Good day."
    assert call.faults.visits("llm.request") == 1


async def test_a_model_that_stays_silent_leaves_the_turn_unanswered():
    with pytest.raises(AssertionError, match=r"unanswered: no reply after 'Hello.'; a provider"):
        async with Call(limited(max_retry=1)) as call:
            call.faults.go_silent("llm.request")
            await call.say("Hello.")
    assert call.faults.visits("llm.request") == 2
    assert call.dead_air == [call.longest_dead_air] == [math.inf]


async def test_a_model_that_has_begun_is_not_tried_again():
    async with Call(limited(), allow=["unanswered"]) as call:
        call.faults.fail("llm.chunk", times=1)
        assert await call.say("Hello.", "Good day.") == "Good"


async def test_a_realtime_reply_times_out():
    async with Call(serve(make_session=realtime_session), allow=["unanswered"], timeout=20) as call:
        call.faults.hang("realtime.reply", times=1)
        await call.say("Hello.")
        assert call.session.current_speech is None
        assert await call.say("Hello?", "Yes.") == "Yes."
    assert call.dead_air[0] == math.inf


@pytest.mark.parametrize("enabled", [True, False])
async def test_preemptive_generation_is_the_applications_choice(enabled):
    options = {"turn_handling": {"preemptive_generation": {"enabled": enabled}}}
    for call in (
        Call(serve(make_session=lambda: session_of(**options))),
        Call(Teller, session_options=options),
    ):
        async with call:
            assert await call.say("Pay.", CHARGE, "Paid.") == "Paid."
        first = next(m for m in call.moments if m == "llm.request" or "turn_completed" in m)
        assert (first == "llm.request") == enabled


async def test_a_preemptive_reply_that_is_discarded_uses_up_nothing():
    class Retrieving(Teller):
        async def on_user_turn_completed(self, turn_ctx, new_message):
            await asyncio.sleep(1)
            if new_message.text_content == "Hm.":
                raise StopResponse
            turn_ctx.add_message(role="system", content="Ten.")

    def from_the_note(chat_ctx):
        [note] = [item for item in chat_ctx.messages() if item.text_content == "Ten."]
        return f"Until {note.text_content}"

    async with Call(Retrieving) as call:
        assert await call.say("Open?", from_the_note) == "Until Ten."
        assert call.faults.visits("llm.request") == 2
        await call.say("Hm.", expect_reply=False)
        assert await call.say("Pay.", CHARGE, "Paid.") == "Paid."


async def test_a_request_in_a_hook_comes_first_in_the_script():
    class Guarded(Teller):
        async def on_user_turn_completed(self, turn_ctx, new_message):
            self.verdict = await text_of(self.session.llm, llm.ChatContext.empty())

    async with Call(agent := Guarded()) as call:
        assert await call.say("Hello.", "SAFE", "Good day.") == "Good day."
    assert agent.verdict == "SAFE"


async def test_a_question_sent_twice_takes_one_reply_until_it_has_been_answered():
    async with Call(Teller) as call:
        model, chat_ctx = call.session.llm, llm.ChatContext.empty()
        chat_ctx.add_message(role="user", content="Hello.")
        call.script("One.", "Two.")
        call.faults.delay("llm.request", 1, times=1)
        both = [text_of(model, chat_ctx), text_of(model, chat_ctx.copy())]
        assert await asyncio.gather(*both) == ["One.", "One."]
        assert await text_of(model, chat_ctx) == "One."
        assert await text_of(model, chat_ctx.copy()) == "Two."


async def test_a_probe_with_an_old_question_takes_no_reply_of_a_later_turn():
    async with Call(limited(max_retry=0)) as call:
        model, chat_ctx = call.session.llm, llm.ChatContext.empty()
        call.faults.fail("llm.request", ValueError(), times=1)
        with pytest.raises(ValueError):
            await text_of(model, chat_ctx)
        call.script("Good day.")
        await text_of(model, chat_ctx)
        assert await call.say("Hello.") == "Good day."


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: inference.LLM("openai/gpt-4.1", extra_kwarg={}), "did you mean 'extra_kwargs'"),
        (inference.LLM, "missing a required argument: 'model'"),
        (lambda: OwnLLM(temprature=0), "OwnLLM.__init__.*'temprature'; did you mean 'temperature'"),
        (lambda: OwnLLM.with_region(regoin="eu"), "did you mean 'region'"),
        (lambda: OwnLLM().update_options(temprature=0), "did you mean 'temperature'"),
    ],
)
async def test_a_misspelt_argument_fails_as_it_would_in_production(build, message):
    with pytest.raises(AssertionError, match=f"the entrypoint raised TypeError.*{message}"):
        await Call(serve(make_session=lambda: session_of(llm=build()))).__aenter__()


def plugin(name):
    return pytest.importorskip(f"livekit.plugins.{name}")


REPEATABLE = {
    "inference": (lambda: inference.LLM("openai/gpt-4.1"), True),
    "inference tts": (lambda: inference.TTS("cartesia/sonic-3"), True),
    "stored": (lambda: inference.LLM("openai/gpt-4.1", extra_kwargs={"store": True}), False),
    "a model that searches": (lambda: inference.LLM("openai/gpt-4o-search-preview"), False),
    "the application's": (OwnLLM, False),
    "its factory": (lambda: OwnLLM.with_region("eu"), False),
    "openai": (lambda: plugin("openai").LLM(), True),
    "openai elsewhere": (lambda: plugin("openai").LLM(base_url="http://127.0.0.1/v1"), False),
    "a hosted factory": (lambda: plugin("openai").LLM.with_deepseek(), True),
    "a local factory": (lambda: plugin("openai").LLM.with_ollama(), False),
    "deepgram": (lambda: plugin("deepgram").STT(), True),
    "cartesia": (lambda: plugin("cartesia").TTS(), True),
    "cartesia elsewhere": (lambda: plugin("cartesia").TTS(base_url="http://127.0.0.1"), False),
}
if importlib.util.find_spec("livekit.plugins.openai") is None:
    REPEATABLE = dict(list(REPEATABLE.items())[:6])


@pytest.mark.parametrize(("build", "expected"), REPEATABLE.values(), ids=REPEATABLE)
async def test_a_stand_in_is_repeatable_only_if_the_real_one_is(build, expected):
    async with Call(Teller):
        stand_in = build()
        assert stand_in.label in ("llm2", "stt2", "tts2")
        assert may_ask_twice(stand_in) == expected


async def test_a_real_constructor_that_dials_is_stopped():
    class Eager(OwnLLM):
        __module__ = "livekit.plugins.eager"

        def __init__(self, api_key=None):
            keys.append(api_key)
            socket.create_connection(listener.getsockname()).close()

    keys = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        async with Call(serve(make_session=lambda: session_of(llm=Eager(api_key="real")))) as call:
            assert await call.say("Hello.", "Good day.") == "Good day."
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert len(keys) == 1
    assert keys != ["real"]


async def test_a_turn_with_no_reply_is_a_problem_unless_none_is_due():
    class Mute(Agent):
        async def on_user_turn_completed(self, turn_ctx, new_message):
            raise StopResponse

    async with Call(lambda: Mute(instructions=""), allow=["unanswered"], timeout=10) as call:
        await call.say("Hm.", expect_reply=False)
        assert (call.problems, call.longest_dead_air) == ([], 0)
        await call.say("Hello?")
    assert [problem.split(";")[0] for problem in call.problems] == [
        "unanswered: no reply after 'Hello?'"
    ]


@pytest.mark.parametrize("point", ["llm.request", "tts.stream"])
async def test_words_before_a_tool_do_not_stand_for_the_reply_that_failed(point):
    async with Call(Teller, allow=["unanswered", "never asked"], timeout=30) as call:
        call.break_at(f"{point} #2", point[:3], "fails", for_good=True)
        assert await call.say("Pay.", ["One moment.", CHARGE], "Paid.") == "One moment."
    assert call.dead_air == [math.inf]


async def test_a_reply_that_never_ends_is_no_reply():
    async with Call(Teller(seconds=40), allow=["unanswered", "slow"], timeout=30) as call:
        await call.say("Pay.", ["One moment.", CHARGE])
    assert call.dead_air == [math.inf]


async def test_a_limit_on_dead_air_holds_for_the_greeting_and_each_turn():
    class Slow(Teller):
        async def on_enter(self):
            await asyncio.sleep(4)
            await self.session.say("Good evening.")

    async with Call(Slow, max_dead_air=2, allow=["dead air"]) as call:
        await call.say("Hello.", "Good day.")
        await call.say("Pay.", ToolCall("charge", {"cents": 1}), "Paid.")
    assert call.greeting_dead_air == call.longest_dead_air == pytest.approx(4, abs=0.1)
    greeting, turn = call.problems
    assert greeting.endswith("s after the start of the call, over the limit of 2 s")
    assert turn.startswith("dead air: 3.")
    async with Call(Slow, max_dead_air=5) as call:
        await call.say("Pay.", CHARGE, "Paid.")
