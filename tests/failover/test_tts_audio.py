"""What the next provider is given, and what the consumer hears."""

import asyncio
from collections import Counter

import pytest
from livekit.agents import APIConnectionError, tts
from livekit.plugins.faults import TTS

from failover.rigs import audio_of
from support import ends_within, settle

regression = pytest.mark.regression
PATHS = ["stream", "synthesize"]


def takes(audio):
    seconds = Counter()
    for event in audio:
        seconds[event.request_id] += event.frame.duration
    return list(seconds.values())


@regression
async def test_a_flush_is_replayed_to_the_backup(faults):
    backup = TTS(faults, name="backup")
    adapter = tts.FallbackAdapter([TTS(faults, name="primary"), backup], max_retry_per_tts=0)
    faults.fail("primary.stream")
    async with adapter.stream() as stream:
        stream.push_text("one ")
        stream.push_text("two")
        stream.flush()
        await ends_within(1, anext(stream))
    assert list(backup.requests) == [("stream", "one two")]


@regression
@pytest.mark.parametrize("sample_rate", [24000, 48000])
async def test_the_takes_of_a_retried_request_can_be_told_apart(faults, sample_rate):
    async def cut():
        await settle(0.5)
        raise APIConnectionError

    heard = []
    provider = TTS(faults)
    for source in (provider, tts.FallbackAdapter([provider], sample_rate=sample_rate)):
        faults.call("tts.disconnect", cut, times=1)
        heard.append(takes(await audio_of(source, "synthesize", "one two three four")))
    assert heard[1] == pytest.approx(heard[0], abs=0.025)
    assert heard[0] == pytest.approx([0.4, 0.4], abs=0.15)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("channels", [1, pytest.param(2, marks=regression)])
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
    assert takes(audio) == pytest.approx([0.4], abs=0.02)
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
    assert 0 < sum(takes(await audio_of(adapter, path, "one two three four"))) < 0.42
