"""Silences that are nobody's fault raise no alarm."""

import asyncio
import random
from types import SimpleNamespace
from unittest import mock

import pytest
from livekit.agents import llm
from livekit.plugins.faults import ToolCall

from midcall.stall_rig import Clerk, Detector, Line, PausingOutput, words
from support import events, our_logs, reached, settle

REPLY = "All right then."
PAUSING = {"interruption": {"mode": "vad", "resume_false_interruption": True}}


@pytest.mark.parametrize("realtime", [None, {}])
@pytest.mark.parametrize(
    ("said", "replies", "answers"),
    [
        ("hello", [], 1),
        ("hello", [words(45)], 1),
        ("hello", [ToolCall("take_note")], 0),
        ("hello", [ToolCall("look_up")], 1),
        ("hello", [ToolCall("transfer")], 1),
        ("hello", [ToolCall("survey")], 1),
        ("ignore me", [], 0),
    ],
    ids=["short", "long", "no reply", "tool", "handoff", "agent task", "StopResponse"],
)
async def test_a_turn_and_then_a_quiet_caller(faults, realtime, said, replies, answers):
    call = await Line(faults, replies, realtime=realtime).start()
    await settle(60)
    await call.say(said, wait=120)
    assert faults.visits("turn") == 1
    assert len(call.replies) == answers
    assert call.stalls == []
    await call.end()


async def test_a_tool_in_the_background(faults):
    call = await Line(faults, [ToolCall("research")]).start()
    faults.hang("tool")
    await call.say()
    await call.say()
    assert (faults.visits("tool"), call.replies, call.stalls) == (1, [REPLY] * 2, [])
    await call.end()


async def test_an_on_enter_that_runs_for_the_whole_call(faults):
    faults.hang("clerk.greeted")
    call = await Line(faults).start(Clerk(faults, greeting=lambda session: session.say("Hi.")))
    await settle(60)
    await call.say("ignore me")
    assert (faults.visits("clerk.greeted"), call.replies, call.stalls) == (1, ["Hi."], [])
    await call.end()


@pytest.mark.parametrize("preemptive", [False, True])
async def test_a_manual_turn_that_is_not_committed(faults, preemptive):
    handling = {"turn_detection": "manual", "preemptive_generation": {"enabled": preemptive}}
    call = await Line(faults, turn_handling=handling).start()
    faults.hang("llm.request")
    await call.say()
    call.session.commit_user_turn(skip_reply=True)
    await settle(60)
    assert call.stalls == []
    await call.say()
    call.session.commit_user_turn()
    await settle(60)
    assert call.named == [("llm", "llm")]
    await call.end()


async def test_a_preemptive_reply_that_is_never_wanted(faults):
    call = await Line(faults, turn_handling={"preemptive_generation": {"enabled": True}}).start()
    faults.hang("llm.request")
    await call.say("ignore me")
    assert faults.visits("llm.request")
    assert call.stalls == []
    await call.end()


async def test_a_session_without_a_model(faults):
    call = await Line(faults, llm=None).start()
    faults.hang("turn")
    await call.say()
    assert (faults.visits("turn"), call.stalls) == (1, [])
    await call.end()


@pytest.mark.parametrize("how", ["no output", "disabled", "disabled during the wait"])
async def test_a_session_without_audio(faults, how):
    call = Line(faults)
    if how == "no output":
        call.session.output.audio = None
    await call.start()
    call.session.output.set_audio_enabled(how == "disabled during the wait")
    faults.hang("llm.request")
    await call.say(wait=5)
    call.session.output.set_audio_enabled(False)
    await settle(60)
    assert faults.visits("llm.request")
    assert call.stalls == []
    await call.end()


@pytest.mark.parametrize("drain", [True, False])
async def test_a_closing_session(faults, drain):
    call = await Line(faults, [ToolCall("charge")]).start()
    faults.hang("tool")
    await call.say(wait=5)
    call.session.shutdown(drain=drain)
    await settle(100)
    assert (faults.visits("tool"), call.stalls) == (1, [])


