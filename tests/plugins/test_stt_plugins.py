"""Four official streaming STT plugins, at their default retries and timeouts."""

import asyncio

import pytest
from livekit.agents import stt
from livekit.plugins.faults import speech
from livekit.plugins.faults.audio import tone

from plugins.call import given, struck
from plugins.stt_call import STTS, SttCall
from support import ends_within

pytestmark = pytest.mark.real_time
regression = pytest.mark.regression
QUESTION = "my balance please"


def by(*servers):
    return [f"{QUESTION}, heard by {server}" for server in servers]


async def on_each(scene, plugins=STTS):
    """All at once, since most of a scene is waiting for a default timeout."""
    outcomes = await asyncio.gather(*map(scene, plugins))
    return dict(zip(plugins, outcomes, strict=True))


@pytest.mark.parametrize(("delay", "latency"), [(1, 0.3), (None, 6)])
async def test_a_healthy_primary_causes_no_request_to_a_backup(delay, latency):
    async def scene(plugin):
        async with SttCall(plugin, delay) as call:
            call.primary.latency = latency
            await call.start()
            await call.ask(QUESTION)
            await asyncio.sleep(1.5)
            return call.heard, call.backup.requests, call.stt.changes

    assert await on_each(scene) == dict.fromkeys(STTS, (by("primary"), 0, []))


@regression
@pytest.mark.parametrize("fault", ["frozen", "silent"])
@pytest.mark.parametrize("delay", [1, None])
async def test_a_primary_that_goes_deaf_is_covered_for_by_the_backup(fault, delay):
    async def scene(plugin):
        async with SttCall(plugin, delay) as call:
            await call.start()
            await call.ask(QUESTION)
            call.primary.fault = fault
            await call.ask(QUESTION, patience=(delay or 10) + 5)
            await struck(call.primary)
            await call.ask(QUESTION, patience=(delay or 5) + 5)
            return call.heard, call.stt.changes

    expected = by("primary", "backup", "backup"), []
    assert await on_each(scene) == dict.fromkeys(STTS, expected)


@regression
async def test_words_spoken_during_an_unanswered_handshake_reach_the_backup():
    async def scene(plugin):
        async with SttCall(plugin) as call:
            call.primary.fault = "no_answer"
            await call.start()
            await struck(call.primary)
            await call.ask(QUESTION, patience=15)
            return call.heard

    assert await on_each(scene) == dict.fromkeys(STTS, by("backup"))


@regression
@pytest.mark.parametrize("plugin", STTS)
async def test_the_plugins_own_retry_gets_the_whole_utterance(plugin):
    async with SttCall(plugin) as call:
        await call.start()
        await call.ask(QUESTION)
        call.primary.fault = "drop"
        await call.ask(QUESTION, patience=5)
        await given(lambda: call.primary.hits["drop"], "the socket drops")
        assert (call.heard, call.backup.requests) == (by("primary", "primary"), 0)


@regression
async def test_a_stream_ends_after_its_input_and_the_provider_stays_available():
    """OpenAI's and ElevenLabs' own streams never do."""

    async def transcripts(stream):
        final = stt.SpeechEventType.FINAL_TRANSCRIPT
        return [event.alternatives[0].text async for event in stream if event.type == final]

    async def scene(plugin):
        async with SttCall(plugin) as call, call.stt.adapter.stream() as stream:
            for frame in [*map(speech, QUESTION.split()), *[tone(level=0)] * 3]:
                stream.push_frame(frame)
            stream.end_input()
            heard = await ends_within(40, transcripts(stream))
            return heard, call.backup.requests, call.stt.changes

    assert await on_each(scene) == dict.fromkeys(STTS, (by("primary"), 0, []))
