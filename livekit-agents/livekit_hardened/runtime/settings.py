"""The `LIVEKIT_HARDENED_*` environment variables, and warnings about the set-up."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Sequence

from .budgets import TeardownBudget
from .logs import logger

DRAIN_TIMEOUT = "LIVEKIT_HARDENED_DRAIN_TIMEOUT"
CLOSE_TIMEOUT = "LIVEKIT_HARDENED_CLOSE_TIMEOUT"
FINISH_TIMEOUT = "LIVEKIT_HARDENED_FINISH_TIMEOUT"
HEDGE_DELAY = "LIVEKIT_HARDENED_HEDGE_DELAY"
STALL_TIMEOUT = "LIVEKIT_HARDENED_STALL_TIMEOUT"
DISABLE = "LIVEKIT_HARDENED_DISABLE"
ONLY = "LIVEKIT_HARDENED_ONLY"
STRICT = "LIVEKIT_HARDENED_STRICT"

_PREFIX = "LIVEKIT_HARDENED_"
_READ_AT_IMPORT = (DISABLE, ONLY, STRICT)
_ALL = (DRAIN_TIMEOUT, CLOSE_TIMEOUT, FINISH_TIMEOUT, HEDGE_DELAY, STALL_TIMEOUT, *_READ_AT_IMPORT)

_DEFAULT_STALL_TIMEOUT = 10.0
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")

_warned: set[str] = set()
_at_import: dict[str, str] = {}


class HardeningError(RuntimeError):
    """A set-up warning under `LIVEKIT_HARDENED_STRICT`."""


def warn(message: str, *, may_raise: bool = True) -> None:
    """Log a set-up problem once per process, or raise it in strict mode."""
    if may_raise and _read(STRICT) in _ON:
        raise HardeningError(f"{message} ({STRICT} is set)")
    if message not in _warned:
        _warned.add(message)
        logger.warning("%s", message)


def check(*, at_import: bool) -> None:
    """Report what will not work. Only at import, where that costs no call, may it raise."""
    for name in _READ_AT_IMPORT:
        if _at_import.setdefault(name, _read(name)) != _read(name):
            problem = f"{name} was set after livekit was imported, which is too late"
            warn(f"{problem}: set it in the real environment, not in .env", may_raise=at_import)
    for name in list(os.environ):
        if name.upper().startswith(_PREFIX) and name not in _ALL:
            warn(f"{name} is not a setting: they are {', '.join(_ALL)}", may_raise=at_import)
    if _read(STRICT) not in _ON + _OFF:
        _reject(STRICT, "1 or 0, true or false, yes or no, on or off", "using 0", at_import)
    default_budget(may_raise=at_import)
    default_hedge_delay(may_raise=at_import)
    stall_timeout(may_raise=at_import)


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
    _reject(name, "seconds, 0 or more, or inf", instead, may_raise)
    return None


def disabled_fixes(known: Sequence[str]) -> dict[str, str]:
    """Each with the variable that turns it off."""
    chosen = _fixes_in(ONLY, known) if _read(ONLY) else known
    disabled = {name: ONLY for name in known if name not in chosen}
    return disabled | dict.fromkeys(_fixes_in(DISABLE, known), DISABLE)


def _fixes_in(variable: str, known: Sequence[str]) -> Collection[str]:
    names = set(re.findall(r"[^,\s]+", _read(variable).replace("-", "_")))
    if unknown := names - {"all", *known}:
        accepts = f"all, or names separated by commas: {', '.join(known)}"
        _reject(variable, accepts, f"ignoring {', '.join(sorted(unknown))}", True)
    return known if "all" in names else names


def _read(name: str) -> str:
    # Docker's --env-file keeps the quotes that a shell would remove.
    return os.environ.get(name, "").strip().strip("'\"").strip().lower()


def _reject(name: str, accepts: str, instead: str, may_raise: bool) -> None:
    message = f"{name}={os.environ[name]!r} is not valid: it accepts {accepts}; {instead}"
    warn(message, may_raise=may_raise)
