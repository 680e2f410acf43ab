"""The STT stream and its reader."""

import asyncio
import contextlib
import random
import time

import pytest
from livekit import rtc
from livekit.agents import Agent, APIConnectionError, stt
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone

from midcall.line import EndingSTT, Line, restarts
from support import before, now, other_tasks, reached, settle

regression = pytest.mark.regression
tolerates_errors = pytest.mark.skipif(
    before("1.6.6"), reason="upstream closes the session at a stream's first error"
)


async def ending_line(faults, agent=None, **options):
    return await Line(faults, stt=EndingSTT(faults), **options).start(agent)


class Filtering(Agent):
    """Its node holds the default one in a variable, so an error leaves that one running."""

    def __init__(self, faults):
        super().__init__(instructions="")
        self.faults = faults

    async def stt_node(self, audio, model_settings):
        heard = Agent.default.stt_node(self, audio, model_settings)
        async for event in heard:
            await self.faults.at("node")
            yield event


@regression
@tolerates_errors
async def test_a_reset_connection_is_reopened(faults, caplog):
    line = await Line(faults).start()
    faults.fail("stt.frame", ConnectionResetError(), times=1)
    await line.say("lost")
    await reached(faults, "stt.frame")
    await line.say("hello")
    assert (line.answered, line.closes) == (["hello"], [])
    assert restarts(caplog) == [
        "the stt loop failed with ConnectionResetError; restarting it in 0.1 s"
    ]


@regression
@pytest.mark.parametrize("custom_node", [False, True])
async def test_a_stream_that_ends_is_reopened_with_the_words_said_meanwhile(faults, custom_node):
    line = await ending_line(faults, Filtering(faults) if custom_node else None)
    line.session.stt.hang_up()
    await settle(0.01)
    await line.say("meanwhile")
    await line.say("hello")
    # A node may have been masking at the time.
    assert line.answered == (["hello"] if custom_node else ["meanwhile", "hello"])
    assert (faults.opened["stt"], faults.closed["stt"]) == (2, 1)


@pytest.mark.parametrize("asker", ["the same agent", "the next agent"])
async def test_old_words_do_not_answer_a_question_that_came_after_them(faults, asker):
    faults.fail("stt.open", ConnectionResetError(), times=4)
    line = await Line(faults).start()
    await line.make_noise(7)
    await line.say("yes please", 1)
    if asker == "the next agent":
        line.session.update_agent(Agent(instructions=""))
        await settle()
    else:
        line.session.say("May we record this call?")
    await line.make_noise(20)
    assert "yes please" not in line.session.stt.heard


@regression
@tolerates_errors
async def test_words_given_to_a_stream_that_never_connects_go_to_the_next(faults):
    async def refuse():
        await asyncio.sleep(1)
        raise ConnectionRefusedError

    faults.call("stt.connect", refuse, times=2)
    line = Line(faults)
    await line.session.start(Agent(instructions=""))
    await line.say("hello", 10)
    await reached(faults, "stt.connect")
    assert (line.answered, list(line.session.stt.heard)) == (["hello"], ["hello"])


@regression
async def test_only_the_latest_15_seconds_are_kept(faults):
    line = await ending_line(faults)
    line.session.stt.hang_up()
    await settle(0.01)
    for number in range(100):  # each takes 0.2 s
        line.microphone.say(str(number))
    await settle()
    assert list(line.session.stt.heard) == [str(number) for number in range(25, 100)]


@regression
async def test_timestamps_allow_for_the_audio_that_was_kept(faults, monkeypatch):
    clock = asyncio.get_running_loop().time
    monkeypatch.setattr(time, "time", lambda: 1e9 + clock())
    line = await ending_line(faults)
    first = line.session.stt.newest
    for tick in range(100):
        if tick in (50, 55):  # the second restart comes 2 s later
            line.session.stt.hang_up()
        line.push(tone(level=1))
        await settle(0.1)
    began_after = line.session.stt.newest.start_time_offset - first.start_time_offset
    assert began_after == pytest.approx(5.5, abs=0.25)


@regression
@tolerates_errors
async def test_a_failed_node_leaves_no_reader_to_take_the_next_ones_audio(faults):
    class Careless(Agent):
        async def stt_node(self, audio, model_settings):
            async def feed():
                async for frame in audio:
                    with contextlib.suppress(RuntimeError):
                        stream.push_frame(frame)

            stream = self.session.stt.stream()
            feeders.append(asyncio.create_task(feed()))
            async for event in stream:
                yield event

    feeders = []
    line = await Line(faults).start(Careless(instructions=""))
    faults.fail("stt.frame", ConnectionResetError(), times=1)
    await line.say("lost")
    await reached(faults, "stt.frame")
    for words in ("one", "two", "three"):
        await line.say(words)
    assert line.answered == ["one", "two", "three"]
    assert [feeder.done() for feeder in feeders] == [True, False]


