"""A fault sweep says what the caller heard, whichever provider broke and when."""

import asyncio
import math

import pytest
from livekit import rtc
from livekit.agents import llm
from livekit.plugins.faults import Call

from driver.apps import CHARGE, SIP, Teller, realtime_session, serve, session_of

pytestmark = pytest.mark.asyncio
REPLY, APOLOGY = "We close at ten.", "Sorry, please hold."


async def ask(call):
    await call.say("When do you close?", REPLY)


async def frames_of(frames):
    for frame in frames:
        yield frame


async def straight_to_the_output(session, frames):
    for frame in frames:
        await session.output.audio.capture_frame(frame)
    session.output.audio.flush()
    await session.output.audio.wait_for_playout()


async def through_say(session, frames):
    await session.say("Not the audio's words.", audio=frames_of(frames), add_to_chat_ctx=False)


def apologising(play, *, transfer=True):
    """It synthesises an apology ahead, and plays it when a provider gives up."""

    async def extra(ctx, session):
        async with session.tts.synthesize(APOLOGY) as stream:
            frames = [audio.frame async for audio in stream]

        async def apologise():
            await asyncio.sleep(1)
            await play(session, frames)
            if transfer:
                await ctx.transfer_sip_participant("caller", "tel:+15550199")

        def on_error(event):
            if not event.error.recoverable and not tasks:
                tasks.append(asyncio.create_task(apologise()))

        tasks = []
        session.on("error", on_error)

    return serve(extra=extra)


@pytest.mark.parametrize(
    ("make_session", "providers"),
    [(session_of, {"stt", "llm", "tts"}), (realtime_session, {"realtime"})],
)
async def test_each_provider_breaks_in_each_way(make_session, providers):
    call = Call(serve(make_session=make_session), allow=["unanswered"], timeout=50)
    result = await call.sweep_faults(ask)
    assert {(f.provider, f.how, f.for_good) for f in result} == {
        (provider, how, for_good)
        for provider in providers
        for how in ("fails", "stalls", "drops")
        for for_good in (False, True)
    }
    for fault, call in result.items():
        if fault.how == "stalls" and fault.for_good:
            assert (call.heard, call.longest_dead_air) == ([], math.inf), fault
        elif fault.how == "fails" and not fault.for_good and fault.provider != "realtime":
            assert call.heard == [REPLY], fault
        elif fault.how == "drops" and fault.for_good and fault.provider != "stt":
            assert call.heard == ["We"], fault
    assert len(str(result).splitlines()) == len(result)


async def test_the_script_keeps_its_place_whenever_a_request_is_sent_again():
    class Retrieving(Teller):
        async def on_user_turn_completed(self, turn_ctx, new_message):
            if new_message.text_content == "Pay.":  # which discards the pre-emptive request
                turn_ctx.add_message(role="system", content="A regular.")

    async def pay(call):
        await call.say("Pay.", CHARGE, "Paid.")
        await ask(call)

    def check(call):
        assert (call.heard, call.session.current_agent.paid) == (["Paid.", REPLY], [500])

    result = await Call(Retrieving).sweep_faults(
        pay, check=check, providers="llm", how=["fails", "stalls"], for_good=False
    )
    assert len(result) == 8


async def test_silence_fails_the_sweep_with_what_was_heard():
    with pytest.raises(AssertionError) as info:
        await Call(Teller, timeout=20).sweep_faults(ask, providers="llm", how="fails")
    assert str(info.value).splitlines() == [
        "the call went wrong with 1 of 2 faults:",
        "  llm fails for good at 'llm.request': waited inf s, heard []",
        "    unanswered: no reply after 'When do you close?'; a provider failed",
    ]


async def test_a_backup_is_broken_only_with_the_rest_of_its_kind():
    def make_session():
        return session_of(llm=llm.FallbackAdapter([session_of().llm for _ in "ab"]))

    call = Call(serve(make_session=make_session), allow=["unanswered"], timeout=20)
    result = await call.sweep_faults(ask, how="fails", for_good=True, moments="caller speaks")
    heard = {fault.provider: call.heard for fault, call in result.items() if fault.kind == "llm"}
    assert heard == {"llm": [REPLY], "every llm": []}


@pytest.mark.parametrize("play", [through_say, straight_to_the_output])
async def test_audio_made_ahead_is_heard_when_the_tts_is_dead(play):
    def check(call):
        assert (call.heard, call.transferred_to) == ([APOLOGY], "tel:+15550199")
        assert 1 < call.longest_dead_air < 10

    async def ask_twice(call):
        await ask(call)
        await ask(call)  # the script ends where the call does

    result = await Call(apologising(play), caller_attributes=SIP).sweep_faults(
        ask_twice,
        check=check,
        providers=["llm", "tts"],
        how="fails",
        for_good=True,
        moments="caller speaks",
    )
    assert str(result).endswith(f"heard ['{APOLOGY}'], then transferred")


async def test_a_phrase_outside_the_conversation_is_no_answer():
    call = Call(apologising(through_say, transfer=False), allow=["unanswered"], timeout=20)
    async with call:
        call.break_at("caller speaks", "tts", "fails", for_good=True)
        assert await call.say("Hello.", REPLY) == APOLOGY
    assert call.dead_air == [math.inf]


async def test_a_recording_is_not_taken_for_the_reply_that_had_no_audio():
    async def recording(session, _):
        await straight_to_the_output(session, [rtc.AudioFrame.create(48000, 1, 48000)])

    async with Call(apologising(recording), caller_attributes=SIP) as call:
        call.break_at("caller speaks", "tts", "fails", for_good=True)
        assert await call.say("Hello.", REPLY) == "[audio]"


async def test_a_session_that_closes_on_an_error_leaves_the_caller_unanswered():
    with pytest.raises(AssertionError, match=r"unanswered: .*the session closed on an error"):
        async with Call(serve(make_session=realtime_session), timeout=20) as call:
            call.break_at("listening", "realtime", "fails", for_good=True)
            assert await call.say("Hello.", REPLY) == REPLY
            assert call.ending is None


async def test_misuse_is_named():
    with pytest.raises(ValueError, match="not 'hangs'"):
        await Call(Teller).sweep_faults(ask, how="hangs")
    with pytest.raises(ValueError, match="uses no provider 'llm2'"):
        await Call(Teller).sweep_faults(ask, providers="llm2")
    with pytest.raises(ValueError, match="not 'model'"):
        Call(Teller).break_at("start", "model", "fails")
    for moment, provider, message in [
        ("speeking", "llm", "did you mean 'speaking'"),
        ("speaking", "llm2", "had no provider 'llm2'"),
    ]:
        with pytest.raises(AssertionError, match=message):
            async with Call(Teller) as call:
                call.break_at(moment, provider, "fails")
                await ask(call)


async def test_each_call_has_a_new_processes_budget_for_extra_requests():
    waits = set()
    for _ in range(5):
        async with Call(serve()) as call:
            call.break_at("caller speaks", "llm", "stalls")
            await call.say("Hello.")
        waits.add(round(call.longest_dead_air))
    assert len(waits) == 1


@pytest.mark.parametrize("provider", ["llm", "tts"])
async def test_a_reply_that_breaks_off_for_good_is_no_answer(provider):
    async with Call(serve(), allow=["unanswered"]) as call:
        call.break_at("caller speaks", provider, "drops", for_good=True)
        await call.say("Hello.", "We close at ten.")
    assert (call.heard, call.longest_dead_air) == (["We"], math.inf)
