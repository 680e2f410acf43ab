"""Seeded conversations in which nothing fails. Usage: healthy_calls.py COUNT

Prints, for each, the session's events with their times, the history and the seconds of audio that
were played. Run it with the fixes off and on.
"""

import asyncio
import json
import logging
import random
import sys
import time
import typing

from livekit.agents import Agent, AgentTask, RunContext, StopResponse, function_tool, llm, stt, tts
from livekit.agents.voice.events import EventTypes
from livekit.plugins import faults as fakes

FIELDS = (
    *("type", "old_state", "new_state", "transcript", "is_final", "source", "reason", "role"),
    *("text_content", "interrupted", "name", "output", "is_error"),
)
METRICS = ("metrics_collected", "session_usage_updated")
PARTS = ("item", "metrics", "function_calls", "function_call_outputs")


def summary(thing):
    """Without ids and wall-clock times, which differ between any two runs."""
    if isinstance(thing, list):
        return [summary(part) for part in thing]
    fields = {name: str(getattr(thing, name)) for name in FIELDS if hasattr(thing, name)}
    return fields | {name: summary(getattr(thing, name)) for name in PARTS if hasattr(thing, name)}


class Question(AgentTask):
    async def on_enter(self):
        await self.session.say("What is your name?")
        await asyncio.sleep(0.7)
        self.complete("Ada")


class Clerk(Agent):
    def __init__(self, faults):
        super().__init__(instructions="", tools=[fakes.Toolset(faults)])
        self.faults = faults

    async def on_enter(self):
        self.session.say("Hello, how can I help?")

    async def on_user_turn_completed(self, turn_ctx, new_message):
        await self.faults.at("hook")
        if "never mind" in new_message.text_content:
            raise StopResponse

    @function_tool
    async def look_up(self):
        """Look something up."""
        await self.faults.at("tool")
        return "Found."

    @function_tool
    async def take_note(self):
        """Needs no reply."""

    @function_tool
    async def announce(self, context: RunContext):
        """Speak first, and then work."""
        await context.session.say("One moment.")
        return await self.look_up()

    @function_tool
    async def ask_name(self):
        """Hand the caller to a task, and get them back."""
        return await Question(instructions="")

    @function_tool
    async def transfer(self):
        """Hand the caller on."""
        return Clerk(self.faults)


def replies(rng):
    while True:
        if rng.random() < 0.5:
            tool = rng.choice(["look_up", "take_note", "announce", "ask_name", "transfer"])
            yield fakes.ToolCall(tool)
        yield " ".join(["word"] * rng.randint(1, 30)) + "."


def providers(rng, faults):
    script = replies(random.Random(rng.random()))
    kind = rng.choice(["plain", "plain", "adapters", "realtime"])
    if kind == "realtime":
        return {"llm": fakes.RealtimeModel(faults, script), "stt": None}
    if kind == "plain":
        return {"llm": fakes.LLM(faults, script)}
    return {
        "llm": llm.FallbackAdapter([fakes.LLM(faults, script), fakes.LLM(faults, name="llm2")]),
        "stt": stt.FallbackAdapter([fakes.STT(faults), fakes.STT(faults, name="stt2")]),
        "tts": tts.FallbackAdapter([fakes.TTS(faults), fakes.TTS(faults, name="tts2")]),
    }


async def call(seed):
    rng, faults, loop = random.Random(seed), fakes.Faults(), asyncio.get_running_loop()
    time.time = lambda: 1e9 + loop.time()  # upstream times a turn by the wall clock
    for point, longest in (("tool", 14), ("hook", 0.4), ("llm.request", 3), ("realtime.reply", 3)):
        faults.delay(point, rng.uniform(0, longest))
    session, events = fakes.offline_session(faults, **providers(rng, faults)), []
    for name in typing.get_args(EventTypes):
        session.on(name, lambda event: events.append([round(loop.time(), 3), summary(event)]))
    speaker = session.output.audio
    await session.start(Clerk(faults))
    await asyncio.sleep(3)
    for n in range(rng.randint(3, 8)):
        move = rng.choice(["speak", "speak", "speak", "type", "drop it", "interrupt"])
        if move == "type":
            session.generate_reply(user_input=f"Typed {n}.")
        elif move == "drop it":
            session.input.audio.say("Oh, never mind.")
        else:
            session.input.audio.say(f"Question {n}?")
        await asyncio.sleep(30)
        if move == "interrupt":
            session.say("This is a long announcement, which the caller will not sit through.")
            await asyncio.sleep(rng.uniform(0.1, 0.5))
            session.input.audio.say("Stop, please.")
            await asyncio.sleep(30)
    await session.aclose()
    # Metrics come from tasks of their own, in no fixed order within one instant.
    events.sort(key=lambda event: (event[0], str(event) if event[1]["type"] in METRICS else ""))
    history = summary(session.history.items)
    return {"events": events, "history": history, "played": round(speaker.played, 3)}


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)
    print(json.dumps([fakes.run(call(seed)) for seed in range(int(sys.argv[1]))]))
