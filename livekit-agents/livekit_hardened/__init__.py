"""Reliability fixes for livekit-agents. Installing the package applies them."""

from .aio.report import CloseReport, Location, StepReport
from .providers.hedging import set_hedge_delay
from .registry import install, status
from .runtime.budgets import TeardownBudget
from .runtime.status import FixStatus
from .session.api import call_report, close_report, on_stall, set_outage_plan, set_teardown_budget
from .session.outage_plan import OutagePlan
from .session.record import CallReport, ErrorReport
from .session.stall import Stall

__all__ = [
    "CallReport",
    "CloseReport",
    "ErrorReport",
    "FixStatus",
    "Location",
    "OutagePlan",
    "Stall",
    "StepReport",
    "TeardownBudget",
    "call_report",
    "close_report",
    "install",
    "on_stall",
    "set_hedge_delay",
    "set_outage_plan",
    "set_teardown_budget",
    "status",
]
