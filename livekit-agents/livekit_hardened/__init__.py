"""Reliability fixes for livekit-agents. Installing the package applies them."""

from .aio.report import CloseReport, Location, StepReport
from .budgets import TeardownBudget
from .call.api import close_report, on_stall, set_teardown_budget
from .call.stall import Stall
from .providers.hedging import set_hedge_delay
from .registry import FixStatus, install, status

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
