"""The `LIVEKIT_HARDENED_*` environment variables, and warnings about the set-up."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Sequence

from .budgets import TeardownBudget

DRAIN_TIMEOUT = "LIVEKIT_HARDENED_DRAIN_TIMEOUT"
CLOSE_TIMEOUT = "LIVEKIT_HARDENED_CLOSE_TIMEOUT"
FINISH_TIMEOUT = "LIVEKIT_HARDENED_FINISH_TIMEOUT"
HEDGE_DELAY = "LIVEKIT_HARDENED_HEDGE_DELAY"
STALL_TIMEOUT = "LIVEKIT_HARDENED_STALL_TIMEOUT"
DISABLE = "LIVEKIT_HARDENED_DISABLE"
STRICT = "LIVEKIT_HARDENED_STRICT"

_DEFAULT_STALL_TIMEOUT = 10.0
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")

# Under upstream's logger, so that the worker's log level and handlers apply.
logger = logging.getLogger("livekit.agents.hardened")

_warned: set[str] = set()
_fixes = ""


class HardeningError(RuntimeError):
    """A set-up warning under `LIVEKIT_HARDENED_STRICT`."""


def warn(message: str, *, may_raise: bool = True) -> None:
    """Log a set-up problem once per process, or raise it in strict mode."""
    if may_raise and _read(STRICT) in _ON:
        raise HardeningError(f"{message} ({STRICT} is set)")
    if message not in _warned:
        _warned.add(message)
        logger.warning("%s", message)


def check() -> None:
    """Report bad values at import, where an error cannot cost a call."""
    if _read(STRICT) not in _ON + _OFF:
        _reject(STRICT, "1 or 0, true or false, yes or no, on or off", "using 0")
    default_budget(may_raise=True)
    default_hedge_delay(may_raise=True)
    stall_timeout(may_raise=True)


def note_fixes(release: str, states: Sequence[tuple[str, str]]) -> None:
    """Keep each fix's name and state for `log_fixes`."""
    global _fixes
    by_state: dict[str, list[str]] = {}
    for name, state in states:
        by_state.setdefault(state, []).append(name)
    lists = "; ".join(f"{state}: {', '.join(names)}" for state, names in by_state.items())
    _fixes = f"livekit-agents-hardened on livekit-agents {release}; {lists}"


def log_fixes() -> None:
    logger.info("%s", _fixes)


def default_budget(*, may_raise: bool = False) -> TeardownBudget:
    """Read afresh for each close: applications often load `.env` after their imports."""
    given: dict[str, float] = {}
    for field, name in (
        ("drain", DRAIN_TIMEOUT),
        ("close", CLOSE_TIMEOUT),
        ("finish", FINISH_TIMEOUT),
    ):
        if _read(name):
            instead = f"using {getattr(TeardownBudget(**given), field):g}"
            if (value := _seconds(name, instead, may_raise=may_raise)) is not None:
                given[field] = value
    return TeardownBudget(**given)


def default_hedge_delay(*, may_raise: bool = False) -> float | None:
    """Read afresh for each request. None if it is not set."""
    return _seconds(HEDGE_DELAY, "ignoring it", may_raise=may_raise)


def stall_timeout(*, may_raise: bool = False) -> float:
    """Read afresh for each session."""
    seconds = _seconds(STALL_TIMEOUT, f"using {_DEFAULT_STALL_TIMEOUT:g}", may_raise=may_raise)
    return _DEFAULT_STALL_TIMEOUT if seconds is None else seconds


def _seconds(name: str, instead: str, *, may_raise: bool) -> float | None:
    """None if the variable is not set, or is bad."""
    if not (text := _read(name)):
        return None
    with contextlib.suppress(ValueError):
        if (value := float(text)) >= 0:
            return value
    _reject(name, "seconds, 0 or more, or inf", instead, may_raise=may_raise)
    return None


def disabled_fixes(known: Sequence[str]) -> set[str]:
    names = set(re.findall(r"[^,\s]+", _read(DISABLE).replace("-", "_")))
    if unknown := names - {"all", *known}:
        accepts = f"all, or names separated by commas: {', '.join(known)}"
        _reject(DISABLE, accepts, f"ignoring {', '.join(sorted(unknown))}")
    return set(known) if "all" in names else names


def _read(name: str) -> str:
    # Docker's --env-file keeps the quotes that a shell would remove.
    return os.environ.get(name, "").strip().strip("'\"").strip().lower()


def _reject(name: str, accepts: str, instead: str, *, may_raise: bool = True) -> None:
    message = f"{name}={os.environ[name]!r} is not valid: it accepts {accepts}; {instead}"
    warn(message, may_raise=may_raise)