async def test_a_node_that_raises_an_error_of_its_own_is_not_run_again(faults):
    """It may be a gate, as when the caller withdraws consent."""
    line = await Line(faults).start(Filtering(faults))
    faults.fail("node", PermissionError(), times=1)
    await line.say("stop recording")
    await reached(faults, "node")
    await line.say("secret", 60)
    assert (faults.opened["stt"], line.session.history.messages(), line.closes) == (1, [], [])


@regression
async def test_a_stream_that_refuses_a_new_sample_rate_is_reopened(faults):
    class Narrowband(fakes.AudioInput):
        async def __anext__(self):
            frame = await super().__anext__()
            return rtc.AudioFrame(frame.data, 8000, 1, frame.samples_per_channel)

    line = await Line(faults).start()
    await line.say("one")
    line.microphone = line.session.input.audio = Narrowband(faults)
    await line.say("")
    await line.say("two")
    assert line.answered == ["one", "two"]


@regression
async def test_a_malformed_event_costs_only_itself(faults):
    line = await ending_line(faults)
    line.session.stt.newest._event_ch.send_nowait(
        stt.SpeechEvent(stt.SpeechEventType.FINAL_TRANSCRIPT, alternatives=[])
    )
    await line.say("hello")
    assert (line.answered, faults.opened["stt"]) == (["hello"], 1)


@regression
async def test_speech_that_only_the_dead_stream_saw_begin_is_ended(faults):
    line = await ending_line(faults, vad=None, turn_handling={"turn_detection": "stt"})
    line.session.stt.newest._event_ch.send_nowait(
        stt.SpeechEvent(stt.SpeechEventType.START_OF_SPEECH)
    )
    await line.say("hello", 1)
    if line.session.user_state != "speaking":
        raise RuntimeError("the caller never began")
    line.session.stt.hang_up()
    await settle(5)
    assert (line.session.user_state, line.answered) == ("listening", ["hello"])


@regression
@pytest.mark.parametrize("handoff_after", [None, 0, 0.05, 0.1])
async def test_a_stream_that_is_passed_to_the_next_agent_is_reopened(faults, handoff_after):
    line = await ending_line(faults)
    if handoff_after is not None:
        line.session.stt.hang_up()
        await settle(handoff_after)
    line.session.update_agent(Agent(instructions=""))
    await settle(20)
    if handoff_after is None:
        line.session.stt.hang_up()
        await settle()
    await line.say("hello")
    assert (line.answered, faults.still_open.count("stt")) == (["hello"], 1)


@regression
async def test_a_stream_that_cannot_be_opened_is_reported_once_and_tried_now_and_then(faults):
    faults.fail("stt.open", error := ValueError("wss://stt?key=hunter2"))
    line, began, times = await Line(faults).start(), now() - 1, []
    line.session.on("error", lambda: times.append(now() - began))
    await line.make_noise(100)
    assert [(event.source, event.error.error) for event in line.errors] == [
        (line.session.stt, error)
    ]
    assert (line.fatal, times) == (["stt"], [pytest.approx(23, abs=0.1)])
    assert "hunter2" not in str(line.errors[0].error)  # which upstream sends to the room
    assert faults.visits("stt.open") == 8

    faults.recover()
    await line.make_noise(30)
    await line.say("hello")
    assert (line.answered, line.closes) == (["hello"], [])


@regression
@tolerates_errors
@pytest.mark.parametrize("then", [ConnectionResetError(), APIConnectionError(retryable=False)])
async def test_a_stream_that_keeps_failing_is_reported(faults, then):
    """The errors of the attempts between the first and the last are recoverable."""
    faults.fail("stt.connect", ConnectionResetError())
    line = await Line(faults).start()
    faults.fail("stt.connect", then)
    await line.make_noise(48)
    assert (len(line.fatal), line.closes) == (2, [])
    assert type(line.errors[-1].error.error) is type(then)
    first, *between, last = [event.error.recoverable for event in line.errors]
    assert (first, set(between), last) == (False, {True}, False)
    assert faults.opened["stt"] == 6  # older releases also retry within each, whatever the error


@regression
async def test_earlier_typing_and_a_last_spoken_turn_do_not_hide_that_a_call_is_deaf(faults):
    line = await ending_line(faults)
    await line.session.generate_reply(user_input="typed")
    await line.say("spoken", 0.1)
    faults.fail("stt.open", ValueError())
    line.session.stt.hang_up()
    await line.make_noise(30)
    assert (line.answered, line.fatal) == (["typed", "spoken"], ["stt"])


