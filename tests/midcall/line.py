"""A call on the fakes, for tests of what goes wrong in the middle of one."""

import asyncio
import logging

from livekit.agents import Agent
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone

from support import events, our_logs, settle


class Line:
    def __init__(self, faults, replies=(), **options):
        defaults = {"user_away_timeout": None, "session_close_transcript_timeout": 0}
        self.session = fakes.offline_session(faults, replies, **(defaults | options))
        self.microphone = self.session.input.audio
        self.closes, self.errors = events(self.session, "close"), events(self.session, "error")

    async def start(self, agent=None):
        await self.session.start(agent or Agent(instructions=""))
        await settle()
        return self

    async def say(self, words, wait=5):
        self.microphone.say(words)
        await settle(wait)

    async def stay_quiet(self, seconds):
        """An open microphone sends silence."""
        for _ in range(seconds * 2):
            self.microphone._frames.put_nowait(tone(level=0))
            await settle(0.5)

    async def make_noise(self, seconds):
        """Sounds that are no words."""
        for _ in range(seconds):
            self.microphone._frames.put_nowait(tone())
            await self.stay_quiet(1)

    @property
    def fatal(self):
        """The labels of the unrecoverable errors."""
        return [event.error.label for event in self.errors if not event.error.recoverable]

    @property
    def answered(self):
        """What the caller said that a reply followed."""
        said = [item for item in self.session.history.items if item.type == "message"]
        pairs = zip(said, said[1:], strict=False)  # noqa: RUF007
        return [a.text_content for a, b in pairs if (a.role, b.role) == ("user", "assistant")]


class EndingSTT(fakes.STT):
    """`hang_up()` ends its newest stream without an error, as a server's goodbye may."""

    def stream(self, **options):
        self.newest = stream = super().stream(**options)
        return stream

    def hang_up(self):
        self.newest._task.cancel()


async def cancelled_future():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


def restarts(caplog):
    lines = (record.getMessage() for record in our_logs(caplog, logging.WARNING))
    return [line for line in lines if " loop " in line]
