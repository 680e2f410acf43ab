"""Stands in for the LiveKit server: its rooms, their participants and its API."""

from __future__ import annotations

import asyncio
import copy
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from unittest import mock

from livekit import api, rtc
from livekit.agents import AgentSession, BackgroundAudioPlayer, room_io
from livekit.agents.voice.background_audio import PlayHandle
from livekit.api.twirp_client import TwirpClient
from livekit.rtc._proto import participant_pb2

from ..script import Faults
from .line import Line
from .patches import Patches

URL = "ws://offline.invalid"
ROOM = "offline-room"
CALLER = "caller"
_ENVIRONMENT = {
    "LIVEKIT_URL": URL,
    "LIVEKIT_API_KEY": "offline",
    "LIVEKIT_API_SECRET": "offline-" * 4,
    "LIVEKIT_OBSERVABILITY_URL": "",
    "LIVEKIT_AGENTS_PRELOAD_LOCAL_INFERENCE": "0",
}
_CONNECTED = rtc.ConnectionState.CONN_CONNECTED
_DISCONNECTED = rtc.ConnectionState.CONN_DISCONNECTED

NewLine = Callable[[AgentSession[Any], Callable[[], list[str]]], Line]


class _Participant(rtc.RemoteParticipant):
    def __init__(self, identity: str, attributes: Mapping[str, str], *, sip: bool) -> None:
        kinds = rtc.ParticipantKind
        self._track_publications = {}
        self._info = participant_pb2.ParticipantInfo(
            sid=f"PA_{identity}",
            identity=identity,
            attributes=attributes,
            kind=kinds.PARTICIPANT_KIND_SIP if sip else kinds.PARTICIPANT_KIND_STANDARD,
            state=rtc.ParticipantState.PARTICIPANT_STATE_ACTIVE,
        )


