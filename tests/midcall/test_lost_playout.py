"""Outputs that lose their reports, or are only slow. What is no `regression` holds on stock too."""

import asyncio
import random
import time

import pytest
from livekit.agents import Agent, FlushSentinel, RunContext, function_tool, llm
from livekit.agents.voice import io
from livekit.agents.voice.avatar import QueueAudioOutput
from livekit.agents.voice.transcription import TranscriptSynchronizer

from midcall.line import Line
from support import ends_within, now, settle

regression = pytest.mark.regression


class Remote(io.AudioOutput):
    """Plays as an avatar does, somewhere else. The test sends its reports."""

    def __init__(self, _):
        super().__init__(label="remote", capabilities=io.AudioOutputCapabilities(pause=True))

    async def capture_frame(self, frame):
        await super().capture_frame(frame)

    def flush(self):
        super().flush()

    def clear_buffer(self):
        pass

    def begin(self):
        self.on_playback_started(created_at=time.time())

    def report(self, position, interrupted=False):
        self.on_playback_finished(playback_position=position, interrupted=interrupted)


class PausesByItself(Remote):
    def pause(self):
        pass


class WaitsByItself(Remote):
    async def wait_for_playout(self):
        return await super().wait_for_playout()


async def say(line, seconds, *, begins=True):
    speech = line.session.say("word " * round(seconds * 10))
    await settle(0.01)
    if begins:
        line.speaker.begin()
    return speech


@regression
@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_every_report_is_lost(faults, is_wrapped):
    line = Line(faults, speaker=Remote)
    captions = TranscriptSynchronizer(next_in_chain_audio=line.speaker, next_in_chain_text=None)
    if is_wrapped:
        line.session.output.audio = captions.audio_output
    await line.start()
    for seconds in (2, 10, 2):
        speech = await say(line, seconds)
        await settle(seconds + 2.9)
        assert not speech.done()
        await ends_within(1.2, speech.wait_for_playout())
        assert not speech.interrupted
    assert len(line.replies) == 3
    await line.end()
    await captions.aclose()


@regression
async def test_the_wait_goes_on_from_a_pause_or_a_late_start(faults):
    line = await Line(faults, speaker=Remote).start()
    speech = await say(line, 4, begins=False)
    await settle(60)
    line.speaker.begin()
    await settle(1)
    line.speaker.pause()
    await settle(60)
    line.speaker.resume()
    await settle(5.9)
    assert not speech.done()
    await ends_within(1, speech.wait_for_playout())
    await line.end()


@regression
async def test_the_report_of_an_interruption_is_lost(faults):
    line = await Line(faults, speaker=Remote).start()
    first = await say(line, 30)
    await settle(1)
    await ends_within(3.5, first.interrupt().wait_for_playout())
    second = await say(line, 2)
    line.speaker.report(1, interrupted=True)
    await settle(2)
    assert not second.done()
    line.speaker.report(2)
    await ends_within(0.1, second.wait_for_playout())
    await line.end()


@regression
@pytest.mark.parametrize("seed", range(10))
async def test_no_speech_ends_before_its_audio_whatever_comes_late(faults, seed):
    rng, loop = random.Random(seed), asyncio.get_running_loop()
    line = await Line(faults, speaker=Remote).start()
    for lateness in (None, *rng.choices([0, 0, 2, 5, 9, None], k=6)):
        seconds = rng.choice([1, 2, 2, 6])
        speech, began = await say(line, seconds), now()
        if lateness is not None:
            loop.call_later(seconds + lateness, line.speaker.report, seconds)
        await ends_within(seconds + 31, speech.wait_for_playout())
        assert now() - began > seconds - 0.1
    await line.end()


@pytest.mark.parametrize("speaker", [Remote, PausesByItself])
@pytest.mark.parametrize("why", ["ringing", "paused", "lagging"])
async def test_an_output_that_is_only_slow_ends_its_own_speech(faults, speaker, why):
    line = await Line(faults, speaker=speaker).start()
    speech = await say(line, 4, begins=why != "ringing")
    if why == "paused":
        line.speaker.pause()
    await settle(7 if why == "lagging" else 300)
    assert not speech.done()
    line.speaker.resume()
    line.speaker.report(4)
    await ends_within(0.1, speech.wait_for_playout())
    await line.end()


