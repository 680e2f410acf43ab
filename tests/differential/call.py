"""Holds the call that a plan describes: the application's side, the caller's, and the ending."""

import asyncio
import contextlib
import pkgutil
import typing

from livekit.agents import Agent, AgentSession, llm
from livekit.agents.voice.events import EventTypes
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone

from differential import agents, providers
from differential.job import Job
from differential.ledger import Ledger, describe

# Long enough for the moves, all of the slow work and every limit.
LONGEST = 1200
# A model that answered within the same instant would race a close by turns of the loop.
LEAST_LATENCY = {"llm.request": 0.007, "realtime.reply": 0.007}
EVENT_FIELDS = ("old_state", "new_state", "transcript", "is_final", "user_initiated")


class Call:
    def __init__(self, plan):
        self.plan, self.ledger = plan, Ledger()
        self.faults = providers.Faults(self.ledger)
        for point, seconds in (LEAST_LATENCY | plan.latency).items():
            self.faults.delay(point, seconds)
        self.microphone = fakes.AudioInput(self.faults)
        self.job = Job(self) if plan.in_job else None
        self.session = self.shared_toolset = None
        self._cue = asyncio.Event()
        self._tasks = []

    async def hold(self):
        """Returns the ledger's entries."""
        with contextlib.ExitStack() as exits:
            # A job's process exits when the job ends. Elsewhere the loop goes on.
            if self.job:
                await asyncio.wait([self.job.start(exits)], timeout=LONGEST)
            else:
                self.spawn(self.run_application())
                await asyncio.sleep(LONGEST)
            return self.ledger.finish()

    def spawn(self, coroutine):
        self._tasks.append(task := asyncio.create_task(coroutine))
        return task

    def cue_ending(self):
        self._cue.set()

    def effect(self, subject, detail=""):
        self.ledger.note("effects", subject, detail)

    async def work(self, name, channel="effects"):
        """A side effect of the application's, which takes as long as the plan says."""
        self.ledger.note(channel, name, "begins")
        if name == self.plan.ends_during:
            self.cue_ending()
        try:
            if seconds := self.plan.seconds.get(name):
                await self._wait(seconds)
        except asyncio.CancelledError:
            self.ledger.note(channel, name, "is cancelled")
            raise
        self.ledger.note(channel, name, "ends")

    async def tool(self, name):
        await self.work(f"tool {name}")
        return "done"

    async def _wait(self, seconds):
        if self.plan.waits_on == "a task":
            await asyncio.shield(self.spawn(asyncio.sleep(seconds)))
        elif self.plan.waits_on == "a model":
            faults = fakes.Faults()
            faults.delay("llm.request", seconds)
            async with fakes.LLM(faults).chat(chat_ctx=llm.ChatContext()) as stream:
                async for _ in stream:
                    pass
        else:
            await asyncio.sleep(seconds)

    async def run_application(self, **room):
        """A session that cannot start is closed, and a backup takes over its audio and its room."""
        self.spawn(self._follow_the_script())  # from here, to have a job's context variables
        plan = self.plan
        speaker = None if plan.text_only else providers.Speaker(self.faults, plan.report_lag)
        for part in ("first", "backup"):
            session = self.session = self._new_session(part)
            self.shared_toolset = agents.SharedStore(self, "shared")
            session.input.audio, session.output.audio = self.microphone, speaker
            session.output.transcription = providers.Captions(self.faults)
            try:
                await session.start(agents.make_agent(self, part), **room)
            except Exception as error:
                self.effect("start()", f"raises {type(error).__name__}")
                await self.aclose()
            except asyncio.CancelledError:
                self.effect("start()", "is cancelled")
                raise
            else:
                return self.effect("start()", "returns")

    async def start_note_taker(self):
        session = AgentSession(llm=providers.LLM(self.faults, name="notes"), **_offline(vad=None))
        session.on("close", lambda: self.effect("close notes"))
        await session.start(Agent(instructions="Take notes."))
        return session

    def _new_session(self, part):
        tools = [agents.background_tools(self)]
        if "session" in self.plan.toolsets:
            tools.append(agents.Store(self, "session"))
        options = _offline(self.plan.preemptive, vad=fakes.VAD(self.faults), tools=tools)
        session = Session(self, **options | pkgutil.resolve_name(self.plan.providers)(self))
        self.ledger.follow(session)
        for name in typing.get_args(EventTypes):
            if name not in self.plan.ignored_events:
                session.on(name, self._note_event)

        @session.on("close")
        def bill(event):
            self.effect(f"close {part}", event.reason.value)
            for name in self.faults.still_open:
                self.ledger.note("script", "still open at the close", name)
            self.spawn(self.work("upload after close", "own tasks"))

        return session

    def _note_event(self, event):
        if event.type in ("metrics_collected", "session_usage_updated"):
            kind = event.metrics.type if event.type == "metrics_collected" else ""
            return self.ledger.note("metrics", event.type, kind)
        facts = [str(getattr(event, name)) for name in EVENT_FIELDS if hasattr(event, name)]
        if event.type == "conversation_item_added":
            facts.append(describe(event.item))
        elif event.type == "function_tools_executed":
            facts += map(describe, filter(None, event.function_calls + event.function_call_outputs))
        elif event.type == "tool_execution_updated":
            facts += [event.update.type, getattr(event.update, "status", "")]
        elif event.type == "close":
            facts.append(event.reason.value)
        elif event.type == "error":
            facts += [event.error.type, f"recoverable={event.error.recoverable}"]
        self.ledger.note("events", event.type, " ".join(facts))

    async def aclose(self):
        try:
            await self.session.aclose()
        except Exception as error:
            self.effect("aclose()", f"raises {type(error).__name__}")
        else:
            self.effect("aclose()", "returns")

    async def _follow_the_script(self):
        moves = self.spawn(Caller(self).make_moves())
        await self._cue.wait()
        await asyncio.sleep(self.plan.ends_after)
        moves.cancel()
        ending = self.plan.ending
        if ending == "aclose":
            self.ledger.note("script", "close is asked for")
            self.spawn(self.aclose())
        elif ending in ("drain", "shutdown"):
            self.session.shutdown(drain=ending == "drain")
        elif ending == "end job":
            self.ledger.note("script", "job begins to end")
            self.job.context.shutdown()
        if self.job:
            await asyncio.sleep(0 if ending == "hang up" else 90.013)
            await self.job.lose_caller()


