"""A call whose stalls and dead air are collected, with fakes that only those tests need."""

import asyncio
import dataclasses

from livekit import rtc
from livekit.agents import Agent, AgentTask, RunContext, StopResponse, function_tool, llm
from livekit.agents.voice import io
from livekit.plugins import faults as fakes

from call_rig import NO_TIMERS, CallRig
from livekit_hardened import on_stall
from livekit_hardened.runtime import metrics
from support import now, settle


def words(seconds):
    """A reply that lasts so long."""
    return "word " * round(seconds * 10)


class Survey(AgentTask):
    async def on_enter(self):
        self.session.say("What is your name?")

    @function_tool
    async def record(self):
        """Record the answer."""
        self.complete("Ann")


class Clerk(Agent):
    def __init__(self, faults, name="clerk", *, greeting=None, **options):
        super().__init__(instructions="", **options)
        self.faults, self.name, self.greeting = faults, name, greeting

    async def on_enter(self):
        await self.faults.at(f"{self.name}.on_enter")
        if self.greeting:
            await self.greeting(self.session)
        await self.faults.at(f"{self.name}.greeted")

    async def on_exit(self):
        await self.faults.at(f"{self.name}.on_exit")

    async def on_user_turn_completed(self, turn_ctx, new_message):
        await self.faults.at("turn")
        if new_message.text_content == "ignore me":
            raise StopResponse

    @function_tool
    async def look_up(self):
        """Look something up."""
        await self.faults.at("tool")
        return "found"

    @function_tool
    async def announce(self):
        """Speak, and then look something up."""
        await self.session.say(words(3))
        await self.faults.at("tool")
        return "found"

    @function_tool
    async def charge(self, context: RunContext):
        """Charge a card."""
        context.disallow_interruptions()
        await self.faults.at("tool")

    @function_tool
    async def take_note(self):
        """Needs no reply."""
        await self.faults.at("tool")

    @function_tool
    async def research(self, context: RunContext):
        """Runs on in the background."""
        await context.update("started")
        await self.faults.at("tool")

    @function_tool
    async def survey(self):
        """Ask for the caller's name."""
        name = await Survey(instructions="", tools=[fakes.Toolset(self.faults, name="forms")])
        await self.faults.at("surveyed")
        return name

    @function_tool
    async def transfer(self):
        """Hand off."""
        tools = [fakes.Toolset(self.faults, name="crm")]
        return Clerk(self.faults, "next", greeting=lambda s: s.say("Hello."), tools=tools)


class Detector:
    model = provider = "detector"

    def __init__(self, faults, probability=1.0):
        self.faults, self.probability = faults, probability

    async def supports_language(self, language):
        return True

    async def unlikely_threshold(self, language):
        return 0.5

    async def predict_end_of_turn(self, chat_ctx, *, timeout=None):
        await self.faults.at("detector")
        return self.probability


class PausingOutput(io.AudioOutput):
    """Queues any amount of audio and plays it frame by frame, as a room does. Point: `play`."""

    def __init__(self, faults):
        super().__init__(label="pausing", capabilities=io.AudioOutputCapabilities(pause=True))
        self.faults, self.frames, self.player = faults, asyncio.Queue(), None
        self.going, self.position = asyncio.Event(), 0.0
        self.going.set()

    async def capture_frame(self, frame: rtc.AudioFrame):
        await super().capture_frame(frame)
        self.frames.put_nowait(frame)
        self.player = self.player or asyncio.create_task(self.play())

    async def play(self):
        while frame := await self.frames.get():
            await self.going.wait()
            await self.faults.at("play")
            if not self.position:
                self.on_playback_started(created_at=0)
            self.position += frame.duration
            await asyncio.sleep(frame.duration)
        self.end(interrupted=False)

    def end(self, interrupted):
        position, self.position, self.player, self.frames = self.position, 0, None, asyncio.Queue()
        self.on_playback_finished(playback_position=position, interrupted=interrupted)

    def flush(self):
        super().flush()
        if self.player:
            self.frames.put_nowait(None)

    def clear_buffer(self):
        if self.player:
            super().flush()
            self.player.cancel()
            self.end(interrupted=True)

    def pause(self):
        super().pause()
        self.going.clear()

    def resume(self):
        super().resume()
        self.going.set()


class Line(CallRig):
    def __init__(self, faults, replies=(), *, realtime=None, **options):
        """`realtime` holds the capabilities that differ from the fake model's."""
        self.stalls, self.times = [], []
        if realtime is not None:
            self.model = options["llm"] = fakes.RealtimeModel(faults, replies)
            self.model._capabilities = dataclasses.replace(self.model.capabilities, **realtime)
            if realtime.get("turn_detection"):
                options["turn_handling"] = {"turn_detection": "realtime_llm"}
                options |= {"vad": None, "stt": None}
        super().__init__(faults, replies, **NO_TIMERS | options)
        on_stall(self.session, self.stalls.append)
        on_stall(self.session, lambda _: self.times.append(now()))

    def new_agent(self):
        return Clerk(self.faults)

    async def say(self, words="hello", wait=60):
        await super().say(words, wait)

    async def server_hears_a_turn(self):
        [session] = self.model.sessions
        session.emit("input_speech_started", llm.InputSpeechStartedEvent())
        await settle()
        session.emit("input_speech_stopped", llm.InputSpeechStoppedEvent(False))

    async def server_replies(self):
        [session] = self.model.sessions
        generation = await session.generate_reply()
        session.emit("generation_created", dataclasses.replace(generation, user_initiated=False))

    @property
    def named(self):
        return [(stall.cause, stall.name) for stall in self.stalls]


def recorded(monkeypatch, metric):
    """A list that fills with the metric's values, or with its labels if it has any."""
    seen = []

    def sink(which, value, labels):
        if which is metric:
            seen.append(labels or value)

    monkeypatch.setattr(metrics, "sinks", [*metrics.sinks, sink])
    return seen