async def test_a_reply_that_is_queued_behind_a_long_one(faults):
    call = await Line(faults).start()
    call.session.say(words(40))
    await settle()
    await call.session.generate_reply()  # the agent's state is "thinking" all the while
    assert (len(call.replies), call.stalls) == (2, [])


async def test_a_long_reply_that_the_application_cuts_short(faults):
    call = await Line(faults, [words(40)]).start()
    await call.say(wait=19)
    faults.delay("llm.request", 9)
    call.session.interrupt()
    await call.session.generate_reply()
    assert (len(call.replies), call.stalls) == (2, [])


async def test_a_node_that_raises_as_it_is_interrupted(faults):
    class Untidy(Clerk):
        async def llm_node(self, *_):
            try:
                await faults.at("llm_node")
            finally:
                raise ValueError

    call = await Line(faults).start(Untidy(faults))
    faults.hang("llm_node")
    await call.say(wait=2)
    await call.session.interrupt()
    await settle(60)
    assert (faults.visits("llm_node"), call.stalls) == (1, [])
    await call.end()


async def test_an_output_that_is_replaced_during_a_long_reply(faults):
    call = await Line(faults, [words(40)]).start()
    await call.say(wait=2)
    call.session.output.audio = PausingOutput(faults)
    await settle(60)
    assert (len(call.replies), call.stalls) == (1, [])


@pytest.mark.parametrize("by", ["caller", "application"])
async def test_a_paused_reply(faults, by):
    call = Line(faults, [words(20)], turn_handling=PAUSING)
    call.session.output.audio = output = PausingOutput(faults)
    await call.start()
    await call.say(wait=2)
    for _ in range(3):
        output.pause()  # upstream does so on a real VAD's inferences, which the fake lacks
        await (call.hum(25) if by == "caller" else settle(25))
        await settle(2)
        output.resume()
        await settle(2)
    assert call.replies == []
    await settle(60)
    assert (len(call.replies), call.stalls) == (1, [])


async def test_a_caller_who_talks_for_long_over_a_reply_that_is_due(faults):
    call = await Line(faults).start()
    noise = asyncio.create_task(call.hum(60))
    await settle()
    await call.session.say("Hello.")
    assert (noise.done(), call.stalls) == (True, [])


@pytest.mark.parametrize(("probability", "pause"), [(1, 0.3), (1, 1.5), (0, 2.5)])
async def test_a_caller_who_talks_for_long_with_pauses(faults, probability, pause):
    handling = {"turn_detection": Detector(faults, probability), "endpointing": {"max_delay": 3}}
    call = await Line(faults, turn_handling=handling).start()
    faults.delay("turn", 0.7)
    faults.delay("llm.request", 1)
    for _ in range(40):
        await call.say("and then", wait=pause)
    assert call.replies == []
    await settle(60)
    assert (call.replies, call.stalls) == ([REPLY], [])


async def test_an_endpointing_delay_that_is_longer_than_the_timeout(faults):
    handling = {"turn_detection": Detector(faults, 0), "endpointing": {"max_delay": 19.5}}
    call = await Line(faults, turn_handling=handling).start()
    faults.delay("llm.request", 2)
    await call.say()
    assert (call.replies, call.stalls) == ([REPLY], [])


async def test_a_greeting_that_answering_machine_detection_holds_back(faults):
    call = await Line(faults).start()
    call.session._activity._pause_authorization()  # as the detector does
    faults.hang("tts.stream")
    call.session.say("Hello.")
    await settle(60)
    assert call.stalls == []
    call.session._activity._resume_authorization()
    await settle(11)
    assert call.named == [("tts", "tts")]
    await call.end()


async def test_a_cough(faults):
    call = await Line(faults).start()
    states = events(call.session, "user_state_changed")
    await call.hum(1)
    await settle(60)
    assert (len(states), call.stalls) == (2, [])


