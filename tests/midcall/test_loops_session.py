"""The session's inputs, detectors and scheduler, and the worker's load."""

import ast
import asyncio
import sys

import pytest
from livekit import rtc
from livekit.agents import AgentServer, JobExecutorType, inference, utils
from livekit.agents.inference.eot import transports
from livekit.agents.voice import io
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone

from livekit_hardened.runtime import metrics
from midcall.line import Line, cancelled_future, restarts
from support import ROOT, events, other_tasks, python, reached, settle

regression = pytest.mark.regression


def realtime_line(faults):
    """Only the VAD can end a turn."""
    return Line(faults, llm=fakes.RealtimeModel(faults), stt=None)


@regression
async def test_a_restart_is_logged_and_counted_once(faults, caplog, monkeypatch):
    counted = []
    monkeypatch.setattr(metrics, "sinks", [lambda *record: counted.append(record)])
    line = await Line(faults).start()
    faults.fail("vad.frame", ValueError(), times=1)
    await line.say("hello")
    await line.make_noise(1)
    assert restarts(caplog) == ["the vad loop failed with ValueError; restarting it in 0.1 s"]
    assert [r[1:] for r in counted if r[0] is metrics.LOOP_RESTARTS] == [(1, {"loop": "vad"})]


@regression
@pytest.mark.parametrize("close_fails", [False, True])
async def test_a_turn_in_which_the_vad_dies_is_ended_and_answered(faults, close_fails):
    line = await Line(faults).start()
    line.push(fakes.speech("hello"))
    await settle()
    faults.fail("vad.frame", ValueError(), times=1)
    faults.fail("vad.close", ValueError(), times=int(close_fails))
    line.push(tone(level=0))
    await reached(faults, "vad.frame", times=2)
    await settle(5)
    assert (line.session.user_state, line.answered) == ("listening", ["hello"])


@regression
async def test_a_caller_who_talks_on_through_a_restart_keeps_the_turn(faults):
    line = await Line(faults).start()
    for number, words in enumerate("abcdefghij"):
        faults.fail("vad.frame", ValueError(), times=int(number == 2))
        line.push(fakes.speech(words))
        await settle(0.1)
    assert (line.session.user_state, faults.visits("llm.request")) == ("speaking", 0)
    await line.say("k")
    assert line.answered == ["a b c d e f g h i j k"]


@regression
async def test_speech_from_before_a_restart_does_not_interrupt_its_own_answer(faults):
    line = await Line(faults).start()
    faults.fail("vad.frame", ValueError(), times=2)
    for _ in range(2):
        line.push(tone())
        await settle(0.2)
    states = events(line.session, "user_state_changed")
    line.microphone.say("hello")
    for _ in range(30):
        line.push(tone(level=0))
        await settle(0.1)
    assert (faults.visits("vad.close"), states, line.answered) == (2, [], ["hello"])


@regression
async def test_a_vad_that_ends_is_reopened(faults):
    line = await realtime_line(faults).start()
    faults.call("vad.frame", cancelled_future, times=1)
    await line.say("")
    await reached(faults, "vad.frame")
    replies = faults.visits("realtime.reply")
    await line.say("hello")
    assert faults.visits("realtime.reply") == replies + 1


async def test_a_call_that_has_an_stt_goes_on_without_its_vad(faults):
    faults.fail("vad.frame", ValueError())
    line = await Line(faults).start()
    for _ in range(40):
        await line.say("hello")
    assert (len(line.answered), line.closes) == (40, [])


@regression
async def test_a_call_that_has_only_its_vad_is_told_when_that_keeps_failing(faults):
    faults.fail("vad.frame", ValueError())
    line = await realtime_line(faults).start()
    for _ in range(8):
        await line.say("hello")
    assert (line.fatal, [event.source for event in line.errors]) == (["vad"], [line.session.llm])


@regression
@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks are new in Python 3.12")
async def test_a_loop_that_fails_in_an_eager_first_step_is_restarted(faults):
    """Without an STT or a VAD, since upstream's own streams fail under an eager factory."""
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    line = Line(faults, stt=None, vad=None)
    faults.fail("audio_input.frame", ValueError(), times=1)
    line.microphone.say("hello")
    await line.start()
    assert faults.visits("audio_input.frame") == 2


class File(io.AudioInput):
    def __init__(self, error=None):
        super().__init__(label="file")
        self._frames = self._read(error)

    async def _read(self, error):
        yield fakes.speech("hello")
        yield tone(level=0)
        await asyncio.sleep(1)
        if error:
            raise error

    async def __anext__(self):
        return await anext(self._frames)


async def test_an_input_that_has_ended_is_left_alone(faults, caplog):
    line = Line(faults)
    line.session.input.audio = File()
    await line.start()
    await settle(100)
    assert (line.answered, line.closes, restarts(caplog)) == (["hello"], [], [])


@regression
async def test_an_input_that_is_dead_is_reported_and_then_left_alone(faults, caplog):
    line = Line(faults, ["word " * 80])
    line.session.input.audio = File(error := OSError())
    await line.start()
    await settle(300)
    assert ([event.error.error for event in line.errors], line.closes) == ([error], [])
    assert len(restarts(caplog)) == 3
    assert not line.session.history.items[-1].interrupted
    assert line.answered == ["hello"]


@regression
@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs Task.cancelling")
async def test_an_input_that_awaits_a_cancelled_future_carries_on(faults):
    line = await Line(faults).start()
    faults.call("audio_input.frame", cancelled_future, times=1)
    await line.say("lost")
    await line.say("hello")
    assert line.answered == ["hello"]