class Session(AgentSession):
    """Writes down when each change of agents and each close was asked for."""

    def __init__(self, call, **options):
        super().__init__(**options)
        self.note = call.ledger.note

    def update_agent(self, agent):
        old, new = (type(each).__name__ for each in (self.current_agent, agent))
        self.note("script", "update_agent", f"{old} to {new}")
        super().update_agent(agent)

    def shutdown(self, *, drain=True):
        self.note("script", "close is asked for")
        super().shutdown(drain=drain)


class Caller:
    """Also what the application does unasked, from outside its agents."""

    def __init__(self, call):
        self.call = call

    async def make_moves(self):
        await asyncio.sleep(0.011)
        for number, (pause, move, argument) in enumerate(self.call.plan.moves):
            await asyncio.sleep(pause)
            words = f"{argument} #{number}"
            self.call.ledger.note("script", move, words)
            try:
                await getattr(self, move)(words)
            except RuntimeError:  # the session has not started, is draining or has closed
                self.call.effect(move, "is refused")
        self.call.cue_ending()

    async def say(self, words):
        self.call.microphone._frames.put_nowait(tone())
        await asyncio.sleep(0.3)
        self.call.microphone.say(words)

    async def type(self, words):
        self.call.session.generate_reply(user_input=words)

    async def remind(self, words):
        self.call.session.say(f"This is reminder {words}, which is read out in full.")

    async def hand_off(self, _):
        self.call.session.update_agent(agents.make_agent(self.call, "next"))

    async def drain(self, _):
        self.call.spawn(self.call.session.drain())


def _offline(preemptive=False, **options):
    """Upstream's defaults for turns and interruptions dial LiveKit Cloud."""
    turn_handling = {
        "turn_detection": "vad",
        "interruption": {"mode": "vad", "resume_false_interruption": False},
        "preemptive_generation": {"enabled": preemptive},
    }
    return {"turn_handling": turn_handling, "aec_warmup_duration": None, **options}
