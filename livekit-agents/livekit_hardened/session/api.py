"""The public functions that act on one session."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..aio.report import CloseReport
from ..runtime import settings
from ..runtime.budgets import TeardownBudget
from ..runtime.logs import logger
from .outage_plan import OutagePlan, Planned, followers
from .record import CallReport, Record
from .stall import Stall
from .state import call_of, state_of

if TYPE_CHECKING:
    from livekit.agents import AgentSession


def set_teardown_budget(session: AgentSession[Any], budget: TeardownBudget) -> None:
    """Use `budget`, not the defaults, for the closes and retries that begin from now on."""
    if not isinstance(budget, TeardownBudget):
        raise TypeError(f"budget must be a TeardownBudget, not {budget!r}")
    state_of(session).budget = budget


def close_report(session: AgentSession[Any]) -> CloseReport | None:
    """The session's latest close, as far as it has come. None before the first one.

    It may be called from any thread.
    """
    call = call_of(session)
    return None if call is None else call.report()


def call_report(session: AgentSession[Any]) -> CallReport:
    """What has gone wrong since the session's latest `start()`, as far as the call has come."""
    _check(session)
    if (call := call_of(session)) is None:
        return Record().report(None)
    return call.part(Record).report(call.report() if call.closing else None)


def on_stall(session: AgentSession[Any], callback: Callable[[Stall], object]) -> None:
    """Call `callback`, plain or async, when the caller has waited too long for a reply.

    It stays registered if the session is started again. Registering it twice changes nothing.
    """
    if not callable(callback):
        raise TypeError(f"callback must be callable, not {callback!r}")
    if callback not in (callbacks := state_of(session).stall_callbacks):
        callbacks.append(callback)


def set_outage_plan(session: AgentSession[Any], plan: OutagePlan | None) -> None:
    """Follow `plan` when the agent cannot answer, from now on. None withdraws it.

    It stays set if the session is started again.
    """
    _check(session)
    if not isinstance(plan, (OutagePlan, type(None))):
        raise TypeError(f"plan must be an OutagePlan, not {type(plan).__name__}")
    state_of(session).part(Planned).plan = plan
    if plan and not followers:
        logger.warning("the outage plan will not be followed: the outage_plan fix is not active")
    if (call := call_of(session)) and not call.closing:
        for follow in followers:
            follow(call)


def teardown_budget(session: AgentSession[Any]) -> TeardownBudget:
    return state_of(session).budget or settings.default_budget()


def _check(session: object) -> None:
    """An agent or a job's context would be taken for a session in which nothing happens."""
    from livekit.agents import AgentSession

    if not isinstance(session, AgentSession):
        raise TypeError(f"session must be an AgentSession, not {type(session).__name__}")
