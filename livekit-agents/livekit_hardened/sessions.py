"""The public functions that act on one session."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from . import settings
from .cleanup.budgets import TeardownBudget
from .cleanup.report import CloseReport

if TYPE_CHECKING:
    from livekit.agents import AgentSession


def set_teardown_budget(session: AgentSession[Any], budget: TeardownBudget) -> None:
    """Use `budget`, not the defaults, for the closes and retries that begin from now on."""
    if not isinstance(budget, TeardownBudget):
        raise TypeError(f"budget must be a TeardownBudget, not {budget!r}")
    vars(session)["_hardened_budget"] = budget


def close_report(session: AgentSession[Any]) -> CloseReport | None:
    """The session's latest close, as far as it has come. None before the first one."""
    call = vars(session).get("_hardened_call")
    return None if call is None else call.report()


def teardown_budget(session: AgentSession[Any]) -> TeardownBudget:
    return vars(session).get("_hardened_budget") or settings.default_budget()
