"""Whatever keeps the caller waiting is named, with its line."""

import asyncio
import linecache
import time

import pytest
from livekit.agents import Agent, APIConnectOptions, llm, tts
from livekit.agents.voice.agent_session import SessionConnectOptions
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall
from livekit.plugins.faults.audio import tone

from midcall.stall_rig import Clerk, Detector, Line, PausingOutput, words
from support import before, now, reached, settle

pytestmark = pytest.mark.regression


def source(stall):
    return linecache.getline(stall.location.file, stall.location.line)


@pytest.mark.parametrize(
    ("point", "reply", "realtime", "cause", "name", "line"),
    [
        ("tool", "look_up", None, "tool", "tool 'look_up'", 'at("tool")'),
        ("tool", "look_up", {}, "tool", "tool 'look_up'", 'at("tool")'),
        ("tool", "announce", None, "tool", "tool 'announce'", 'at("tool")'),
        ("tts.stream", "announce", None, "tts", "tts", "_speak("),
        ("turn", None, None, "hook", "Clerk.on_user_turn_completed", 'at("turn")'),
        ("turn", None, {}, "hook", "Clerk.on_user_turn_completed", 'at("turn")'),
        ("llm.request", None, None, "llm", "llm", 'at("request")'),
        ("llm.chunk", None, None, "llm", "llm", 'at("chunk")'),
        ("tts.stream", None, None, "tts", "tts", "_speak("),
        ("tts.frame", None, None, "tts", "tts", "_speak("),
        ("audio_output.frame", None, None, "audio_output", "AudioOutput.capture_frame", ".frame"),
        ("audio_output.frame", None, {}, "audio_output", "AudioOutput.capture_frame", ".frame"),
        ("realtime.reply", None, {}, "realtime", "realtime", 'at("reply")'),
        ("realtime.frame", None, {}, "realtime", "realtime", 'at("frame")'),
        ("realtime.update", "look_up", {}, "realtime", "realtime", 'at("update")'),
        ("clerk.on_exit", "transfer", None, "hook", "Clerk.on_exit", ".on_exit"),
        ("next.on_enter", "transfer", None, "hook", "Clerk.on_enter", ".on_enter"),
        ("crm.setup", "transfer", None, "toolset", "toolset 'crm'", "wait("),
        ("forms.setup", "survey", None, "toolset", "toolset 'forms'", "wait("),
        ("realtime.close", "transfer", {"mutable_tools": False}, "handoff", None, "wait("),
    ],
)
async def test_a_hang_is_named_once(faults, point, reply, realtime, cause, name, line):
    call = await Line(faults, [ToolCall(reply)] if reply else [], realtime=realtime).start()
    faults.hang(point)
    await call.say(wait=0)
    await reached(faults, point, faults.visits(point) + 1)
    await settle(60)
    assert [stall.cause for stall in call.stalls] == [cause]
    [stall] = call.stalls
    assert name in (stall.name, None)
    assert line in source(stall)
    assert stall.duration == pytest.approx(10)
    await call.end()


async def test_silence_after_a_preamble_counts_from_its_last_word(faults):
    call = await Line(faults, [ToolCall("announce")]).start()
    faults.hang("tool")
    await call.say(wait=0)
    await reached(faults, "tool")
    ended = now()
    await settle(60)
    assert call.times == [pytest.approx(ended + 10)]
    await call.end()


async def test_a_reply_that_stops_halfway_counts_from_its_last_frame(faults):
    async def audio():
        for _ in range(250):
            yield tone()
        await faults.at("file")

    call = await Line(faults).start()
    faults.hang("file")
    began = now()
    call.session.say("A recording.", audio=audio())
    await settle(60)
    assert call.named == [("node", "audio")]
    assert call.times == [pytest.approx(began + 35)]
    await call.end()


async def test_a_reply_that_resumes_and_stops_again_stalls_twice(faults):
    async def audio():
        for _ in range(2):
            yield tone()
            await asyncio.sleep(30)

    call = await Line(faults).start()
    await call.session.say("A recording.", audio=audio())
    assert call.named == [("node", "audio")] * 2


@pytest.mark.parametrize("realtime", [None, {}])
async def test_an_output_that_never_finishes(faults, realtime):
    call = await Line(faults, realtime=realtime).start()
    faults.go_silent("audio_output.playout")
    call.speaker.on_playback_started = lambda **_: None  # or `lost_playout` would end the speech
    await call.say()
    assert call.named == [("audio_output", "AudioOutput.wait_for_playout")]


async def test_an_output_that_takes_a_long_reply_and_never_plays_it(faults):
    call = Line(faults, [words(30)])
    call.session.output.audio = PausingOutput(faults)
    await call.start()
    faults.hang("play")
    await call.say(wait=11)
    assert call.named == [("audio_output", "PausingOutput.wait_for_playout")]
    await call.end()


