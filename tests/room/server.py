"""A stand-in LiveKit server for one room. One real client joins; everyone else is scripted."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from aiohttp import WSMsgType, web
from livekit import api
from livekit.protocol import models, rtc

from room.client import Client
from room.sound import Ear
from room.transport import Network
from worker.cloud import KEY, SECRET


@dataclass
class Participant:
    info: models.ParticipantInfo
    speaking: bool = False


class RoomServer:
    def __init__(self, name, end_job, empty_timeout=300, departure_timeout=20):
        self.info = models.Room(sid=f"RM_{name}", name=name)
        self.others = {}
        self.client = None
        self.closed = False
        self._end_job, self._departure_timeout = end_job, departure_timeout
        self._closes_at = time.monotonic() + empty_timeout

        self.seen = Counter()  # "join", "resume", "refused", "leave", "DeleteRoom" and RPCs
        self.ear = Ear()
        self.streams = defaultdict(bytes)  # the client's data streams, by topic

        self.network = Network()
        self.refuses_signalling = False
        self.hangs_on_delete = False
        self._ids = itertools.count(1)

    @contextlib.asynccontextmanager
    async def serving(self):
        """Yields the URL. There is no /rtc/v1: a client that tries it falls back on the 404."""
        app = web.Application()
        app.router.add_get("/rtc", self._on_signalling)
        app.router.add_get("/rtc/validate", self._on_validate)
        runner = web.AppRunner(app, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        timeout = asyncio.create_task(self._close_when_empty())
        try:
            yield f"ws://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            timeout.cancel()
            if self.client:
                await self.client.aclose()
            await runner.cleanup()

    @property
    def heard(self):
        return self.ear.total

    @property
    def transcript(self):
        return self.streams["lk.transcription"].decode()

    def new_sid(self, prefix):
        return f"{prefix}_{next(self._ids)}"

    async def join(self, identity, *, microphone=True, **details):
        info = models.ParticipantInfo(
            sid=self.new_sid("PA"), identity=identity, state="ACTIVE", version=1, **details
        )
        if microphone:
            info.tracks.add(
                sid=self.new_sid("TR"), type="AUDIO", source="MICROPHONE", mime_type="audio/opus"
            )
        participant = self.others[identity] = Participant(info)
        if self.client:
            await self.client.announce(info)
            await self.client.offer([participant])

    async def leave(self, identity):
        info = self.others.pop(identity).info
        info.state, info.disconnect_reason = "DISCONNECTED", "CLIENT_INITIATED"
        info.version += 1
        self._closes_at = time.monotonic() + self._departure_timeout
        await self.client.announce(info)
        await self.client.withdraw(identity)

    async def set_metadata(self, metadata):
        self.info.metadata = metadata
        await self.client.send(room_update=rtc.RoomUpdate(room=self.info))

    async def delete(self):
        await self._close("ROOM_DELETED")

    async def remove_agent(self, reason="PARTICIPANT_REMOVED"):
        """The client is told to leave for good. It closes its own connections."""
        if self.client:
            await self.client.send(leave=rtc.LeaveRequest(reason=reason, action="DISCONNECT"))
            await self.on_agent_left()

    async def on_agent_left(self):
        """The real server ends the job, whoever made the agent leave."""
        if end_job := self._end_job:
            self._end_job = None
            await end_job()

    async def on_delete_request(self):
        self.seen["DeleteRoom"] += 1
        if self.hangs_on_delete:
            await asyncio.Future()
        await self.delete()

    def drop_signalling(self):
        """Reset the socket, with no close frame."""
        self.client.tcp.abort()

    async def _close(self, reason):
        self.closed = True
        await self.remove_agent(reason)

    async def _close_when_empty(self):
        """Agents do not keep a room open."""
        while time.monotonic() < self._closes_at or any(
            other.info.kind != models.ParticipantInfo.AGENT for other in self.others.values()
        ):
            await asyncio.sleep(0.5)
        await self._close("ROOM_CLOSED")

    async def _on_validate(self, request):
        return web.Response(status=503 if self.refuses_signalling else 200)

    async def _on_signalling(self, request):
        resuming = request.query.get("reconnect") == "1"
        if self.refuses_signalling or (resuming and self.client is None):
            self.seen["refused"] += 1
            return web.Response(status=503)
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        if not resuming:
            if self.client:
                await self.client.aclose()
            self.client = Client(self, identity_in(request))
        client = self.client
        client.socket, client.tcp = socket, request.transport
        self.seen["resume" if resuming else "join"] += 1
        await (client.resume() if resuming else client.greet())
        async for frame in socket:
            if frame.type == WSMsgType.BINARY:
                await client.handle(rtc.SignalRequest.FromString(frame.data))
        return socket


def identity_in(request):
    token = request.query.get("access_token") or request.headers["Authorization"].split()[-1]
    return api.TokenVerifier(KEY, SECRET).verify(token).identity