async def test_an_input_that_ignores_cancellation_leaves_only_the_task_that_reads_it(faults):
    line = await Line(faults).start()
    faults.swallow_cancellation("audio_input.frame")
    await line.say("hello")
    await reached(faults, "audio_input.frame")
    await line.session.aclose()
    assert [task.get_name() for task in other_tasks()] == ["_forward_audio_task"]
    line.microphone._frames.get = stop_reading


async def stop_reading():
    raise StopAsyncIteration


async def test_a_replaced_input_is_not_read_again(faults, caplog):
    class Masking(fakes.AudioInput):
        async def __anext__(self):
            try:
                return await super().__anext__()
            finally:
                faults.passes("mask")

    line = Line(faults)
    line.session.input.audio = Masking(faults, name="old")
    await line.start()
    faults.fail("mask", OSError())
    line.session.input.audio = line.microphone
    await line.say("hello")
    assert (line.answered, faults.visits("mask"), restarts(caplog)) == (["hello"], 1, [])


@regression
async def test_a_video_sampler_that_fails_loses_frames_and_never_the_call(faults):
    class Camera(io.VideoInput):
        async def __anext__(self):
            await asyncio.sleep(0.5)
            return rtc.VideoFrame(1, 1, rtc.VideoBufferType.RGBA, bytes(4))

    faults.fail("sampler", ValueError(), times=25)
    line = Line(faults, video_sampler=lambda *_: faults.passes("sampler"))
    line.session.input.video = Camera(label="camera")
    await line.start()
    await settle(200)
    assert (faults.visits("sampler") > 30, line.closes) == (True, [])


@regression
async def test_the_scheduler_survives_an_output_that_fails_to_resume(faults):
    class Pausable(fakes.AudioOutput):
        can_pause = True

        def resume(self):
            if asyncio.current_task().get_name() == "_scheduling_task":
                faults.passes("resume")

    faults.fail("resume", OSError(), times=1)
    faults.delay("tts.stream", 1, times=1)
    options = {"mode": "vad", "resume_false_interruption": True}
    line = Line(faults, turn_handling={"interruption": options})
    line.session.output.audio = Pausable(faults)
    await line.start()
    line.session.say("Welcome.")
    await settle(0.1)
    line.push(tone())  # a sound, which pauses the output
    await reached(faults, "resume")
    await line.say("hello", 10)
    assert line.answered == ["hello"]


@regression
async def test_an_interruption_detector_that_ends_gives_way_to_the_vad(faults, caplog):
    class Stream:
        def push_frame(self, frame): ...

        async def aclose(self): ...

        async def __aiter__(self):
            await faults.at("detector")
            return
            yield

    caplog.set_level("INFO", "livekit.agents")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIVEKIT_API_KEY", "dummy")
        patch.setenv("LIVEKIT_API_SECRET", "dummy" * 8)
        patch.setenv("LIVEKIT_INFERENCE_URL", "http://127.0.0.1:9")  # never dialled
        patch.setattr(inference.AdaptiveInterruptionDetector, "stream", lambda *_, **__: Stream())
        line = Line(faults, turn_handling={"interruption": {"mode": "adaptive"}})
        line.session.stt.capabilities.aligned_transcript = "word"
        await line.start()
    await reached(faults, "detector")
    assert "falling back to VAD-based interruption" in caplog.text
    await line.say("hello")
    assert (line.answered, line.closes) == (["hello"], [])


@regression(until="1.9.0")
async def test_the_local_turn_detector_goes_on_reading_after_an_error(faults, monkeypatch):
    monkeypatch.setattr(transports, "_EOT", object)
    monkeypatch.setattr(transports._LocalTransport, "push_frame", lambda *_: faults.passes("frame"))
    faults.fail("frame", ValueError(), times=1)
    stream = inference.TurnDetector(version="v1-mini").stream()
    for _ in range(3):
        stream.push_audio(tone(16000))
        await settle()
    await stream.aclose()
    assert faults.visits("frame") == 3


@regression
@pytest.mark.real_time
async def test_a_worker_goes_on_measuring_its_load(faults):
    loop, measured = asyncio.get_running_loop(), asyncio.Event()
    loads = iter([ValueError()])

    def load():
        if error := next(loads, None):
            raise error
        loop.call_soon_threadsafe(measured.set)
        return 0.1

    server = AgentServer(
        job_executor_type=JobExecutorType.THREAD,
        load_fnc=load,
        num_idle_processes=0,
        host="127.0.0.1",
        port=0,
    )
    server.rtc_session(lambda _: None)
    started = asyncio.Event()
    server.on("worker_started", started.set)
    running = asyncio.create_task(server.run(unregistered=True))
    await asyncio.wait_for(started.wait(), 60)
    waiting = asyncio.create_task(measured.wait())
    await asyncio.wait([waiting], timeout=5)
    await server.aclose()
    await utils.aio.cancel_and_wait(running, waiting)
    assert measured.is_set()


def test_nothing_grows_over_many_restarts():
    program = "import growth, logging; logging.disable(); print(growth.many_restarts(300, 0))"
    result = python("-c", program, cwd=ROOT / "benchmarks")
    growth = ast.literal_eval(result.stdout)
    assert (growth["tasks"], growth["listeners"]) == (0, 0)
    assert growth["our objects"] < 40  # the notes on ended tasks are dropped in batches