@pytest.mark.parametrize("speech_is_older", [False, True])
async def test_a_tool_that_awaits_playout_waits_for_the_report(faults, speech_is_older):
    @function_tool
    async def pay(context: RunContext):
        await (context.wait_for_playout() if speech_is_older else line.session.say("word " * 20))
        paid.append(now())

    class Teller(Agent):
        async def llm_node(self, *_):
            if speech_is_older:
                yield "word " * 20
                yield FlushSentinel()
                await settle(1)
            yield llm.ChatChunk(id="", delta=llm.ChoiceDelta(tool_calls=[call]))

    line, paid = Line(faults, speaker=Remote), []
    call = llm.FunctionToolCall(name="pay", arguments="{}", call_id="call")
    await line.start(Teller(instructions="", tools=[pay]))
    line.session.generate_reply()
    await settle(2)
    line.speaker.begin()
    await settle(60)
    line.speaker.report(2)
    reported_at = now()
    await settle()
    assert paid == [reported_at]
    await line.end()


async def test_an_output_that_has_been_late_is_waited_for(faults):
    line = await Line(faults, speaker=Remote).start()
    for _ in range(3):
        speech = await say(line, 2)
        await settle(12)
        ended_early = speech.done()
        line.speaker.report(2)
        await ends_within(0.1, speech.wait_for_playout())
    assert not ended_early
    await line.end()


@pytest.mark.parametrize(("seconds", "lag"), [(2, 2), (30, 5)])
async def test_an_output_that_has_lagged_within_the_grace_is_waited_for(faults, seconds, lag):
    line = await Line(faults, speaker=Remote).start()
    await say(line, seconds)
    await settle(seconds + lag)
    line.speaker.report(seconds)
    await settle()
    goodbye = await say(line, 1)
    await settle(6)
    assert not goodbye.done()
    line.speaker.report(1)
    await ends_within(0.1, goodbye.wait_for_playout())
    await line.end()


@regression
async def test_an_output_that_has_been_punctual_is_not(faults):
    line = await Line(faults, speaker=Remote).start()
    await say(line, 2)
    await settle(2.2)
    line.speaker.report(2)
    await settle()
    await ends_within(4.6, (await say(line, 1)).wait_for_playout())
    await line.end()


@pytest.mark.parametrize("interrupted", [False, True])
async def test_an_output_that_cannot_be_cleared_plays_the_next_speech_later(faults, interrupted):
    line = await Line(faults, speaker=Remote).start()
    first = await say(line, 20)
    await settle(1)
    first.interrupt()
    await settle(6)
    goodbye = await say(line, 2)
    await settle(13)
    line.speaker.report(20, interrupted)
    await settle(2)
    assert not goodbye.done()
    line.speaker.report(2)
    await ends_within(0.1, goodbye.wait_for_playout())
    await line.end()


@pytest.mark.skipif(not hasattr(Remote, "on_playback_progressed"), reason="no such report")
async def test_an_output_that_reports_progress_is_waited_for(faults):
    line = await Line(faults, speaker=Remote).start()
    speech = await say(line, 10)
    for second in range(20):
        await settle(1)
        line.speaker.on_playback_progressed(started_at=0, offset=second / 2, duration=0.5)
    assert not speech.done()
    line.speaker.report(10)
    await line.end()


async def test_an_output_with_its_own_wait_is_left_alone(faults):
    line = await Line(faults, speaker=WaitsByItself).start()
    speech = await say(line, 2)
    await settle(60)
    assert not speech.done()
    line.speaker.report(2)
    await line.end()


async def test_an_avatar_that_does_not_say_when_it_begins_may_be_slow_to(faults):
    line = await Line(faults, speaker=lambda _: QueueAudioOutput(sample_rate=24000)).start()
    speech = await say(line, 2, begins=False)
    await settle(14)
    assert not speech.done()
    line.speaker.notify_playback_finished(2, False)
    await ends_within(0.1, speech.wait_for_playout())
    await line.end()


async def test_a_voice_that_pauses_in_mid_speech_is_waited_for(faults):
    async def text():
        yield "This is the first sentence of it. And "
        await settle(8)
        yield "this is the second."

    line = await Line(faults).start()
    await line.session.say(text())
    assert line.speaker.played == pytest.approx(1.2, abs=0.05)
    await line.end()
