"""An outage plan's settings, its phrases and its second try, on a session with no room."""

import math
import wave

import pytest
from livekit.agents import Agent, APIStatusError
from livekit.agents.voice.transcription import TranscriptSynchronizer
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall
from livekit.plugins.faults.driver.speaker import Captions

from livekit_hardened import OutagePlan, call_report, set_outage_plan
from midcall.plan_rig import PLAN, planned, steps
from midcall.stall_rig import Clerk, Line, PausingOutput, words
from support import our_logs, reached, settle

REFUSED = APIStatusError("out of credit", status_code=402, retryable=False)


@pytest.mark.parametrize(
    ("typed", "uri"),
    [
        (" +1 (555) 010-0199\n", "tel:+15550100199"),
        ("TEL:+1.555.010.0199", "tel:+15550100199"),
        ("\u202a+44 (0)20\xa07946\u20110000\u202c", "tel:+442079460000"),
        ("tel:+15550100199;ext=12", "tel:+15550100199;ext=12"),
        ("204", "tel:204"),
        ("desk@example.com", "sip:desk@example.com"),
        ("<sip:+1555@example.com;transport=tcp>", "sip:+1555@example.com;transport=tcp"),
    ],
)
def test_a_number_as_people_type_it(typed, uri):
    assert OutagePlan(transfer_to=typed).transfer_to == uri


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("transfer_to", value) for value in ("", "front desk", "555 CALL NOW", 15550100199)],
        *[("transfer_to", value) for value in ("mailto:a@b.c", "a@b.c,d@e.f", "+1555;+1666")],
        *[("apology", value) for value in ("sounds/sorry.webm", "https://a.b/sorry.mp3?key=1")],
        *[("apology", value) for value in (" ", "missing.wav", b"RIFF", [], ["Sorry."])],
        *[("give_up_after", value) for value in (0, -1, math.nan, "25", None, True, 3)],
    ],
)
def test_a_bad_plan_names_its_field(field, value):
    with pytest.raises((TypeError, ValueError), match=field):
        OutagePlan(hold="One moment.", **{field: value})


async def test_only_a_plan_can_be_set(faults):
    with pytest.raises(TypeError, match="OutagePlan"):
        set_outage_plan(Line(faults).session, {"hold": "One moment."})


async def test_with_no_room_the_apology_is_followed_by_the_close(faults):
    call = await planned(faults)
    faults.fail("llm.request", REFUSED)
    await call.say(wait=24)
    assert call.closes == []
    await settle(4)
    assert steps(call) == ["retry", "hold", "hold", "apology"]
    assert (call.close_reasons, call.speaker.played) == (["error"], pytest.approx(0.8))
    assert [stall.cause for stall in call.stalls] == ["llm"]


async def test_a_plan_set_in_a_silence_and_then_withdrawn(faults):
    call = await Line(faults).start()
    faults.hang("turn")
    await call.say(wait=2)
    set_outage_plan(call.session, PLAN)
    await settle(6)
    set_outage_plan(call.session, None)
    await settle(60)
    assert (steps(call), call.closes) == (["hold"], [])
    await call.end()


