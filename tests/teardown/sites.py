"""Every place where a close waits on code that it does not own, and how to get a call there."""

import asyncio
from dataclasses import dataclass, field

from livekit import rtc
from livekit.agents import Agent, AgentTask, RunContext, function_tool, llm
from livekit.agents.llm import mcp
from livekit.agents.llm.async_toolset import AsyncToolset
from livekit.agents.voice import io
from livekit.agents.voice.amd import AMD
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall

from call_rig import CallRig
from support import before, reached, settle
from teardown.parts import MCPServer, job_context

LONG_REPLY = " ".join(["word"] * 20)


class Scripted:
    """Hooks and tools that visit the points `<name>.<hook>`."""

    def __init__(self, faults, name="agent", toolsets=(), **options):
        super().__init__(
            instructions="",
            tools=[fakes.Toolset(faults, name=f"{name}_tools"), *toolsets],
            **options,
        )
        self.faults, self.name = faults, name

    async def on_enter(self):
        await self.faults.at(f"{self.name}.on_enter")

    def exited(self):
        """For tests that count by agent, not by name."""

    async def on_exit(self):
        self.exited()
        await self.faults.at(f"{self.name}.on_exit")

    async def on_user_turn_completed(self, turn_ctx, new_message):
        await self.faults.at(f"{self.name}.on_user_turn_completed")

    @function_tool
    async def look_up(self):
        """Look something up."""
        await self.faults.at(f"{self.name}.tool")

    @function_tool(flags=llm.ToolFlag.CANCELLABLE)
    async def search(self, context: RunContext):
        """Search in the background, unless cancelled."""
        await context.update("searching")
        try:
            await self.faults.at(f"{self.name}.searching")
            await asyncio.Event().wait()
        finally:
            await self.faults.at(f"{self.name}.search_clean_up")

    @function_tool
    async def delegate(self):
        """Hand the call to a nested task."""
        await Subtask(self.faults, "task")


class Caller(Scripted, Agent):
    pass


class Subtask(Scripted, AgentTask):
    pass


class CustomNodes(Caller):
    async def llm_node(self, chat_ctx, tools, model_settings):
        await self.faults.at("agent.llm_node")
        yield "Hello."

    async def stt_node(self, audio, model_settings):
        try:
            async for event in Agent.default.stt_node(self, audio, model_settings):
                yield event
        finally:
            await self.faults.at("agent.stt_node")


class Captions(io.TextOutput):
    def __init__(self, faults):
        super().__init__(label="captions", next_in_chain=None)
        self.faults = faults

    async def capture_text(self, text):
        await self.faults.at("captions.text")

    def flush(self):
        pass


class TurnDetector:
    model = provider = "test"

    def __init__(self, faults):
        self.faults = faults

    async def supports_language(self, language):
        return True

    async def unlikely_threshold(self, language):
        return None

    async def predict_end_of_turn(self, chat_ctx, *, timeout=None):
        await self.faults.at("turn_detector.predict")
        return 1.0


