"""Runs the selected tests a few at a time around one worker, since they mostly wait.

They start together on a loop in another thread, and pytest collects each result in its turn. So a
test takes `stage` and its parameters, and no other fixture.
"""

import asyncio
import contextlib
import socket
import threading

import psutil
import pytest

pytest.register_assert_rewrite("room.call")

from room.stage import Stage  # noqa: E402

TESTS_AT_ONCE = 4  # a starved server looks like a bad network
TEST_TIMEOUT = 300


def has_usable_interface():
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup} - {"lo"}
    return any(
        name in up and address.family == socket.AF_INET
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
    )


class Overlap:
    def __init__(self, folder):
        self.results = {}
        self._folder, self._exits = folder, contextlib.AsyncExitStack()
        self._slots = asyncio.Semaphore(TESTS_AT_ONCE)

    async def start(self, items):
        worker = await Stage(self._exits, self._folder).start_worker()
        self.results = {item: asyncio.create_task(self._run(item, worker)) for item in items}

    async def finish(self, item):
        await self.results[item]

    async def aclose(self):
        for task in self.results.values():
            task.cancel()
        await asyncio.gather(*self.results.values(), return_exceptions=True)
        await self._exits.aclose()

    async def _run(self, item, worker):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        async with self._slots, contextlib.AsyncExitStack() as exits:
            test = item.obj(stage=Stage(exits, self._folder, worker), **parameters)
            await asyncio.wait_for(test, TEST_TIMEOUT)


@pytest.fixture(scope="session")
def stage(request, tmp_path_factory):
    """To pytest, a function that waits for a test's result. The test itself is given a `Stage`."""
    if not has_usable_interface():
        pytest.exit(
            "tests/room needs a network interface other than lo that is up and has an IPv4 "
            "address: connect one, or add a veth pair as tests/room/README.md shows",
            returncode=1,
        )
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def wait_for(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    overlap = Overlap(tmp_path_factory.mktemp("room"))
    try:
        wait_for(overlap.start([i for i in request.session.items if "stage" in i.fixturenames]))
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
