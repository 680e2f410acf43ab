"""The public functions that act on one session."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import settings
from ..aio.report import CloseReport
from ..budgets import TeardownBudget
from ..patching import Slot
from .call import call_of

if TYPE_CHECKING:
    from livekit.agents import AgentSession

_budget = Slot[TeardownBudget]("budget")


def set_teardown_budget(session: AgentSession[Any], budget: TeardownBudget) -> None:
    """Use `budget`, not the defaults, for the closes and retries that begin from now on."""
    if not isinstance(budget, TeardownBudget):
        raise TypeError(f"budget must be a TeardownBudget, not {budget!r}")
    _budget.set(session, budget)


def close_report(session: AgentSession[Any]) -> CloseReport | None:
    """The session's latest close, as far as it has come. None before the first one.

    It may be called from any thread.
    """
    call = call_of(session)
    return None if call is None else call.report()


def teardown_budget(session: AgentSession[Any]) -> TeardownBudget:
    return _budget.get(session) or settings.default_budget()
