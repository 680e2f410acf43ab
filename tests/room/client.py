"""The server's side of the real participant: its socket and its two peer connections."""

import asyncio
import contextlib
import time
from array import array

from aiortc.mediastreams import MediaStreamError
from livekit.protocol import models, rtc

from room.microphone import Microphone
from room.sound import is_loud
from room.transport import name_stream, peer_connection, route_through, without_candidates


class Client:
    def __init__(self, server, identity):
        self.server = server
        self.socket = self.tcp = None  # replaced at each resume
        self.info = models.ParticipantInfo(
            sid=server.new_sid("PA"), identity=identity, state="ACTIVE", kind="AGENT"
        )
        self._publisher, self._subscriber = peer_connection(), peer_connection()
        self._reliable = self._subscriber.createDataChannel("_reliable")
        self._subscriber.createDataChannel("_lossy", ordered=False, maxRetransmits=0)
        self._publisher.on("track", lambda track: self._spawn(self._listen(track)))
        self._publisher.on("datachannel", lambda channel: channel.on("message", self._on_data))
        self._transceivers, self._topics, self._unsubscribed, self._tasks = {}, {}, [], set()
        self._negotiating, self._answered = asyncio.Lock(), asyncio.Event()

    async def send(self, **message):
        with contextlib.suppress(ConnectionError):
            await self.socket.send_bytes(rtc.SignalResponse(**message).SerializeToString())

    async def announce(self, *participants):
        await self.send(update=rtc.ParticipantUpdate(participants=participants))

    async def greet(self):
        others = list(self.server.others.values())
        join = rtc.JoinResponse(
            room=self.server.info,
            participant=self.info,
            other_participants=[other.info for other in others],
            subscriber_primary=True,
            fast_publish=True,
            ping_interval=5,
            ping_timeout=15,
        )
        await self.send(join=join)
        self._spawn(self.offer(others))

    async def resume(self):
        await self.send(reconnect=rtc.ReconnectResponse())
        await self.announce(*(other.info for other in self.server.others.values()))

    async def offer(self, newcomers=()):
        """Waits for the answer, so the loop that reads the socket must not await this."""
        async with self._negotiating:
            for other in newcomers:
                for track in other.info.tracks:
                    transceiver = self._subscriber.addTransceiver(Microphone(other), "sendonly")
                    name_stream(transceiver.sender, other.info.sid, track.sid)
                    self._transceivers[other.info.identity] = transceiver
            sdp = await self._describe(self._subscriber, await self._subscriber.createOffer())
            self._answered.clear()
            await self.send(offer=rtc.SessionDescription(type="offer", sdp=sdp))
            await self._answered.wait()

    async def withdraw(self, identity):
        if transceiver := self._transceivers.pop(identity, None):
            await transceiver.sender.stop()
            transceiver.direction = "inactive"
            self._spawn(self.offer())

    async def handle(self, request):
        """Trickled candidates are ignored, as those in an SDP are."""
        match request.WhichOneof("message"):
            case "ping_req":
                sent, now = request.ping_req.timestamp, int(time.time() * 1000)
                await self.send(pong_resp=rtc.Pong(last_ping_timestamp=sent, timestamp=now))
            case "offer":
                await self._answer(request.offer)
            case "answer":
                await self._subscriber.setRemoteDescription(without_candidates(request.answer))
                self._answered.set()
            case "add_track":
                await self._add_track(request.add_track)
            case "update_metadata":
                await self._set_attributes(request.update_metadata)
            case "leave":
                self.server.seen["leave"] += 1
                self._spawn(self.aclose())
                await self.server.on_agent_left()

    async def aclose(self):
        if self.server.client is self:
            self.server.client = None
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()
        closing = self.socket.close(), self._publisher.close(), self._subscriber.close()
        await asyncio.wait([asyncio.ensure_future(step) for step in closing], timeout=2)

    async def _describe(self, connection, description):
        await connection.setLocalDescription(description)
        route_through(self.server.network, connection)
        return connection.localDescription.sdp

    async def _answer(self, offer):
        await self._publisher.setRemoteDescription(without_candidates(offer))
        sdp = await self._describe(self._publisher, await self._publisher.createAnswer())
        await self.send(answer=rtc.SessionDescription(type="answer", sdp=sdp, id=offer.id))
        if "m=audio" in sdp:
            self._spawn(self._subscribe())

    async def _add_track(self, request):
        track = self.info.tracks.add(
            sid=self.server.new_sid("TR"),
            type=request.type,
            name=request.name,
            source=request.source,
        )
        self._unsubscribed.append(track.sid)
        await self.send(track_published=rtc.TrackPublishedResponse(cid=request.cid, track=track))

    async def _subscribe(self):
        while self._publisher.connectionState != "connected":
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.1)
        while self._unsubscribed:
            await self.send(
                track_subscribed=rtc.TrackSubscribed(track_sid=self._unsubscribed.pop())
            )

    async def _set_attributes(self, request):
        self.info.attributes.update(request.attributes)
        self.info.version += 1
        await self.announce(self.info)
        await self.send(request_response=rtc.RequestResponse(request_id=request.request_id))

    async def _listen(self, track):
        with contextlib.suppress(MediaStreamError):
            while True:
                frame = await track.recv()
                stereo = array("h", bytes(frame.planes[0])[: 4 * frame.samples])
                if is_loud(stereo):
                    self.server.ear.hear(frame.samples / frame.sample_rate)

    def _on_data(self, data):
        packet = models.DataPacket.FromString(data)
        match packet.WhichOneof("value"):
            case "stream_header":
                self._topics[packet.stream_header.stream_id] = packet.stream_header.topic
            case "stream_chunk":
                topic = self._topics.get(packet.stream_chunk.stream_id)
                self.server.streams[topic] += packet.stream_chunk.content
            case "rpc_request":
                self._answer_rpc(packet.destination_identities[0], packet.rpc_request)

    def _answer_rpc(self, callee, request):
        """Scripted participants accept every request, and do nothing about it."""
        self.server.seen[request.method] += 1
        sender = {
            "participant_identity": callee,
            "participant_sid": self.server.others[callee].info.sid,
        }
        for packet in (
            models.DataPacket(rpc_ack={"request_id": request.id}, **sender),
            models.DataPacket(rpc_response={"request_id": request.id, "payload": ""}, **sender),
        ):
            self._reliable.send(packet.SerializeToString())

    def _spawn(self, work):
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)