@pytest.mark.parametrize(
    "caller", [None, SimpleNamespace(attributes={"sip.callStatus": "dialing"})]
)
async def test_a_greeting_that_waits_for_someone_to_pick_up(faults, caller):
    call = await Line(faults).start()
    room = call.session._room_io = SimpleNamespace(linked_participant=caller)
    faults.hang("audio_output.frame")
    call.session.say("Hello.")
    await settle(59.5)
    room.linked_participant = SimpleNamespace(attributes={"sip.callStatus": "active"})
    await settle(9)
    assert call.stalls == []
    await settle(2)
    assert [stall.cause for stall in call.stalls] == ["audio_output"]
    call.session._room_io = None
    await call.end()


@pytest.mark.parametrize("reply", ["is playing", "has been played", "was interrupted"])
async def test_a_server_that_announces_the_turn_after_its_reply(faults, reply):
    """As Gemini does, once it thinks that the reply has been played."""
    call = await Line(faults, [words(3)], realtime={"turn_detection": True}).start()
    [server] = call.model.sessions
    server.emit("input_speech_started", llm.InputSpeechStartedEvent())
    await call.server_replies()
    await reached(faults, "realtime.frame")
    if reply != "is playing":
        await settle(4 if reply == "has been played" else 1)
        await call.session.interrupt()
    server.emit("input_speech_stopped", llm.InputSpeechStoppedEvent(False))
    await settle(60)
    assert (len(call.replies), call.stalls) == (1, [])
    await call.server_hears_a_turn()
    await settle(60)
    assert call.named == [("realtime", "realtime")]


async def test_a_servers_turn_that_the_application_drops(faults):
    call = await Line(faults, realtime={"turn_detection": True}).start()
    await call.server_hears_a_turn()
    await call.session.interrupt()
    await settle(60)
    assert call.stalls == []


async def test_an_output_that_a_test_gives_a_mock_for_a_frame(faults, caplog):
    await PausingOutput(faults).capture_frame(mock.Mock())
    assert our_logs(caplog) == []


@pytest.mark.parametrize("then", ["replies", "is told not to", "has nothing to answer"])
async def test_a_server_that_answers_tools_unasked(faults, then):
    capabilities = {"turn_detection": True, "auto_tool_reply_generation": True}
    tool = ToolCall("take_note" if then == "has nothing to answer" else "look_up")
    call = await Line(faults, [tool], realtime=capabilities).start()
    if then == "is told not to":
        call.session.on("function_tools_executed", lambda event: event.cancel_tool_reply())
    await call.server_hears_a_turn()
    await call.server_replies()
    await settle(3)
    if then == "replies":
        await call.server_replies()
    await settle(60)
    assert (faults.visits("tool"), call.stalls) == (1, [])


async def test_a_server_that_is_told_not_to_reply(faults):
    call = await Line(faults, realtime={"turn_detection": True}).start()
    call.model._opts = SimpleNamespace(turn_detection=SimpleNamespace(create_response=False))
    await call.server_hears_a_turn()
    await settle(60)
    assert call.stalls == []


@pytest.mark.parametrize("seed", range(12))
async def test_a_healthy_call_whatever_the_caller_does(faults, seed):
    chance = random.Random(seed)
    tools = [ToolCall(name) for name in ("look_up", "take_note", "research", "transfer")]
    replies = []
    for _ in range(30):
        replies += [chance.choice(tools)] * chance.randint(0, 1) + [words(chance.choice([1, 12]))]
    handling = PAUSING | {"preemptive_generation": {"enabled": seed % 2 == 0}}
    call = Line(faults, replies, turn_handling=handling, realtime={} if seed % 3 == 0 else None)
    if seed % 4 < 2:
        call.session.output.audio = PausingOutput(faults)
    await call.start()
    for point in ("turn", "tool", "llm.request", "tts.stream", "realtime.reply"):
        faults.call(point, lambda: asyncio.sleep(chance.uniform(0, 0.6)))
    for step in range(12):
        if step % 3 and chance.random() < 0.4:  # three in a row are a caller who keeps trying
            await call.hum(chance.choice([0.2, 1]))
        else:
            await call.say(chance.choice(["hello", "hello", "ignore me"]), wait=0)
        await settle(chance.choice([0.2, 1, 3, 8, 30]))
    assert call.replies
    assert call.stalls == []