class Phone(CallRig):
    """A session with one of everything, and the moves that bring it to each site."""

    def __init__(self, faults, agent=Caller, realtime=False, turn_detector=False):
        self.script = []

        @function_tool
        async def in_background(context: RunContext):
            """Report progress, and carry on after the reply."""
            await context.update("working")
            await faults.at("background.tool")

        replies = iter(lambda: self.script.pop(0) if self.script else LONG_REPLY, None)
        nested = [fakes.Toolset(faults, name=name) for name in ("inner", "sibling")]
        options = {"llm": fakes.RealtimeModel(faults, replies)} if realtime else {}
        if turn_detector:
            options["turn_handling"] = {"turn_detection": TurnDetector(faults)}
        super().__init__(
            faults,
            replies,
            tools=[
                fakes.Toolset(faults, nested, name="session_tools"),
                AsyncToolset(id="background", tools=[in_background]),
            ],
            user_away_timeout=None,
            **options,
        )
        self.session.output.transcription = Captions(faults)
        self.agent = agent(faults)
        self.starting = None

    @property
    def has_started(self):
        start = self.starting
        return start is None or (start.done() and not start.cancelled() and not start.exception())

    @property
    def left_open(self):
        """A session that never started keeps the application's audio."""
        kept = () if self.has_started else ("audio_input", "audio_output")
        return [name for name in self.faults.still_open if name not in kept]

    async def start(self):
        await super().start(self.agent, wait=0.1)

    async def start_in_a_room(self):
        self.session.output.transcription = self.session.output.audio = None
        self.room = rtc.Room()  # never connected
        await self.session.start(self.agent, room=self.room)
        await settle(0.1)

    async def start_in_a_job(self):
        self.session.options.ivr_detection = True
        starting = self.session.start(self.agent, record={"audio": True})
        await job_context().run(asyncio.create_task, starting)
        await settle(0.1)

    async def detect_machines(self):
        options = {"suppress_compatibility_warning": True}
        if not before("1.9.0"):  # its default models would dial LiveKit Cloud
            options = {"llm": self.session.llm, "stt": fakes.STT(self.faults, name="amd_stt")}
        await AMD(self.session, **options).__aenter__()

    async def connect_mcp(self):
        self.session.tools.append(mcp.MCPToolset(id="mcp", mcp_server=MCPServer(self.faults)))

    async def begin_start(self):
        self.starting = asyncio.create_task(self.session.start(self.agent))

    async def reply(self, reply=LONG_REPLY):
        self.script.append(reply)
        self.session.generate_reply(user_input="hello")

    async def speak(self):
        self.microphone.say("hello")

    async def goodbye(self):
        self.session.say(LONG_REPLY, allow_interruptions=False)

    async def hand_off(self):
        self.session.update_agent(Caller(self.faults, "next"))

    async def delegate(self):
        await self.reply(ToolCall("delegate"))

    async def delegated(self):
        await self.delegate()
        await reached(self.faults, "task.on_enter")
        await settle(0.1)

    async def searching(self):
        await self.reply(ToolCall("search"))
        await reached(self.faults, "agent.searching")

    async def playing(self):
        await self.reply()
        await reached(self.faults, "audio_output.frame")


def calls(tool):
    return lambda phone: phone.reply(ToolCall(tool))


@dataclass(frozen=True)
class Site:
    point: str
    blamed: str
    """Part of the name that the report gives it."""
    moves: tuple = (Phone.start,)
    in_call: bool = False
    """Reached before the close begins."""
    drain: bool = False
    has_tasks: bool = False
    """A resource whose own tasks run for as long as it is open."""
    options: dict = field(default_factory=dict)

    @property
    def is_work(self):
        """The application's own code, and not a provider or a device."""
        owner = self.point.split(".")[0]
        own = ("agent", "task", "next", "background", "inner", "mcp")
        return owner in own or owner.endswith("_tools")

    async def approach(self, phone):
        for move in self.moves:
            await move(phone)
        if self.in_call:
            await reached(phone.faults, self.point)


def during(point, blamed, *moves, **options):
    return Site(point, blamed, (Phone.start, *moves), in_call=True, **options)


def closing(name, blamed=None, *moves, **options):
    return Site(f"{name}.close", blamed or name, (Phone.start, *moves), **options)


def starting(point, blamed, **options):
    return Site(point, blamed, (Phone.begin_start,), in_call=True, **options)


REALTIME, NODES = {"realtime": True}, {"agent": CustomNodes}

