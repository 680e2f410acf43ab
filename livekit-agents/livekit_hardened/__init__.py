"""Reliability fixes for livekit-agents. Installing the package applies them."""

from .cleanup.budgets import TeardownBudget
from .cleanup.report import CloseReport, Location, StepReport
from .registry import FixStatus, install, status
from .sessions import close_report, set_teardown_budget

__all__ = [
    "CloseReport",
    "FixStatus",
    "Location",
    "StepReport",
    "TeardownBudget",
    "close_report",
    "install",
    "set_teardown_budget",
    "status",
]
