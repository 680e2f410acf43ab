"""The record of one call: what happened, in which order, and when."""

import asyncio
import fnmatch
import re
from typing import NamedTuple

IDS_AND_ADDRESSES = re.compile(r"(?<![0-9a-f])[0-9a-f]{12}(?![0-9a-f])")


class Entry(NamedTuple):
    time: float
    channel: str
    """Order counts within a channel: "effects", "events", "history", "room", a provider's name.
    What "script" holds is not compared: it tells the rules when something was set off."""
    subject: str
    detail: str = ""

    def __str__(self):
        return f"{self.time:8.3f}  {self.text}"

    @property
    def text(self):
        return f"{self.channel}: {self.subject} {self.detail}".rstrip()

    def matches(self, *patterns):
        """Whether its text is one of these, in which `*` stands for anything."""
        return any(fnmatch.fnmatchcase(self.text, pattern) for pattern in patterns)


class Ledger:
    def __init__(self):
        self.entries = []
        self._loop = asyncio.get_running_loop()
        self._histories, self._closed = [], []
        self._first_seen = {}
        self._look = None

    def note(self, channel, subject, detail=""):
        self._add(self._now(), channel, subject, detail)
        # Some items have no event. They are dated once all else of this instant has happened.
        if self._look is None and not self._loop.is_closed():
            self._look = self._loop.call_later(0.0001, self._date_new_items)

    def follow(self, session):
        self._histories.append(session.history)
        session.on("close", lambda: self._note_close(session.history))

    def finish(self):
        self._date_new_items()
        for history in self._histories:
            for item in history.items:
                time, when = self._first_seen[item.id, item.type]
                self._add(time, "history", describe(item), when)
        return list(self.entries)

    def _add(self, time, channel, *texts):
        self.entries.append(Entry(time, channel, *(IDS_AND_ADDRESSES.sub("", t) for t in texts)))

    def _note_close(self, history):
        self._date_new_items()
        self._closed.append(history)

    def _date_new_items(self):
        self._look = None
        for history in self._histories:
            when = "after close" if any(h is history for h in self._closed) else ""
            for item in history.items:
                self._first_seen.setdefault((item.id, item.type), (self._now(), when))

    def _now(self):
        return round(self._loop.time(), 3)


def describe(item):
    """A chat item, without the ids that differ between any two runs."""
    if item.type == "message":
        return f"{item.role}: {item.text_content}" + " (interrupted)" * item.interrupted
    if item.type == "function_call":
        return f"call {item.name}"
    if item.type == "function_call_output":
        return f"{'error' if item.is_error else 'result'} {item.name}: {item.output}"
    if item.type == "agent_handoff":
        return f"handoff: {item.old_agent_id} to {item.new_agent_id}"
    return item.type