class Nodes(Clerk):
    async def llm_node(self, chat_ctx, tools, model_settings):
        await self.faults.at("llm_node")
        async for chunk in Agent.default.llm_node(self, chat_ctx, tools, model_settings):
            yield chunk

    async def tts_node(self, text, model_settings):
        async for frame in Agent.default.tts_node(self, text, model_settings):
            await self.faults.at("tts_node")
            yield frame

    async def transcription_node(self, text, model_settings):
        async for delta in text:
            await self.faults.at("transcription_node")
            yield delta


@pytest.mark.parametrize(
    ("point", "named"),
    [
        ("llm_node", ("node", "Nodes.llm_node")),
        ("tts_node", ("node", "Nodes.tts_node")),
        ("transcription_node", ("node", "Nodes.transcription_node")),
        ("llm.request", ("llm", "llm")),
        ("tts.stream", ("tts", "tts")),
    ],
)
async def test_a_custom_node_is_blamed_only_for_its_own_waits(faults, point, named):
    call = await Line(faults).start(Nodes(faults))
    faults.hang(point)
    await call.say()
    assert call.named == [named]
    await call.end()


async def test_the_text_of_a_say(faults):
    async def script():
        yield "Your balance is "
        await faults.at("bank")

    call = await Line(faults).start()
    faults.hang("bank")
    call.session.say(script())
    await settle(60)
    assert call.named == [("node", "script")]
    await call.end()


@pytest.mark.parametrize(
    ("point", "greeting", "named"),
    [
        ("clerk.on_enter", None, ("hook", "Clerk.on_enter")),
        ("tts.stream", lambda session: session.say("Hello."), ("tts", "tts")),
        ("llm.request", lambda session: session.generate_reply(), ("llm", "llm")),
        ("crm.setup", None, ("toolset", "toolset 'crm'")),
    ],
)
async def test_a_greeting(faults, point, greeting, named):
    call = Line(faults)
    faults.hang(point)
    agent = Clerk(faults, greeting=greeting, tools=[fakes.Toolset(faults, name="crm")])
    await asyncio.wait([asyncio.create_task(call.start(agent))], timeout=5)
    await settle(60)
    assert call.named == [named]
    await call.end()


async def test_a_handoff_that_waits_for_a_tool_in_the_background(faults):
    call = await Line(faults, [ToolCall("research")]).start()
    faults.hang("tool")
    await call.say()
    call.session.update_agent(Clerk(faults, "next"))
    await settle(60)
    assert call.named == [("tool", "tool 'research'")]
    await call.end()


async def test_a_tool_that_hangs_after_its_agent_task(faults):
    call = await Line(faults, [ToolCall("survey"), ToolCall("record")]).start()
    faults.hang("surveyed")
    await call.say()
    await call.say("Ann")
    assert call.named == [("tool", "tool 'survey'")]
    await call.end()


@pytest.mark.parametrize("streaming", [True, False])
async def test_the_voices_behind_an_adapter(faults, streaming):
    voices = [fakes.TTS(faults, name=name, streaming=streaming) for name in "ab"]
    call = await Line(faults, tts=tts.FallbackAdapter(voices)).start()
    for name in "ab":
        faults.hang(f"{name}.{'stream' if streaming else 'synthesize'}")
    await call.say(wait=25)
    assert [stall.cause for stall in call.stalls] == ["tts"]
    assert call.stalls[0].name in ("a", "a and b")
    assert "_speak(" in source(call.stalls[0])
    await call.end()


@pytest.mark.parametrize(("first_fails", "name"), [(False, "a and b"), (True, "b")])
async def test_the_models_behind_an_adapter(faults, first_fails, name):
    adapter = llm.FallbackAdapter([fakes.LLM(faults, name=name) for name in "ab"])
    call = await Line(faults, llm=adapter).start()
    faults.hang("a.request")
    faults.hang("b.request")
    if first_fails:
        faults.fail("a.request")
    await call.say(wait=25)
    assert call.named == [("llm", name)]
    assert 'at("request")' in source(call.stalls[0])
    await call.end()


@pytest.mark.skipif(before("1.6.5"), reason="no such adapter")
async def test_the_realtime_model_behind_an_adapter(faults):
    models = [fakes.RealtimeModel(faults, name=name) for name in "ab"]
    call = await Line(faults, llm=llm.RealtimeModelFallbackAdapter(models)).start()
    faults.hang("a.reply")
    await call.say(wait=11)
    assert call.named == [("realtime", "a")]
    await call.end()


