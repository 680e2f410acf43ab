"""A turn that we ended is a guess. Its reply may speak, but runs no tool until the STT agrees."""

from __future__ import annotations

import asyncio
import math
import re

from livekit.agents import ToolError
from livekit.agents.voice import SpeechHandle

from ...aio.waiting import now, wait_until

TOOL_WAIT = 5.0
_NEXT_TURN = 10.0  # time for late words to become a turn
_UNCONFIRMED = (
    "This tool did not run: the caller's last words may be misheard or unfinished. "
    "Ask the caller to say them again."
)


def _spelling(text: str) -> list[str]:
    """Without case, spaces or punctuation, except within a number."""
    return re.findall(r"\d+(?:\S\d+)*|\w", text.lower())


class Guess:
    def __init__(self, interim: str, *, lacks_end: bool) -> None:
        self._owed, self._lacks_end = _spelling(interim), lacks_end
        self._is_right: asyncio.Future[bool] = asyncio.Future()
        self._caller_has_spoken = self._has_held_a_tool = False
        self.interim = interim
        """Until a final transcript bears it out."""
        self.has_reply = self.agent_has_spoken = False
        self._covers_until = math.inf

    def covers_next_reply(self) -> bool:
        is_first, self.has_reply = not self.has_reply, True
        return is_first or now() < self._covers_until

    def is_repeated_by(self, text: str, *, is_final: bool) -> bool:
        """Any other words are a turn of their own, as on stock, and so is a refused request."""
        said = _spelling(text)
        is_answered = self.agent_has_spoken and not self._has_held_a_tool
        if self._owed and (is_answered or not self._is_right.done()):
            if is_final and said == self._owed:
                self._owed, self.interim = [], ""
                self._settle_if_borne_out()
                return True
            if not (is_final or self._caller_has_spoken) and said == self._owed[: len(said)]:
                return True
        if said or is_final:
            self._owed = []
            # The model could take a late "yes" for the answer to what it has asked since.
            self.give_up(covers_for=_NEXT_TURN if is_answered else 0)
        return False

    def note_end_of_speech(self) -> None:
        self._lacks_end = False
        self._settle_if_borne_out()

    def note_speech(self) -> None:
        self._caller_has_spoken = True
        self.give_up()

    def give_up(self, covers_for: float = 0) -> None:
        self._covers_until = min(self._covers_until, now() + covers_for)
        self._settle(is_right=False)

    async def permit_tool(self, speech: SpeechHandle) -> None:
        self._has_held_a_tool = True
        await wait_until([self._is_right, speech._interrupt_fut], now() + TOOL_WAIT, first=True)
        self._settle(is_right=False)
        if not self._is_right.result():
            raise ToolError(_UNCONFIRMED)

    def _settle_if_borne_out(self) -> None:
        if not (self._owed or self._lacks_end):
            self._settle(is_right=True)

    def _settle(self, *, is_right: bool) -> None:
        if not self._is_right.done():
            self._is_right.set_result(is_right)
