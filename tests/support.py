"""Helpers shared by the tests."""

import asyncio
import logging
import os
import subprocess
import sys
from pathlib import Path

from livekit import agents
from packaging.version import Version

ROOT = Path(__file__).parent.parent


def before(release):
    return Version(agents.__version__) < Version(release)


def now():
    return asyncio.get_running_loop().time()


async def settle(seconds=1.0):
    """Let everything that is due in the next `seconds` of virtual time happen."""
    await asyncio.sleep(seconds)


async def reached(faults, point, times=1):
    """Raises no AssertionError, so `--confirm` cannot take a missed fault for the defect."""
    try:
        await asyncio.wait_for(faults.reached(point, times=times), 100)
    except asyncio.TimeoutError:
        raise RuntimeError(f"the fault at {point} was never reached") from None


async def ends_within(seconds, *awaitables):
    """Assert that all of them end in time, and return the result of the first."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    _, pending = await asyncio.wait(tasks, timeout=seconds)
    assert not pending, f"still waiting after {seconds} s: {pending}"
    results = [task.result() for task in tasks]
    return results[0]


def events(emitter, name):
    """A list that fills with the events of this name."""
    seen = []
    emitter.on(name, lambda event: seen.append(event))
    return seen


def other_tasks():
    """The live tasks, apart from the test's own and the one that times it."""
    return {
        task
        for task in asyncio.all_tasks()
        if task is not asyncio.current_task()
        and getattr(task.get_coro(), "__qualname__", "") != "wait"
    }


def our_logs(caplog, level=logging.INFO):
    return [r for r in caplog.records if r.name == "livekit.agents.hardened" and r.levelno >= level]


def python(*args, executable=sys.executable, cwd=None, **settings):
    """Run Python with `LIVEKIT_HARDENED_<KEY>` for each setting, and no others."""
    env = {k: v for k, v in os.environ.items() if not k.startswith("LIVEKIT_HARDENED_")}
    env |= {f"LIVEKIT_HARDENED_{key}": value for key, value in settings.items()}
    command = [str(executable), *map(str, args)]
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=180)
