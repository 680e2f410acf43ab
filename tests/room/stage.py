"""Starts the workers, rooms and jobs of one test, and stops them afterwards."""

import asyncio
import itertools
import os
import tempfile
from pathlib import Path

from aiohttp import web
from livekit import api

from room.call import Call
from room.server import RoomServer
from support import ROOT
from worker.cloud import Cloud

GREETING = "Hello, how can I help?"
_numbers = itertools.count(1)


class RoomCloud(Cloud):
    """Gives each job a room of its own."""

    def __init__(self, folder):
        super().__init__(folder)
        self._rooms, self._launching = {}, asyncio.Lock()

    async def launch(self, room, url, plan):
        call = Call(self, room.info.name, room)
        self._rooms[call.id], self.room_urls[call.id] = room, url
        async with self._launching:  # the worker declines a job while it launches another
            while call.status is None:
                self.declined.discard(call.id)
                await self.offer_job(call.id, plan, enable_recording=True)
                await call.reach("a job", lambda: call.status or call.id in self.declined, 120)
        return call

    async def on_upload(self, request):
        """A job sends its API requests to LIVEKIT_URL, and not to its room's server."""
        if not request.path.endswith("/DeleteRoom"):
            return await super().on_upload(request)
        name = api.DeleteRoomRequest.FromString(await request.read()).room
        await self._rooms[name].on_delete_request()
        return web.Response(content_type="application/protobuf")


class Stage:
    def __init__(self, exits, folder, shared_worker=None):
        self._exits, self._folder, self._shared_worker = exits, folder, shared_worker

    async def start_worker(self, program="program.py", env=(), **options):
        """Costs seconds of CPU, so it is for tests that stop the worker or need another program."""
        cloud = RoomCloud(Path(tempfile.mkdtemp(prefix="worker-", dir=self._folder)))
        paths = [str(ROOT / "tests"), str(ROOT), os.environ.get("PYTHONPATH")]
        env = {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | dict(env)
        serving = cloud.serving(env, Path(__file__).with_name(program), **options)
        return await self._exits.enter_async_context(serving)

    async def dispatch(self, *, caller=True, worker=None, **plan):
        """Send a job to a new room. program.py explains the plan."""
        room = RoomServer(f"AJ_{next(_numbers)}_")
        url = await self._exits.enter_async_context(room.serving())
        if caller:
            await room.join("caller")
        call = await (worker or self._shared_worker).launch(room, url, plan)
        self._exits.push_async_callback(_end, call)
        return call

    async def greeted_call(self, *replies, **plan):
        """A call whose greeting is over. `replies` answer the caller's turns."""
        call = await self.dispatch(replies=[GREETING, *replies], **plan)
        await call.hear(GREETING)
        return call


async def _end(call):
    """After a failure, a job that is still running would slow the other tests."""
    if call.status == "JS_RUNNING" and not call.cloud.socket.closed:
        await call.terminate()