async def test_a_server_that_hears_the_turn_end_and_never_replies(faults):
    call = await Line(faults, realtime={"turn_detection": True}).start()
    await call.server_hears_a_turn()
    await call.server_replies()
    await settle(60)
    assert call.named == []
    await call.server_hears_a_turn()
    await settle(60)
    assert call.named == [("realtime", "realtime")]


async def test_a_server_that_should_answer_a_tool_unasked(faults):
    capabilities = {"turn_detection": True, "auto_tool_reply_generation": True}
    call = await Line(faults, [ToolCall("look_up")], realtime=capabilities).start()
    await call.server_hears_a_turn()
    await call.server_replies()
    await settle(60)
    assert call.named == [("realtime", "realtime")]


@pytest.mark.parametrize(
    ("point", "named", "error"),
    [
        ("llm.request", ("llm", "llm"), "APIConnectionError"),
        ("tts.stream", ("tts", "tts"), "APIConnectionError"),
        ("llm_node", ("node", "Nodes.llm_node"), "APIConnectionError"),
    ],
)
async def test_a_reply_that_has_failed_is_still_owed(faults, point, named, error):
    once = APIConnectOptions(max_retry=0)
    options = SessionConnectOptions(llm_conn_options=once, tts_conn_options=once)
    call = await Line(faults, conn_options=options).start(Nodes(faults))
    faults.fail(point, times=1)
    await call.say()
    assert call.named == [named]
    assert call.stalls[0].error == error
    assert "scripted" not in str(call.stalls[0])
    await call.say()
    assert len(call.stalls) == 1


async def test_a_reply_that_fails_halfway(faults):
    async def break_off():
        await settle(0.1)
        if faults.visits("tts_node") == 5:
            raise ValueError

    call = await Line(faults, [words(3)]).start(Nodes(faults))
    faults.call("tts_node", break_off)
    await call.say()
    assert call.named == [("node", "Nodes.tts_node")]
    assert call.stalls[0].error == "ValueError"


async def test_a_realtime_reply_that_has_failed(faults):
    call = await Line(faults, realtime={}).start()
    faults.fail("realtime.reply", llm.RealtimeError("timed out"))
    await call.say()
    assert call.named == [("realtime", "realtime")]
    assert call.stalls[0].error == "RealtimeError"


@pytest.mark.parametrize(
    ("point", "reply", "every", "cause"),
    [
        ("llm.request", None, 4, "llm"),
        ("tts.stream", None, 4, "tts"),
        ("detector", None, 4, "turn_detector"),
        ("turn", None, 4, "hook"),
        ("turn", None, 1, "hook"),
        ("crm.setup", "transfer", 4, "toolset"),
    ],
)
async def test_a_caller_who_repeats_hello_does_not_hide_it(faults, point, reply, every, cause):
    options = {"turn_handling": {"turn_detection": Detector(faults)}}
    call = await Line(faults, [ToolCall(reply)] if reply else [], **options).start()
    faults.hang(point)
    began = now()
    while now() < began + 40:
        await call.say("hello?", wait=every)
    assert [stall.cause for stall in call.stalls] == [cause]
    assert call.times[0] - began == pytest.approx(10, abs=1.1)
    await call.end()


@pytest.mark.parametrize(("point", "cause"), [("llm.request", "llm"), ("tts.frame", "tts")])
async def test_noises_that_pause_a_stuck_reply_do_not_hide_it(faults, monkeypatch, point, cause):
    monkeypatch.setenv("LIVEKIT_HARDENED_HEDGE_DELAY", "inf")  # each new request gives one frame
    call = Line(
        faults, turn_handling={"interruption": {"mode": "vad", "resume_false_interruption": True}}
    )
    call.session.output.audio = PausingOutput(faults)
    await call.start()
    faults.hang(point)
    await call.say(wait=3)
    for _ in range(3):
        await call.hum(1)
        await settle(3)
    assert [stall.cause for stall in call.stalls] == [cause]
    await call.end()


async def test_the_time_in_which_the_caller_speaks_is_not_counted(faults):
    call = await Line(faults, [ToolCall("charge")]).start()
    faults.hang("tool")
    began = now()
    await call.say(wait=4)
    await call.hum(30)
    await settle(60)
    assert call.times == [pytest.approx(began + 40)]
    await call.end()


@pytest.mark.real_time
async def test_a_blocked_event_loop_is_not_blamed_on_the_next_step(faults, monkeypatch):
    async def block():
        monkeypatch.setattr(loop, "time", lambda: time.monotonic() + 15)  # as time.sleep(15) would

    loop = asyncio.get_running_loop()
    call = Line(faults, [ToolCall("look_up")])
    await call.session.start(Clerk(faults))
    faults.call("tool", block)
    await call.session.generate_reply()
    await call.session.aclose()
    assert [stall.cause for stall in call.stalls] == ["event_loop"]
