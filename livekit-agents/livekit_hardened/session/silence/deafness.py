"""Tells a caller whom the STT does not hear from one who coughs."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from livekit.agents import AgentSession

from ...runtime.logs import guard
from ..filters import overrides
from ..playout import playout_of
from . import owed

TRANSCRIPT_TAKES = 3.0
"""A healthy STT has answered by then. Sounds within this time are one try."""
TRANSCRIPT_LEAD = 1.0
"""It may also answer this much sooner than the VAD."""
SENTENCE = 1.5
"""A shorter sound, with the pause that the VAD waits for, may be a cough."""
TRIES = 3
"""So many short sounds are a caller who keeps trying."""
PATIENCE = 20.0
"""Sounds that are further apart have nothing to do with each other."""


@dataclass
class Tries:
    """Sounds in a row that got nothing from the STT."""

    quiet_since: float
    """The end of the first, moved on by the length of the others."""
    latest: float
    count: int = 0
    sentences: int = 0
    reported: int = 0
    """Those that have been counted as unanswered turns."""
    error: str | None = None
    is_proven: bool = False

    @property
    def are_suspect(self) -> bool:
        return self.sentences > 0 or self.are_telling

    @property
    def are_telling(self) -> bool:
        return self.is_proven or self.sentences > 1 or self.count >= TRIES or bool(self.error)


class Deafness:
    def __init__(self, session: AgentSession[Any], suspect: Callable[[Tries], object]) -> None:
        self.can_be_tested: Callable[[], bool] = lambda: False
        """Someone will try the STT on known words, so even a cough is worth suspecting."""
        self._session, self._suspect = session, suspect
        self._loop = asyncio.get_running_loop()
        self._began = self._heard_at = self._failed_at = -math.inf
        self._error: str | None = None
        self._longest = 0.0
        self.tries: Tries | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def error(self) -> str | None:
        """The type of the STT's latest error, if that may have cost the latest sound."""
        return self._error if self._failed_at > self._began - TRANSCRIPT_TAKES else None

    @property
    def is_proven(self) -> bool:
        return self.tries is not None and self.tries.is_proven

    def note_error(self, error: Exception) -> None:
        self._error, self._failed_at = type(error).__name__, self._loop.time()

    def sound_began(self) -> None:
        self._began = self._loop.time()

    def sound_ended(self) -> None:
        if self._heard_at >= self._began - TRANSCRIPT_LEAD:
            return
        now = self._loop.time()
        if self.tries is None or self._began > self.tries.latest + PATIENCE:
            self.tries = Tries(now, now)
        else:
            self.tries.quiet_since += now - self._began
            self.tries.latest = now
        self._longest = max(self._longest, now - self._began)
        if self._timer is None:
            self._timer = self._loop.call_later(TRANSCRIPT_TAKES, self._judge, self._began)

    def forget(self) -> None:
        """The STT has answered, or the call has ended."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self.tries = self._error = None
        self._heard_at, self._longest = self._loop.time(), 0.0

    def _judge(self, began: float) -> None:
        tries, is_sentence = self.tries, self._longest >= SENTENCE
        self._timer, self._longest = None, 0.0
        with guard("looking for a deaf STT"):
            if tries is None or not self._deserves_words(began):
                self.tries = None
                return
            tries.count += 1
            tries.sentences += is_sentence
            tries.error = self.error or tries.error
            if tries.are_suspect or self.can_be_tested():
                self._suspect(tries)

    def _deserves_words(self, began: float) -> bool:
        """Not a sound over the agent's speech, which may be its echo, or kept from the STT."""
        session = self._session
        activity, output = session._activity, session.output.audio
        if activity is None or output is None or playout_of(output).audible_until() > began:
            return False
        if overrides(activity.agent, "stt_node") and not self.error:
            return False
        is_busy = owed.has_speech(activity) or session._activity_lock.locked()
        return owed.needs_transcripts(activity) and owed.may_speak(session) and not is_busy
