"""Runs the selected tests a few at a time around shared workers, since they mostly wait.

They start together on a loop in another thread, and pytest collects each result in its turn. So a
test takes `stage` and its parameters, and no other fixture.
"""

import asyncio
import contextlib
import inspect
import os
import threading

import pytest

from room.stage import Stage

TEST_TIMEOUT = 300


class Overlap:
    def __init__(self, folder, at_once):
        self._results = {}
        self._folder, self._exits = folder, contextlib.AsyncExitStack()
        self._slots = asyncio.Semaphore(int(os.environ.get("AT_ONCE") or at_once))

    async def start(self, clouds):
        """`clouds` maps each test to what makes its cloud. Tests with the same share a worker."""
        stages = {new: Stage(self._exits, self._folder, new) for new in set(clouds.values())}
        workers = {new: await stage.start_worker() for new, stage in stages.items()}
        for item, new in clouds.items():
            self._results[item] = asyncio.create_task(self._run(item, stages[new], workers[new]))

    async def finish(self, item):
        await self._results[item]

    async def aclose(self):
        for task in self._results.values():
            task.cancel()
        await asyncio.gather(*self._results.values(), return_exceptions=True)
        await self._exits.aclose()

    async def _run(self, item, stage, worker):
        names = list(inspect.signature(item.obj).parameters)[1:]
        parameters = {name: item.callspec.params[name] for name in names}
        timeout = getattr(item.module, "TEST_TIMEOUT", TEST_TIMEOUT)
        async with self._slots, stage.scene(worker) as scene:
            await asyncio.wait_for(item.obj(scene, **parameters), timeout)


@contextlib.contextmanager
def overlapping(session, folder, cloud_of, at_once):
    """Starts the session's tests, and yields a function that waits for the result of one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def wait_for(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    overlap = Overlap(folder, at_once)
    try:
        wait_for(
            overlap.start({i: cloud_of(i) for i in session.items if "stage" in i.fixturenames})
        )
        yield lambda item: wait_for(overlap.finish(item))
    finally:
        wait_for(overlap.aclose())
        loop.call_soon_threadsafe(loop.stop)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "stage" not in pyfuncitem.funcargs:
        return None
    pyfuncitem.funcargs["stage"](pyfuncitem)
    return True
