"""Helpers for these tests and a checkout's."""

import asyncio
import logging
from collections import Counter

from livekit import agents
from packaging.version import Version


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


async def audio_of(adapter, path, text, heard=None):
    """`heard` keeps the audio that came before an error."""
    heard = [] if heard is None else heard
    if path == "synthesize":
        stream = adapter.synthesize(text)
    else:
        stream = adapter.stream()
        stream.push_text(text)
        stream.end_input()
    async with stream:
        async for audio in stream:
            heard.append(audio)
    return heard


async def speak(adapter, path, text):
    return sum(audio.frame.duration for audio in await audio_of(adapter, path, text))


def seconds_per_request(audio):
    seconds = Counter()
    for event in audio:
        seconds[event.request_id] += event.frame.duration
    return list(seconds.values())


def availability(adapter, kind):
    """A list that fills with each provider's label and whether it has become available."""
    seen = []
    adapter.on(
        f"{kind}_availability_changed",
        lambda change: seen.append((getattr(change, kind).label, change.available)),
    )
    return seen
