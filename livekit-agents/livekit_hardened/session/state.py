"""Everything that this package keeps for one session."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..patching import Slot
from ..runtime.budgets import TeardownBudget
from .call import Call, Parts
from .stall import Stall

if TYPE_CHECKING:
    from livekit.agents import AgentSession

_FIELD = Slot[object]("state").field


class SessionState(Parts):
    """It lasts as long as the session, which may be started more than once."""

    def __init__(self) -> None:
        super().__init__()
        self.call: Call | None = None
        """The latest. There is none unless a fix needs to know the session's tasks."""
        self.budget: TeardownBudget | None = None
        self.stall_callbacks: list[Callable[[Stall], object]] = []


def state_of(session: AgentSession[Any]) -> SessionState:
    if (state := vars(session).get(_FIELD)) is None:
        state = vars(session)[_FIELD] = SessionState()
    return state


def call_of(session: object) -> Call | None:
    state: SessionState | None = getattr(session, _FIELD, None)
    return state.call if state else None