@pytest.mark.real_time
async def test_a_recording_needs_no_tts(faults, tmp_path):
    with wave.open(str(path := tmp_path / "sorry.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(b"\x00\x10" * 2400)
    call = await planned(faults, plan=OutagePlan(apology=str(path)), realtime={}, tts=None)
    call.model.disconnect()
    await reached(faults, "realtime.close")
    assert (steps(call), call.speaker.played) == (["apology"], pytest.approx(0.3, abs=0.1))
    await call.end()


@pytest.mark.parametrize("new_voice", ["works", "is down"])
async def test_after_a_handoff_the_voice_is_the_new_agents_if_it_works(faults, new_voice):
    call = await planned(faults)
    if new_voice == "is down":
        faults.fail("new.stream")
    call.session.update_agent(Clerk(faults, tts=(voice := fakes.TTS(faults, name="new"))))
    await settle(1)
    faults.hang("turn")
    await call.say(wait=5)
    assert ("stream", "One moment.") in voice.requests
    assert (steps(call), call.errors) == (["hold"], [])
    await call.end()


async def test_a_tts_that_is_down_at_the_start_is_asked_again(faults, caplog):
    faults.fail("tts.stream", ValueError("secret"))
    call = await planned(faults)
    assert (call.errors, len(our_logs(caplog))) == ([], 2)
    faults.recover()
    await call.say()
    faults.hang("tts.stream")
    await call.say(wait=30)
    assert steps(call)[-1] == "apology"


@pytest.mark.parametrize("speaker", [fakes.AudioOutput, PausingOutput])
@pytest.mark.parametrize("synchronised", [False, True])
@pytest.mark.parametrize("then", ["recovers", "is interrupted"])
async def test_a_waiting_reply_does_not_take_the_phrase_for_its_own(
    faults, caplog, speaker, synchronised, then
):
    async def listen(plan):
        call = Line(faults, ["Your table is booked."], speaker=speaker)
        if synchronised:
            both = TranscriptSynchronizer(
                next_in_chain_audio=call.speaker, next_in_chain_text=Captions()
            )
            call.session.output.audio = both.audio_output
            call.session.output.transcription = both.text_output
        set_outage_plan(call.session, plan)
        await call.start()
        faults.hang("tts.stream")
        await call.say(wait=7)
        seen = [call.session.agent_state]
        faults.recover() if then == "recovers" else call.session.interrupt()
        await settle(30)
        faults.recover()
        await call.say("thanks")
        await call.end()
        if synchronised:
            await both.aclose()
        return steps(call), seen + call.replies

    _, without_a_plan = await listen(None)
    assert await listen(PLAN) == (["hold"], without_a_plan)
    assert "playback_finished" not in caplog.text


async def test_a_reply_that_is_ready_during_the_phrase_is_heard_whole_after_it(faults):
    call = await planned(faults, [words(1)], plan=OutagePlan(hold=words(3)))
    faults.delay("turn", 5)
    await call.say(wait=20)
    assert (steps(call), call.speaker.played) == (["hold"], pytest.approx(4))
    assert len(call.replies) == 1


async def test_a_reply_that_breaks_off_is_followed_by_the_plan(faults):
    class Halting(Clerk):
        async def tts_node(self, text, model_settings):
            yield fakes.speech("Your")
            await faults.at("tts_node")

    call = await planned(faults, agent=Halting(faults))
    faults.hang("tts_node")
    await call.say(wait=150)
    assert (steps(call)[-2:], call.close_reasons) == (["hold", "apology"], ["error"])


async def test_noise_on_a_line_whose_stt_works_ends_no_call(faults):
    plan = OutagePlan(hold=[fakes.speech("One moment.")], apology=[fakes.speech("Sorry.")])
    call = await planned(faults, plan=plan)
    for _ in range(12):
        await call.hum(2)
        await settle(5)
    await settle(60)
    assert "Sorry." in call.session.stt.heard
    assert (steps(call), call.closes, call.said_by("user")) == ([], [], [])
    assert not call_report(call.session).in_outage
    assert call.named == [("stt", "stt")]  # as with no plan


async def test_one_word_to_a_deaf_stt_is_enough(faults):
    call = await planned(faults, plan=OutagePlan(apology=[fakes.speech("Sorry.")]))
    faults.go_silent("stt.transcript")
    await call.say("yes", wait=27)
    assert (steps(call), call.close_reasons) == (["apology"], ["error"])
    assert (call.named, call_report(call.session).unanswered_turns) == ([("stt", "stt")], 1)


async def test_coughs_cost_one_test_of_the_stt_a_minute_and_raise_no_stall(faults):
    call = await planned(faults, plan=OutagePlan(apology=[fakes.speech("Sorry.")]))
    for _ in range(4):
        await call.hum(0.5)
        await settle(25)
    assert list(call.session.stt.heard) == ["Sorry."] * 2
    assert (steps(call), call.closes, call.stalls) == ([], [], [])
    assert call_report(call.session).unanswered_turns == 0


async def test_with_no_phrase_to_test_it_on_a_silent_stt_is_only_reported(faults):
    call = await planned(faults, plan=OutagePlan())
    for _ in range(12):
        await call.hum(2)
        await settle(5)
    assert (call.named, call.closes) == ([("stt", "stt")], [])


async def test_a_caller_who_is_heard_after_a_failed_test_keeps_the_call(faults):
    call = await planned(faults)  # the fake STT finds no words in the fake voice
    await call.hum(0.5)
    await settle(15)
    await call.say(wait=90)
    assert (steps(call), call.closes, len(call.replies)) == (["hold"], [], 1)


async def test_an_on_enter_that_lets_the_caller_speak_first(faults):
    faults.hang("clerk.on_enter")
    call = await planned(faults)
    await settle(90)
    assert (steps(call), call.closes) == ([], [])
    await call.end()


async def test_a_caller_who_keeps_saying_hello_still_gets_the_plan(faults):
    call = await planned(faults)
    faults.hang("llm.request")
    for _ in range(12):
        await call.say("hello?", wait=3)
    assert (steps(call)[0], steps(call)[-1]) == ("hold", "apology")


@pytest.mark.parametrize("preemptive", [False, True])
async def test_the_second_try_is_the_same_request_and_runs_no_hook(faults, preemptive):
    requests = []

    class Masking(Agent):
        async def on_user_turn_completed(self, turn_ctx, new_message):
            await faults.at("turn")
            new_message.content = ["my card is ****"]
            turn_ctx.add_message(role="system", content="Refuse this.")

    handling = {"preemptive_generation": {"enabled": preemptive}}
    call = await planned(faults, agent=Masking(instructions=""), turn_handling=handling)
    chat = call.session.llm.chat

    def noting(*, chat_ctx, **options):
        requests.append(sorted(m.text_content for m in chat_ctx.messages() if m.text_content))
        return chat(chat_ctx=chat_ctx, **options)

    call.session.llm.chat = noting
    faults.fail("llm.request", REFUSED, times=1 + preemptive)
    await call.say("my card is 4111")
    assert requests[preemptive:] == [["Refuse this.", "my card is ****"]] * 2
    assert (faults.visits("turn"), call.answered) == (1, ["my card is ****"])


async def test_a_model_that_may_have_side_effects_is_not_asked_twice(faults):
    class Graph(fakes.LLM):
        pass

    call = await planned(faults, llm=Graph(faults))
    faults.fail("llm.request", REFUSED)
    await call.say(wait=30)
    assert (faults.visits("llm.request"), steps(call)) == (1, ["hold", "hold", "apology"])


async def test_the_applications_own_close_does_not_wait_for_the_plan(faults):
    call = await planned(faults, [ToolCall("look_up")], realtime={})
    faults.delay("tool", 8)
    await call.say(wait=1)
    call.model.disconnect()
    await settle(1)
    await call.session.aclose()
    assert (steps(call), call.close_reasons, faults.still_open) == ([], ["error"], [])


async def test_a_failed_handoff_gets_the_apology(faults):
    call = await planned(faults)
    faults.fail("clerk.on_exit", ValueError())
    faults.fail("down.open")
    call.session.update_agent(Clerk(faults, llm=fakes.RealtimeModel(faults, name="down")))
    await settle(30)
    assert (steps(call)[-1:], call.close_reasons) == (["apology"], ["error"])


async def test_a_plan_stays_set_when_the_session_is_started_again(faults):
    call = await planned(faults)
    faults.hang("llm.request")
    for calls in (1, 2):
        await call.say(wait=30)
        assert (steps(call)[-1], call.close_reasons) == ("apology", ["error"] * calls)
        call.session.input.audio, call.session.output.audio = call.microphone, call.speaker
        await call.start()
    await call.end()
