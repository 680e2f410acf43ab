"""Starts the workers, rooms and jobs of one test, and stops them afterwards."""

import contextlib
import itertools
import os
import tempfile
from pathlib import Path

from support import ROOT

GREETING = "Hello, how can I help?"
_numbers = itertools.count(1)


class Stage:
    def __init__(self, exits, folder, new_cloud, shared_worker=None):
        self._exits, self._folder = exits, folder
        self._new_cloud, self._shared_worker = new_cloud, shared_worker

    @contextlib.asynccontextmanager
    async def scene(self, worker=None):
        """A stage whose rooms end with the block, and whose jobs go to `worker`."""
        async with contextlib.AsyncExitStack() as exits:
            yield Stage(exits, self._folder, self._new_cloud, worker or self._shared_worker)

    async def start_worker(self, program="program.py", env=(), **options):
        """Costs seconds of CPU, so it is for tests that stop the worker or need another program."""
        cloud = self._new_cloud(Path(tempfile.mkdtemp(prefix="worker-", dir=self._folder)))
        paths = [str(ROOT / "tests"), str(ROOT), os.environ.get("PYTHONPATH")]
        env = {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | dict(env)
        serving = cloud.serving(env, Path(__file__).with_name(program), **options)
        return await self._exits.enter_async_context(serving)

    async def dispatch(self, *, caller=True, worker=None, timeouts=(), **plan):
        """Send a job to a new room. program.py explains the plan.

        `timeouts` has the room's `empty_timeout` or `departure_timeout`.
        """
        worker = worker or self._shared_worker
        opening = worker.room(f"AJ_{next(_numbers)}_", **dict(timeouts))
        room = await self._exits.enter_async_context(opening)
        if caller:
            await room.join("caller")
        call = await worker.launch(room, plan)
        self._exits.push_async_callback(_end, call)
        return call

    async def greeted_call(self, *replies, **plan):
        """A call whose greeting is over. `replies` answer the caller's turns."""
        call = await self.dispatch(replies=[GREETING, *replies], **plan)
        await call.hear(GREETING)
        return call


async def _end(call):
    """After a failure, a job that is still running would slow the other tests."""
    if call.status == "JS_RUNNING" and call.cloud.worker.returncode is None:
        await call.terminate()
