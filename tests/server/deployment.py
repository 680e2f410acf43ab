"""A real server with one real worker. Only the receiver of the worker's uploads is a stand-in."""

import asyncio
import contextlib
import json
import time

from aiohttp import web
from livekit import api

from room.call import PATIENCE, Call
from server.process import KEY, SECRET, ServerProcess
from server.rooms import RealRoom
from worker.cloud import Cloud

AGENT_NAME = "clerk"


class RealCall(Call):
    def __init__(self, deployment, dispatch, room):
        super().__init__(deployment, dispatch.state.jobs[0].id, room)
        self._dispatch = dispatch

    @property
    def status(self):
        """As the worker reports it."""
        return [None, *self.noted("status")][-1]

    async def terminate(self):
        with contextlib.suppress(api.TwirpError, OSError):  # its room or its server has gone
            dispatches = self.cloud.client.agent_dispatch
            await dispatches.delete_dispatch(self._dispatch.id, self._dispatch.room)


class Deployment(Cloud):
    key, secret = KEY, SECRET

    def __init__(self, folder, disable):
        super().__init__(folder)
        self.server = self.client = None
        self.calls = []
        self._disable, self._rooms = disable, {}
        self._webhooks = api.WebhookReceiver(api.TokenVerifier(KEY, SECRET))

    @property
    def registrations(self):
        return self.log.count('"registered worker"')

    @contextlib.asynccontextmanager
    async def running_worker(self, port, env, program, options):
        self.server = ServerProcess(self.folder, webhook=f"http://127.0.0.1:{port}/webhook")
        env = dict(env) | {
            "LIVEKIT_URL": self.server.url,
            "LIVEKIT_AGENT_NAME": AGENT_NAME,
            "LIVEKIT_HARDENED_DISABLE": self._disable,
        }
        try:
            await self.server.start()
            async with (
                api.LiveKitAPI(self.server.url, KEY, SECRET) as self.client,
                super().running_worker(port, env, program, options),
            ):
                yield
        finally:
            await self.server.kill()

    @contextlib.asynccontextmanager
    async def room(self, name, **timeouts):
        info = await self.client.room.create_room(api.CreateRoomRequest(name=name, **timeouts))
        self._rooms[name] = RealRoom(self.client, self.server.url, info)
        async with contextlib.aclosing(self._rooms[name]) as room:
            yield room

    async def launch(self, room, plan):
        dispatches, name = self.client.agent_dispatch, room.info.name
        request = api.CreateAgentDispatchRequest(
            agent_name=AGENT_NAME, room=name, metadata=json.dumps(plan)
        )
        dispatch = await dispatches.create_dispatch(request)
        deadline = time.monotonic() + PATIENCE
        while not dispatch.state.jobs:
            if time.monotonic() > deadline:
                raise RuntimeError(f"no job was assigned for {name}: see {self.folder}")
            await asyncio.sleep(0.1)
            dispatch = await dispatches.get_dispatch(dispatch.id, name)
        self.calls.append(call := RealCall(self, dispatch, room))
        await call.reach("a job", lambda: call.status, 120)
        return call

    def has_spare_process(self):
        return self.log.count('"process initialized"') > len(self.calls)

    async def open_rooms(self):
        listed = await self.client.room.list_rooms(api.ListRoomsRequest())
        return [room.name for room in listed.rooms]

    async def on_upload(self, request):
        if request.path != "/webhook":
            return await super().on_upload(request)
        event = self._webhooks.receive(await request.text(), request.headers["Authorization"])
        if event.participant.kind == api.ParticipantInfo.AGENT:
            self._rooms[event.room.name].on_agent_event(event)
        return web.Response()
