"""Reliability fixes for livekit-agents. Installing the package applies them."""

from .aio.report import CloseReport, Location, StepReport
from .providers.hedging import set_hedge_delay
from .registry import install, status
from .runtime.budgets import TeardownBudget
from .runtime.status import FixStatus
from .session.api import close_report, on_stall, set_teardown_budget
from .session.stall import Stall

__all__ = [
    "CloseReport",
    "FixStatus",
    "Location",
    "Stall",
    "StepReport",
    "TeardownBudget",
    "close_report",
    "install",
    "on_stall",
    "set_hedge_delay",
    "set_teardown_budget",
    "status",
]
