"""The one rig for a call: a session on the fakes, the caller's line, and what came of it.

A suite's own providers, agents and moves go in a subclass.
"""

import asyncio
from collections import deque
from itertools import pairwise

from livekit.agents import Agent
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import FRAME_SECONDS, tone

from support import events, now, settle

NO_TIMERS = {"user_away_timeout": None, "session_close_transcript_timeout": 0}


def said(context, role=None):
    """The text of each message of that role, or of all but the system's."""
    return [m.text_content for m in context.messages() if m.role == (role or m.role) != "system"]


async def say(session, words, wait=5):
    session.input.audio.say(words)
    await settle(wait)


class OpenMicrophone(fakes.AudioInput):
    """Sends a frame every 0.1 s, with one of `words` in it or silent."""

    def __init__(self, faults):
        super().__init__(faults)
        self.words, self._next_at = deque(), now()

    async def __anext__(self):
        self._next_at += FRAME_SECONDS
        await asyncio.sleep(self._next_at - now())
        return self.next_frame()

    def next_frame(self):
        return fakes.speech(self.words.popleft()) if self.words else tone(level=0)


class CallRig:
    def __init__(self, faults, replies=(), **options):
        self.build(faults, replies, **options)

    def build(self, faults, replies=(), *, microphone=None, speaker=None, **options):
        """`microphone` and `speaker` are classes. `options` go to the session.

        A subclass whose providers need servers first calls this later, and not `__init__`.
        """
        self.faults = faults
        self.session = session = fakes.offline_session(faults, replies, **options)
        if microphone:
            session.input.audio = microphone(faults)
        if speaker:
            session.output.audio = speaker(faults)
        self.microphone, self.speaker = session.input.audio, session.output.audio
        self.closes, self.errors = events(session, "close"), events(session, "error")

    def new_agent(self):
        return Agent(instructions="")

    async def start(self, agent=None, wait=1):
        await self.session.start(agent or self.new_agent())
        await settle(wait)
        return self

    async def end(self):
        """Lift the faults, and hang up."""
        self.faults.recover()
        await self.session.aclose()

    async def say(self, words, wait=5):
        self.microphone.say(words)
        await settle(wait)

    def push(self, frame):
        self.microphone._frames.put_nowait(frame)

    async def stay_quiet(self, seconds, every=0.5):
        """A real microphone goes on sending frames while nobody speaks."""
        for _ in range(round(seconds / every)):
            self.push(tone(level=0))
            await settle(every)

    async def make_noise(self, seconds):
        """A sound that is no word, each second."""
        for _ in range(seconds):
            self.push(tone())
            await self.stay_quiet(1)

    async def hum(self, seconds):
        """One long sound that is no word."""
        self.push(tone())
        await settle(seconds)
        self.push(tone(level=0))

    def said_by(self, role):
        return [text.strip() for text in said(self.session.history, role)]

    @property
    def replies(self):
        return self.said_by("assistant")

    @property
    def answered(self):
        """What the caller said that a reply followed."""
        pairs = pairwise(self.session.history.messages())
        return [a.text_content for a, b in pairs if (a.role, b.role) == ("user", "assistant")]

    @property
    def close_reasons(self):
        return [event.reason for event in self.closes]

    @property
    def fatal(self):
        """The labels of the unrecoverable errors."""
        return [event.error.label for event in self.errors if not event.error.recoverable]