class Server:
    def __init__(self, faults: Faults, new_line: NewLine, on_leave: Callable[[str], None]) -> None:
        self.caller: str | None = None
        """The caller's identity. On an outbound call, that of the first to be dialled."""
        self.requests: list[Any] = []
        self._faults, self._new_line, self._on_leave = faults, new_line, on_leave
        self._people: dict[str, dict[str, _Participant]] = {}
        self._connections: list[rtc.Room] = []
        self._caller_declines = False

    def install(self, patches: Patches) -> None:
        patches.enter_context(mock.patch.dict(os.environ, _ENVIRONMENT))
        patches.assign(rtc.Room, "isconnected", lambda room: room in self._connections)
        patches.wrap(rtc.Room, "connect", self._connect)
        patches.wrap(rtc.Room, "disconnect", self._disconnect)
        patches.wrap(room_io.RoomIO, "start", self._start_room_io)
        patches.wrap(TwirpClient, "request", self._request)
        # It feeds a native track at the real pace, and no test listens to it.
        patches.assign(BackgroundAudioPlayer, "__init__", lambda *_, **__: None)
        patches.assign(BackgroundAudioPlayer, "start", mock.AsyncMock())
        patches.assign(BackgroundAudioPlayer, "aclose", mock.AsyncMock())
        patches.assign(BackgroundAudioPlayer, "play", _played)

    @property
    def open_rooms(self) -> list[str]:
        return [room.name for room in self._connections]

    def token(self) -> str:
        grants = api.VideoGrants(room_join=True, room=ROOM)
        return api.AccessToken().with_identity("agent").with_grants(grants).to_jwt()

    def admit_caller(self, attributes: Mapping[str, str]) -> None:
        self.caller = CALLER
        sip = any(name.startswith("sip.") for name in attributes)
        self._join(ROOM, _Participant(CALLER, attributes, sip=sip))

    def drop_caller(self) -> None:
        self._caller_declines = True
        if self.caller is not None:
            self.remove(self.caller)

    def remove(
        self, identity: str, reason: int = rtc.DisconnectReason.CLIENT_INITIATED
    ) -> _Participant | None:
        for name, people in self._people.items():
            if identity in people:
                self._on_leave(identity)
                person = people.pop(identity)
                person._info.disconnect_reason = reason  # type: ignore[assignment]
                for room in self._connected_to(name):
                    room.emit("participant_disconnected", person)
                return person
        return None

    def close_room(self, name: str) -> None:
        for identity in list(self._people.get(name, ())):
            self.remove(identity, rtc.DisconnectReason.ROOM_DELETED)
        for room in self._connected_to(name):
            self._cut(room, rtc.DisconnectReason.ROOM_DELETED)

    def _connected_to(self, name: str) -> list[rtc.Room]:
        return [room for room in self._connections if room.name == name]

    def _join(self, name: str, person: _Participant) -> None:
        self._people.setdefault(name, {})[person.identity] = person
        for room in self._connected_to(name):
            room.emit("participant_connected", person)
            room.emit("participant_active", person)

    def _cut(self, room: rtc.Room, reason: int) -> None:
        self._connections.remove(room)
        room._connection_state, room._remote_participants = _DISCONNECTED, {}
        room.emit("connection_state_changed", _DISCONNECTED)
        room.emit("disconnected", reason)

    async def _connect(
        self, _: object, room: Any, url: str, token: str, *args: Any, **kwargs: Any
    ) -> None:
        await self._faults.at("room.connect")
        await asyncio.sleep(0.05)
        claims = api.TokenVerifier().verify(token, verify_signature=False)
        name = claims.video.room if claims.video else ROOM
        room._info.name, room._info.sid = name, f"RM_{name}"
        room._local_participant = _local_participant(claims.identity)
        room._remote_participants = self._people.setdefault(name, {})
        room._connection_state = _CONNECTED
        self._connections.append(room)
        room.emit("connection_state_changed", _CONNECTED)

    def _disconnect(
        self, original: Callable[..., Awaitable[None]], room: rtc.Room, **kwargs: Any
    ) -> Awaitable[None]:
        if room in self._connections:
            self._cut(room, rtc.DisconnectReason.CLIENT_INITIATED)
        return original(room, **kwargs)  # it has nothing left to do, but a job notes the time

    def _start_room_io(self, original: Callable[..., Any], io: Any, **kwargs: Any) -> Any:
        """The room's own handling of participants stays. Its tracks give way to a line."""
        options = io._options = copy.copy(io._options)
        line = self._new_line(io._agent_session, lambda: list(io._room.remote_participants))
        line.attach(
            audio_input=options.audio_input is not False,
            audio_output=options.audio_output is not False,
        )
        options.audio_input = options.audio_output = False
        options.video_input = options.text_output = False
        return original(io, **kwargs)

    async def _request(
        self,
        _: object,
        client: TwirpClient,
        service: str,
        method: str,
        data: Any,
        headers: object,
        response_class: Callable[..., Any],
        **options: Any,
    ) -> Any:
        self.requests.append(data)
        await self._faults.at(f"api.{method}")
        await asyncio.sleep(0.05)
        # A room's events come after the answer, as they do from a server.
        asyncio.get_running_loop().call_later(0.001, self._carry_out, method, data)
        if method != "CreateSIPParticipant":
            return response_class()
        self._dial(data)
        return response_class(
            participant_identity=data.participant_identity, room_name=data.room_name
        )

    def _dial(self, request: api.CreateSIPParticipantRequest) -> None:
        identity = request.participant_identity or f"sip_{request.sip_call_to}"
        if self.caller is None and request.room_name == ROOM:
            self.caller = identity
            if self._caller_declines:
                return
        attributes = {"sip.phoneNumber": request.sip_call_to, "sip.callStatus": "active"}
        self._join(request.room_name, _Participant(identity, attributes, sip=True))

    def _carry_out(self, method: str, request: Any) -> None:
        if method == "DeleteRoom":
            self.close_room(request.room)
        elif method == "RemoveParticipant":
            self.remove(request.identity, rtc.DisconnectReason.PARTICIPANT_REMOVED)
        elif method == "TransferSIPParticipant":
            self.remove(request.participant_identity)
        elif method == "MoveParticipant":
            person = self.remove(request.identity, rtc.DisconnectReason.MIGRATION)
            if person is not None:
                self._join(request.destination_room, person)


def _local_participant(identity: str) -> Any:
    participant = mock.NonCallableMagicMock(spec=rtc.LocalParticipant)
    participant.configure_mock(identity=identity, sid=f"PA_{identity}", name="", metadata="")
    participant.configure_mock(attributes={}, track_publications={})
    participant.kind = rtc.ParticipantKind.PARTICIPANT_KIND_AGENT
    participant.perform_rpc.return_value = ""
    return participant


def _played(*_: Any, **__: Any) -> PlayHandle:
    handle = PlayHandle()
    handle._mark_playout_done()
    return handle
