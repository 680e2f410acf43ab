"""Helpers shared by the tests."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from livekit_hardened.confirm.support import (
    before,
    ends_within,
    events,
    now,
    other_tasks,
    our_logs,
    reached,
    settle,
)

__all__ = [
    "ROOT",
    "before",
    "ends_within",
    "events",
    "now",
    "other_tasks",
    "our_logs",
    "our_timers",
    "python",
    "reached",
    "settle",
]

ROOT = Path(__file__).parent.parent


def python(*args, executable=sys.executable, cwd=None, **settings):
    """Run Python with `LIVEKIT_HARDENED_<KEY>` for each setting, and no others."""
    env = {k: v for k, v in os.environ.items() if not k.startswith("LIVEKIT_HARDENED_")}
    env |= {f"LIVEKIT_HARDENED_{key}": value for key, value in settings.items()}
    command = [str(executable), *map(str, args)]
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=600)


def our_timers():
    """Each keeps its session in memory until it fires."""
    callbacks = [timer._callback for timer in asyncio.get_running_loop()._scheduled]
    return [c for c in callbacks if getattr(c, "__module__", "").startswith("livekit_hardened")]
