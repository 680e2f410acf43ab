"""The stand-in for a worker's server, joined to the stand-ins for its rooms."""

import contextlib

from aiohttp import web
from livekit import api

from room.call import Call
from room.server import RoomServer
from worker.cloud import Cloud, Job


class RoomCloud(Cloud):
    """Gives each job a room of its own."""

    def __init__(self, folder):
        super().__init__(folder)
        self._rooms = {}

    @contextlib.asynccontextmanager
    async def room(self, name, **timeouts):
        room = self._rooms[name] = RoomServer(name, Job(self, name).terminate, **timeouts)
        async with room.serving() as self.room_urls[name]:
            yield room

    async def launch(self, room, plan):
        call = Call(self, room.info.name, room)
        await self.offer_job(call.id, plan)
        await call.reach("a job", lambda: call.status, 120)
        return call

    async def on_upload(self, request):
        """A job sends its API requests to LIVEKIT_URL, and not to its room's server."""
        if not request.path.endswith("/DeleteRoom"):
            return await super().on_upload(request)
        name = api.DeleteRoomRequest.FromString(await request.read()).room
        if self._rooms[name].closed:
            return web.json_response({"code": "not_found", "msg": "no such room"}, status=404)
        await self._rooms[name].on_delete_request()
        return web.Response(content_type="application/protobuf")
