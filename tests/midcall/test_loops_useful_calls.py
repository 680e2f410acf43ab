"""Calls that are of use on stock although a loop has failed. A restart must not spoil them."""

import asyncio

import pytest
from livekit.agents import Agent, APIConnectionError, stt
from livekit.agents.voice import io
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone

from midcall.line import EndingSTT, Line, restarts
from support import before, our_logs, reached, settle

tolerates_errors = pytest.mark.skipif(
    before("1.6.6"), reason="upstream closes the session at a stream's first error"
)


@pytest.mark.parametrize("fault", ["no VAD for it", pytest.param("reset", marks=tolerates_errors)])
async def test_a_chat_whose_microphone_is_never_opened(faults, caplog, fault):
    """A room's audio input is there and enabled whether or not a track is published."""
    faults.fail("stt.connect", ConnectionResetError())
    line = Line(faults, stt=fakes.STT(faults, streaming=fault == "reset"), vad=None)
    await line.start()
    await settle(300)
    assert line.closes == []
    await line.session.generate_reply(user_input="hello")
    assert line.answered == ["hello"]
    assert len(restarts(caplog)) <= 1


@pytest.mark.parametrize("point", ["stt.open", "audio_input.frame"])
async def test_a_caller_who_is_not_heard_and_types_instead(faults, point):
    faults.fail(point, ValueError())
    line = await Line(faults).start()
    await line.make_noise(5)
    await line.session.generate_reply(user_input="hello?")
    await line.make_noise(100)
    await reached(faults, point)
    assert (line.answered, line.fatal, line.closes) == (["hello?"], [], [])


async def test_a_muted_caller_whose_provider_hangs_up_on_idle_streams(faults):
    line = await Line(faults, stt=EndingSTT(faults)).start()
    for _ in range(60):
        await settle(4)
        line.session.stt.hang_up()
    assert (line.closes, faults.opened["stt"]) == ([], 1)


@pytest.mark.parametrize("audio", ["none", "zeros", "zeros after one sound"])
async def test_a_scripted_stt_plays_once(faults, audio):
    class Script(stt.RecognizeStream):
        async def _run(self):
            await asyncio.sleep(2)
            self._event_ch.send_nowait(await self._stt.recognize(fakes.speech("hello")))

    class Scripted(fakes.STT):
        def stream(self, **options):
            return Script(stt=self, **options)

    line = await Line(faults, stt=Scripted(faults)).start()
    if audio == "zeros after one sound":
        await line.make_noise(1)
    await (settle(30) if audio == "none" else line.stay_quiet(30))
    assert line.answered == ["hello"]


async def test_a_vad_that_does_nothing_in_a_test_without_sound(faults, caplog):
    class Idle(fakes.VAD):
        def stream(self):
            stream = super().stream()
            stream._task.cancel()
            return stream

    line = await Line(faults, vad=Idle(faults)).start()
    await line.stay_quiet(60)
    assert len(restarts(caplog)) <= 1


async def test_push_to_talk_with_a_realtime_model_needs_no_stt(faults):
    faults.fail("stt.open", ValueError())
    options = {"llm": fakes.RealtimeModel(faults), "turn_handling": {"turn_detection": "manual"}}
    line = await Line(faults, **options).start()
    for _ in range(3):
        await line.say("hello", 5)
        await line.make_noise(25)
        assert (line.fatal, line.closes) == ([], [])
        line.session.commit_user_turn()
        await settle(5)
    assert faults.visits("realtime.reply") == 3


@pytest.mark.parametrize("kind", ["streaming", "in a fallback adapter", "in a stream adapter"])
async def test_a_realtime_call_outlasts_an_outage_of_the_stt_that_only_captions_it(faults, kind):
    class Captioned(Agent):
        async def stt_node(self, audio, model_settings):
            faults.passes("node")
            async for event in Agent.default.stt_node(self, audio, model_settings):
                yield event

    model = fakes.RealtimeModel(faults)
    model.capabilities.turn_detection = True
    provider = fakes.STT(faults, streaming=kind != "in a stream adapter")
    if kind == "in a fallback adapter":
        provider = stt.FallbackAdapter([provider])
    faults.fail("node", ValueError(), times=1)
    for point in ("stt.connect", "stt.recognize"):
        faults.fail(point, APIConnectionError(retryable=False))
    line = Line(faults, llm=model, stt=provider, turn_handling={"turn_detection": "realtime_llm"})
    await line.start(Captioned(instructions=""))
    for _ in range(40):
        await line.say("hello")
    assert (line.closes, line.fatal) == ([], [])
    assert faults.visits("node") < 15


@pytest.mark.parametrize("apology", [1, 10, 40])
async def test_the_application_switches_to_another_stt_after_an_apology(faults, apology):
    line = await Line(faults).start()

    def switch(event):
        if not event.error.recoverable:
            event.error.recoverable = before("1.6.6")
            switches.append(line.session.say("word " * 10 * apology, allow_interruptions=False))
            line.session.update_agent(Agent(instructions="", stt=fakes.STT(faults, name="backup")))

    switches = []
    line.session.on("error", switch)
    faults.fail("stt.frame", ConnectionResetError())
    await line.make_noise(50)
    assert (len(switches), line.closes) == (1, [])
    await line.say("hello")
    assert line.answered == ["hello"]


@pytest.mark.parametrize("point", ["stt.open", "stt.frame", "audio_input.frame"])
async def test_a_keypad_menu_whose_handler_reads_the_source_and_excuses_the_error(faults, point):
    def excuse(event):
        sources.append(event.source)
        providers.append(event.source.provider)
        event.error.recoverable = True

    faults.fail(point, ConnectionResetError())
    line, sources, providers = Line(faults), [], []
    line.session.on("error", excuse)
    await line.start()
    await line.make_noise(90)
    await reached(faults, point)
    assert line.closes == []
    assert (sources, len(providers)) == ([line.session.stt] * len(line.errors), len(line.errors))
    await line.session.generate_reply(user_input="1")
    assert line.answered == ["1"]


@pytest.mark.parametrize("point", ["stt.open", "audio_input.frame"])
async def test_an_announcement_with_no_error_handler_is_heard_to_its_end(faults, point):
    faults.fail(point, ValueError())
    line = await Line(faults).start()
    for _ in range(6):
        assert line.closes == []
        await line.session.say("Please hold.", allow_interruptions=False)
        await line.make_noise(20)
    await reached(faults, point)


class Socket(io.AudioInput):
    def __init__(self):
        super().__init__(label="socket")
        self._frames = self._read()

    async def _read(self):
        yield tone(level=0)
        raise ConnectionResetError

    async def __anext__(self):
        return await anext(self._frames)


async def test_the_application_replaces_an_input_whose_socket_has_dropped(faults, caplog):
    line = Line(faults)
    line.session.input.audio = Socket()
    await line.start()
    await settle(20)
    assert line.closes == []
    line.session.input.audio = line.microphone
    await line.say("hello", 60)
    assert (line.answered, line.closes) == (["hello"], [])
    assert len(restarts(caplog)) <= 2


async def test_a_video_input_that_has_finished_with_an_error_is_left_alone(faults, caplog):
    async def frames():
        raise OSError
        yield

    class Camera(io.VideoInput):
        source_frames = frames()

        async def __anext__(self):
            return await anext(self.source_frames)

    line = Line(faults)
    line.session.input.video = Camera(label="camera")
    await line.start()
    await settle(600)
    assert len(our_logs(caplog)) <= 3
