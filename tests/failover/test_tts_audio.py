"""What the next provider is given, and what the consumer hears."""

import asyncio
import contextlib

import pytest
from livekit.agents import Agent, APIConnectionError, tts
from livekit.plugins.faults import TTS, offline_session

from failover.rigs import Rig
from livekit_hardened.confirm.support import audio_of, seconds_per_request
from support import ends_within, events, settle

regression = pytest.mark.regression
PATHS = ["stream", "synthesize"]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("channels", [1, pytest.param(2, marks=regression(until="1.9.0"))])
async def test_resampling_keeps_the_channels_and_the_length(faults, path, channels):
    provider = TTS(faults, sample_rate=16000, num_channels=channels)
    audio = await ends_within(
        5,
        asyncio.gather(
            audio_of(tts.FallbackAdapter([provider], sample_rate=48000), path, "a b c d"),
            return_exceptions=True,
        ),
    )
    [audio] = audio
    assert isinstance(audio, list), audio
    assert {(e.frame.num_channels, e.frame.sample_rate) for e in audio} == {(channels, 48000)}
    assert seconds_per_request(audio) == pytest.approx([0.4], abs=0.02)
    middle = audio[len(audio) // 2].frame.data[:channels]
    assert list(middle) == pytest.approx([1000, -1000][:channels], abs=20)


async def test_word_timings_survive_resampling(faults):
    provider = tts.StreamAdapter(tts=TTS(faults, streaming=False, sample_rate=16000))
    audio = await audio_of(tts.FallbackAdapter([provider], sample_rate=48000), "stream", "Hello.")
    words = [word for event in audio for word in event.frame.userdata["lk.timed_transcripts"]]
    assert words == ["Hello."]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("turns", range(6))
async def test_speech_that_has_begun_is_not_said_again(faults, path, turns):
    async def die():
        for _ in range(turns):
            await asyncio.sleep(0)
        raise APIConnectionError

    providers = [TTS(faults, name=name) for name in ("primary", "backup")]
    faults.call("primary.disconnect", die)
    adapter = tts.FallbackAdapter(providers, max_retry_per_tts=0)
    heard = []
    with contextlib.suppress(APIConnectionError):
        await audio_of(adapter, path, "one two three four", heard)
    assert 0 < sum(seconds_per_request(heard)) < 0.42


async def die_after(seconds):
    await settle(seconds)
    raise APIConnectionError


@regression
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("fault", ["dies", "stalls"])
async def test_a_failure_in_mid_reply_is_an_error_after_all_the_audio(faults, path, fault):
    rig, heard = Rig(faults, "tts", path), []
    errors = events(rig.adapter, "error")
    faults.call("primary.disconnect", lambda: die_after(0.1 if fault == "dies" else 1000), times=1)
    request = asyncio.gather(audio_of(rig.adapter, path, "a b c", heard), return_exceptions=True)
    [outcome] = await ends_within(121, request)
    assert isinstance(outcome, APIConnectionError)
    assert [error.recoverable for error in errors] == [True]
    assert 0.1 < sum(seconds_per_request(heard)) < 0.32
    assert (rig.changes[0], faults.visits(rig.backup)) == (("primary", False), 0)


async def test_a_sentence_that_is_cut_short_does_not_cost_the_rest_of_the_reply(faults):
    voices = [TTS(faults, name=name, streaming=False) for name in ("primary", "backup")]
    adapter = tts.FallbackAdapter(voices, max_retry_per_tts=0)
    reply = "This is the first sentence of it. And this is the second one."
    async with offline_session(faults, [reply], tts=adapter) as session:
        await session.start(Agent(instructions=""))
        faults.call("primary.frame", lambda: die_after(0.5))
        await session.generate_reply(user_input="hello")
    assert voices[1].requests[-1] == ("synthesize", "And this is the second one.")
    assert not session.history.items[-1].interrupted
