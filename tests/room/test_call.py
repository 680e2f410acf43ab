"""Calls in which nothing goes wrong."""

import io
from array import array

import av

from room.call import PATIENCE
from room.providers import CALLERS_WORDS
from room.sound import is_loud
from room.stage import GREETING
from worker.cloud import until

REPLY = "Certainly, that is booked."


def loud_seconds_by_channel(recording):
    seconds = [0.0, 0.0]
    resampler = av.AudioResampler(format="s16p", layout="stereo")
    with av.open(io.BytesIO(recording)) as container:
        for decoded in container.decode(audio=0):
            for frame in resampler.resample(decoded):
                for channel, plane in enumerate(frame.planes):
                    if is_loud(array("h", bytes(plane)[: 2 * frame.samples])):
                        seconds[channel] += frame.samples / frame.sample_rate
    return seconds


async def test_a_healthy_call_is_heard_transcribed_and_recorded(stage):
    call = await stage.greeted_call(REPLY)
    heard = call.room.heard
    await call.speak()
    await call.hear(REPLY)
    await call.hear_audio_since(heard)
    await call.hang_up()
    await call.assert_closes("participant_disconnected")
    assert call.status == "JS_RUNNING", "a hang-up ends the session, and not the job"

    await call.room.delete()
    await call.assert_ends_and_delivers()
    assert CALLERS_WORDS in call.room.transcript
    assert call.messages == [("assistant", GREETING), ("user", CALLERS_WORDS), ("assistant", REPLY)]
    caller, agent = loud_seconds_by_channel(call.report_parts["audio"])
    assert caller > 0.2
    assert agent > 1
    assert "livekit.agents.hardened" not in call.log


async def test_a_caller_who_joins_late_is_greeted(stage):
    call = await stage.dispatch(caller=False, waits_for_participant=True, replies=[GREETING])
    await call.reach("waiting for a participant")
    await call.room.join("caller")
    await call.hear(GREETING)
    await call.room.delete()
    await call.assert_ends_and_delivers()
    assert call.messages == [("assistant", GREETING)]


async def test_a_restarted_session_hears_speaks_and_closes_again(stage):
    call = await stage.greeted_call("Hello again.", REPLY)
    await call.cue("restart")
    await call.reach("restart")
    assert call.noted("restart") == ["ok"]
    await call.hear("Hello again.")
    heard = call.room.heard
    await call.speak()
    await call.hear(REPLY)
    await call.hear_audio_since(heard)
    await call.hang_up()
    await until(lambda: len(call.noted("close")) == 2, PATIENCE)
    assert call.noted("close") == ["user_initiated", "participant_disconnected"]
    await call.room.delete()
    await call.assert_ends_and_delivers(sessions=2)