SITES = {
    "on_enter": during("agent.on_enter", "on_enter"),
    "on_exit": Site("agent.on_exit", "Caller.on_exit"),
    "on_user_turn_completed": during(
        "agent.on_user_turn_completed", "on_user_turn_completed", Phone.speak
    ),
    "tool": during("agent.tool", "look_up", calls("look_up")),
    "tool, draining": during("agent.tool", "look_up", calls("look_up"), drain=True),
    "tool, realtime": during("agent.tool", "look_up", calls("look_up"), options=REALTIME),
    "background tool": during("background.tool", "in_background", calls("in_background")),
    "cancellable tool": Site("agent.search_clean_up", "search", (Phone.start, Phone.searching)),
    "llm_node": during("agent.llm_node", "llm_node", Phone.reply, drain=True, options=NODES),
    "stt_node": Site("agent.stt_node", "stt_node", options=NODES),
    "turn detector": during(
        "turn_detector.predict", "predict_end_of_turn", Phone.speak, options={"turn_detector": True}
    ),
    "stt close": closing("stt"),
    "stt socket": Site("stt.disconnect", "stt"),
    "vad close": closing("vad"),
    "vad model": Site("vad.disconnect", "vad"),
    "agent toolset": closing("agent_tools"),
    "session toolset": closing("session_tools"),
    "nested toolset": closing("inner"),
    "realtime close": closing("realtime", options=REALTIME),
    "realtime reply": during("realtime.frame", "_speak", Phone.reply, drain=True, options=REALTIME),
    "llm mid-stream": during("llm.chunk", "llm", Phone.reply),
    "llm mid-stream, draining": during("llm.chunk", "llm", Phone.reply, drain=True),
    "llm close": closing("llm", None, Phone.reply, drain=True),
    "tts mid-stream": during("tts.frame", "tts", Phone.reply),
    "tts close": closing("tts", None, Phone.reply, drain=True),
    "goodbye": during("tts.frame", "tts", Phone.goodbye, drain=True),
    "audio output": during("audio_output.frame", "capture_frame", Phone.reply),
    "audio input": during("audio_input.frame", "AudioInput", Phone.speak),
    "text output": during("captions.text", "capture_text", Phone.reply, drain=True),
    "nested task on_enter": during("task.on_enter", "on_enter", Phone.delegate),
    "nested task on_exit": Site("task.on_exit", "Subtask.on_exit", (Phone.start, Phone.delegated)),
    "nested task on_exit, draining": Site(
        "task.on_exit", "Subtask.on_exit", (Phone.start, Phone.delegated), drain=True
    ),
    "nested task tool": during("task.tool", "look_up", Phone.delegated, calls("look_up")),
    "nested task toolset": closing("task_tools", None, Phone.delegated),
    "nested task set-up": during("task_tools.setup", "setup", Phone.delegate),
    "handoff on_exit": during("agent.on_exit", "Caller.on_exit", Phone.hand_off),
    "handoff toolset": during("agent_tools.close", "agent_tools", Phone.hand_off),
    "handoff set-up": during("next_tools.setup", "setup", Phone.hand_off),
    "handoff on_enter": during("next.on_enter", "on_enter", Phone.hand_off),
    "mcp close": Site("mcp.close", "mcp", (Phone.connect_mcp, Phone.start)),
    "amd": closing("amd", "AMD", Phone.detect_machines),
    "ivr": Site("ivr.close", "IVR", (Phone.start_in_a_job,)),
    "recorder": Site("recorder.close", "RecorderIO", (Phone.start_in_a_job,), has_tasks=True),
    "session host": Site("host.close", "Transport", (Phone.start_in_a_room,), has_tasks=True),
    "room transcripts": Site(
        "synchronizer.close", "Synchronizer", (Phone.start_in_a_room,), has_tasks=True
    ),
    "room track": Site("track.close", "AudioOutput", (Phone.start_in_a_room,)),
    "start, mcp": Site(
        "mcp.setup", "MCP", (Phone.connect_mcp, Phone.begin_start), in_call=True, has_tasks=True
    ),
    "start, toolset": starting("agent_tools.setup", "setup"),
    "start, realtime": starting("realtime.update", "update_instructions", options=REALTIME),
}
