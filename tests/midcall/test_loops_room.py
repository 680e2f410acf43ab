"""RoomIO, background audio and an avatar, on a room that is connected to nothing."""

import asyncio
import types
from unittest import mock

import pytest
from livekit import rtc
from livekit.agents import Agent, BackgroundAudioPlayer, room_io, utils
from livekit.agents.voice import avatar
from livekit.agents.voice.room_io import _output
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone

from midcall.line import Line
from support import reached

pytestmark = pytest.mark.regression


class Source:
    """Stands in for `rtc.AudioSource`."""

    queued_duration = 0.0

    def __init__(self, faults):
        self.faults, self.frames = faults, 0

    async def capture_frame(self, frame):
        await self.faults.at("source")
        self.frames += 1

    async def wait_for_playout(self): ...

    def clear_queue(self): ...

    async def aclose(self): ...


class Track(utils.aio.Chan):
    def say(self, words):
        for frame in (fakes.speech(words), tone(level=0)):
            self.send_nowait(types.SimpleNamespace(frame=frame))

    async def aclose(self):
        self.close()


@pytest.fixture
def room(faults, monkeypatch):
    microphone = mock.Mock(source=rtc.TrackSource.SOURCE_MICROPHONE, sid="TR_1", audio_features=[])
    caller = mock.Mock(
        rtc.RemoteParticipant,
        identity="caller",
        sid="PA_1",
        kind=rtc.ParticipantKind.PARTICIPANT_KIND_STANDARD,
        attributes={},
        track_publications={"TR_1": microphone},
    )
    local = mock.AsyncMock(identity="agent", track_publications={})
    local.add_rpc_interceptor = mock.Mock()
    local.publish_track.return_value.sid = "TR_2"
    room = mock.Mock(remote_participants={"caller": caller}, local_participant=local)
    room.source = Source(faults)
    monkeypatch.setattr(rtc, "AudioSource", lambda *_, **__: room.source)
    monkeypatch.setattr(rtc.LocalAudioTrack, "create_audio_track", mock.Mock())
    monkeypatch.setattr(rtc.AudioStream, "from_track", lambda **_: room.track)
    gain = mock.Mock(process_stream=lambda _: faults.passes("gain"))
    monkeypatch.setattr(rtc, "AudioProcessingModule", lambda **_: gain)
    return room


async def joined(faults, room, *, text_output=False):
    room.track, line = Track(), Line(faults)
    options = room_io.RoomOptions(text_input=False, text_output=text_output)
    await room_io.RoomIO(line.session, room, options=options).start()
    await line.session.start(Agent(instructions=""))
    return line


async def within(seconds, condition):
    """On real time: upstream spins while audio is waiting, and virtual time would stand still."""
    for _ in range(round(seconds / 0.01)):
        if condition():
            break
        await asyncio.sleep(0.01)
    return condition()


@pytest.mark.real_time
async def test_a_refused_frame_costs_only_itself(faults, room):
    line = await joined(faults, room)
    faults.fail("source", Exception("InvalidState - failed to capture frame"), times=1)
    first = line.session.say("Hello.")
    await reached(faults, "source")
    assert await within(3, first.done)
    played, second = room.source.frames, line.session.say("Are you there?")
    assert await within(3, second.done)
    assert room.source.frames > played > 0


@pytest.mark.real_time
async def test_a_reply_that_is_played_during_a_close_survives_a_refused_frame(faults, room):
    line = await joined(faults, room)
    faults.fail("source", Exception(), times=1)
    speech = line.session.say("Goodbye.")
    line.session.shutdown(drain=True)
    await reached(faults, "source")
    assert await within(3, lambda: line.closes)
    assert (speech.interrupted, room.source.frames > 0) == (False, True)


@pytest.mark.real_time
async def test_a_source_that_refuses_every_frame_closes_the_session(faults, room):
    line = await joined(faults, room)
    faults.fail("source", Exception())
    line.session.say("word " * 30)
    await reached(faults, "source")
    assert await within(6, lambda: line.closes)
    assert (line.closes[0].error.type, faults.visits("source")) == ("tts_error", 21)
    assert [event.source for event in line.errors] == [line.session.tts]


async def test_a_frame_that_cannot_be_processed_costs_only_itself(faults, room):
    line = await joined(faults, room)
    line.session.output.audio = fakes.AudioOutput(faults)
    faults.fail("gain", RuntimeError(), times=1)
    room.track.say("lost")
    await reached(faults, "gain")
    room.track.say("hello")
    await asyncio.sleep(5)
    assert line.answered == ["hello"]


async def test_a_track_that_can_never_be_processed_is_reported(faults, room):
    line = await joined(faults, room)
    faults.fail("gain", RuntimeError())
    for _ in range(20):
        room.track.say("hello")
    await reached(faults, "gain")
    await asyncio.sleep(10)
    assert (line.fatal, line.closes) == (["room_input"], [])


async def test_the_callers_transcript_is_published_after_an_error(faults, room, monkeypatch):
    async def capture_text(self, text):
        if text in ("one", "two"):
            await faults.at("publish")

    monkeypatch.setattr(_output._ParticipantTranscriptionOutput, "capture_text", capture_text)
    line = await joined(faults, room, text_output=True)
    line.session.output.audio, line.session.output.transcription = fakes.AudioOutput(faults), None
    faults.fail("publish", RuntimeError(), times=1)
    for words in ("one", "two"):
        room.track.say(words)
        await asyncio.sleep(5)
    await reached(faults, "publish")
    assert faults.visits("publish") == 2


async def test_background_audio_plays_on_after_a_refused_frame(faults, room):
    async def hum():
        for _ in range(10):
            yield tone(48000)

    faults.fail("source", Exception(), times=1)
    player = BackgroundAudioPlayer()
    await player.start(room=room)
    player.play(hum())
    await reached(faults, "source")
    await asyncio.sleep(5)
    await player.aclose()
    assert room.source.frames > 0


@pytest.mark.parametrize("failures", [1, None])
async def test_an_avatar_goes_on_or_reports_its_error(faults, room, monkeypatch, failures):
    class Face(avatar.VideoGenerator):
        async def push_audio(self, frame):
            await faults.at("face")

        def clear_buffer(self): ...

        async def __aiter__(self):
            await asyncio.Future()
            yield

    monkeypatch.setattr(rtc, "VideoSource", mock.Mock(return_value=mock.AsyncMock()))
    monkeypatch.setattr(rtc, "AVSynchronizer", mock.Mock(return_value=mock.AsyncMock()))
    faults.fail("face", OSError(), times=failures)
    options = avatar.AvatarOptions(2, 2, 30, 24000, 1)
    audio = avatar.QueueAudioOutput(sample_rate=24000)
    runner = avatar.AvatarRunner(room, audio_recv=audio, video_gen=Face(), options=options)
    await runner.start()
    for _ in range(30):
        await audio.capture_frame(tone())
    await reached(faults, "face")
    complete = asyncio.create_task(runner.wait_for_complete())
    await asyncio.sleep(10)
    assert faults.visits("face") == (30 if failures else 21)
    assert not complete.done() if failures else isinstance(complete.exception(), OSError)
    await runner.aclose()
