"""The public functions that act on one session."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import settings
from ..aio.report import CloseReport
from ..budgets import TeardownBudget
from ..patching import Slot
from .call import call_of
from .stall import Stall

if TYPE_CHECKING:
    from livekit.agents import AgentSession

_budget = Slot[TeardownBudget]("budget")
_stall_callbacks = Slot[tuple[Callable[[Stall], object], ...]]("stall_callbacks")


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


def on_stall(session: AgentSession[Any], callback: Callable[[Stall], object]) -> None:
    """Call `callback`, plain or async, when the caller has waited too long for a reply.

    It stays registered if the session is started again. Registering it twice changes nothing.
    """
    if not callable(callback):
        raise TypeError(f"callback must be callable, not {callback!r}")
    if callback not in (callbacks := stall_callbacks(session)):
        _stall_callbacks.set(session, (*callbacks, callback))


def stall_callbacks(session: AgentSession[Any]) -> tuple[Callable[[Stall], object], ...]:
    return _stall_callbacks.get(session) or ()


def teardown_budget(session: AgentSession[Any]) -> TeardownBudget:
    return _budget.get(session) or settings.default_budget()