@regression
async def test_a_nodes_own_error_is_reported(faults):
    line = await Line(faults).start(Filtering(faults))
    faults.fail("node", ValueError(), times=1)
    await line.say("hello")
    assert line.fatal == ["stt"]


@regression
@pytest.mark.parametrize("spell", ["a transcript", "time"])
async def test_the_backoff_resets_after_a_healthy_spell(faults, caplog, spell):
    line = await ending_line(faults)
    for _ in range(8):
        line.session.stt.hang_up()
        await (line.say("hello", 3) if spell == "a transcript" else line.make_noise(12))
    assert restarts(caplog) == ["the stt loop ended early; restarting it in 0.1 s"] * 8
    assert line.closes == []


@tolerates_errors
@pytest.mark.parametrize("no_audio", ["absent", "disabled"])
async def test_a_chat_in_text_goes_on_without_its_stt(faults, no_audio):
    faults.fail("stt.connect", ConnectionResetError())
    line = Line(faults)
    if no_audio == "absent":
        line.session.input.audio = None
    else:
        line.session.input.set_audio_enabled(False)
    await line.start()
    await settle(300)
    assert line.closes == []
    await line.session.generate_reply(user_input="hello")
    assert line.answered == ["hello"]


@tolerates_errors
async def test_a_realtime_model_that_ends_turns_goes_on_without_its_stt(faults):
    faults.fail("stt.connect", ConnectionResetError())
    model = fakes.RealtimeModel(faults)
    model.capabilities.turn_detection = True
    line = await Line(faults, llm=model, turn_handling={"turn_detection": "realtime_llm"}).start()
    await line.make_noise(100)
    await reached(faults, "stt.connect")
    assert (len(line.fatal), line.closes) == (1, [])  # upstream's own, for the first error


@pytest.mark.parametrize("ends", ["at once", "after a transcript", "after end_input"])
async def test_a_node_that_ends_on_purpose_is_left_alone(faults, caplog, ends):
    class Once(Agent):
        async def stt_node(self, audio, model_settings):
            await faults.at("node")
            if ends == "at once":
                return
            async with self.session.stt.stream() as stream:
                stream.push_frame(fakes.speech("hello"))
                if ends == "after end_input":
                    stream.end_input()
                async for event in stream:
                    yield event
                    if ends == "after a transcript":
                        return

    line = await Line(faults).start(Once(instructions=""))
    await settle(100)
    assert (faults.visits("node"), restarts(caplog), line.closes) == (1, [], [])


async def test_upstreams_own_retries_and_clear_user_turn_are_no_restarts(faults, caplog):
    faults.fail("stt.connect", times=2)
    line = await Line(faults).start()
    await settle(10)
    line.session.clear_user_turn()
    await settle()
    await line.say("hello")
    assert (line.answered, restarts(caplog)) == (["hello"], [])


@tolerates_errors
async def test_a_failover_is_no_restart(faults, caplog):
    adapter = stt.FallbackAdapter([fakes.STT(faults), fakes.STT(faults, name="backup")])
    line = await Line(faults, stt=adapter).start()
    faults.fail("stt.frame", ConnectionResetError())
    await line.say("")
    await line.say("hello")
    assert (line.answered, restarts(caplog)) == (["hello"], [])


@pytest.mark.parametrize("point", ["stt.close", "vad.close"])
async def test_an_error_that_hides_a_handoffs_cancellation_restarts_nothing(faults, caplog, point):
    line = await Line(faults).start(Filtering(faults))
    faults.fail(point, ValueError(), times=1)
    line.session.update_agent(Agent(instructions="next"))
    await reached(faults, point)
    await settle()
    await line.say("hello")
    assert (line.session.current_agent.instructions, line.answered) == ("next", ["hello"])
    assert restarts(caplog) == []


@pytest.mark.parametrize("seed", range(25))
async def test_no_restart_delays_or_outlives_a_close(faults, seed):
    rng, line = random.Random(seed), await ending_line(faults)
    for _ in range(rng.randrange(1, 6)):
        point = rng.choice(["stt.open", "vad.frame", "audio_input.frame", "handoff", "end"])
        if point == "handoff":
            line.session.update_agent(Agent(instructions=""))
        else:
            faults.fail(point, ValueError(), times=rng.randrange(1, 3))
            if point in ("stt.open", "end"):
                line.session.stt.hang_up()
        line.push(tone())
        await settle(rng.choice([0, 0.01, 0.1, 0.15, 2.1]))
    began = now()
    await line.session.aclose()
    assert now() - began < 0.01
    opened = faults.opened.copy()
    await settle(0.01)
    assert (other_tasks(), faults.still_open) == (set(), [])
    await settle(100)
    assert faults.opened == opened
