"""Stands in for the LiveKit server: its rooms and their participants."""

from __future__ import annotations

import asyncio
import copy
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal
from unittest import mock

from livekit import api, rtc
from livekit.agents import AgentSession, BackgroundAudioPlayer, room_io
from livekit.agents.voice.background_audio import PlayHandle
from livekit.rtc._proto import participant_pb2

from ..script import Faults
from .ear import now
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
Ending = Literal["caller hung up", "transferred", "room deleted", "removed", "not answered"]


class Participant(rtc.RemoteParticipant):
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
        self.is_ringing = False


class Server:
    def __init__(self, faults: Faults, new_line: NewLine, on_leave: Callable[[str], None]) -> None:
        self.caller: str | None = None
        """The caller's identity. On an outbound call, that of the first to be dialled."""
        self.ending: Ending | None = None
        """The first thing that ended the caller's call."""
        self.released_at: float | None = None
        """When something other than the caller did."""
        self.picked_up: asyncio.Future[None] | None = None
        """On an outbound call, done once the caller's phone has stopped ringing."""
        self.closed_rooms: set[str] = set()
        self.metadata: dict[str, str] = {}
        """By room."""
        self._faults, self._new_line, self._on_leave = faults, new_line, on_leave
        self._people: dict[str, dict[str, Participant]] = {}
        self._connections: list[rtc.Room] = []

    def install(self, patches: Patches) -> None:
        patches.enter_context(mock.patch.dict(os.environ, _ENVIRONMENT))
        patches.assign(rtc.Room, "isconnected", lambda room: room in self._connections)
        patches.wrap(rtc.Room, "connect", self._connect)
        patches.wrap(rtc.Room, "disconnect", self._disconnect)
        patches.wrap(room_io.RoomIO, "start", self._start_room_io)
        # It feeds a native track at the real pace, and no test listens to it.
        patches.assign(BackgroundAudioPlayer, "__init__", lambda *_, **__: None)
        patches.assign(BackgroundAudioPlayer, "start", mock.AsyncMock())
        patches.assign(BackgroundAudioPlayer, "aclose", mock.AsyncMock())
        patches.assign(BackgroundAudioPlayer, "play", _played)

    def expect_to_dial(self, patches: Patches) -> None:
        """Upstream holds its audio and its away timer until the caller has subscribed."""
        self.picked_up = asyncio.get_running_loop().create_future()
        subscribed = property(lambda io: self.picked_up if self._is_callers(io.room) else None)
        patches.assign(room_io.RoomIO, "subscribed_fut", subscribed)

    @property
    def open_rooms(self) -> list[str]:
        return [room.name for room in self._connections]

    def token(self) -> str:
        grants = api.VideoGrants(room_join=True, room=ROOM)
        return api.AccessToken().with_identity("agent").with_grants(grants).to_jwt()

    def admit_caller(self, attributes: Mapping[str, str]) -> None:
        self.caller = CALLER
        sip = any(name.startswith("sip.") for name in attributes)
        self.join(ROOM, Participant(CALLER, attributes, sip=sip))

    def drop_caller(self) -> None:
        self.ending = self.ending or "caller hung up"
        if self.caller is not None:
            self.remove(self.caller)
        self.stop_ringing()

    def note_release(self, room: str, identity: str | None, ending: Ending) -> None:
        """`identity` is about to lose its call. With None, all in the room are."""
        is_caller = self.caller is not None and identity in (None, self.caller)
        if self.ending is None and is_caller and self.find(room, self.caller or ""):
            self.ending, self.released_at = ending, now()

    def stop_ringing(self) -> None:
        if self.picked_up is not None and not self.picked_up.done():
            self.picked_up.set_result(None)

    def find(self, room: str, identity: str) -> Participant | None:
        return self._people.get(room, {}).get(identity)

    def emit(self, name: str, event: Any, *args: object) -> None:
        for room in self._connected_to(name):
            room.emit(event, *args)

    def set_metadata(self, name: str, metadata: str) -> None:
        old, self.metadata[name] = self.metadata.get(name, ""), metadata
        for room in self._connected_to(name):
            room._info.metadata = metadata
        self.emit(name, "room_metadata_changed", old, metadata)

    def remove(
        self, identity: str, reason: int = rtc.DisconnectReason.CLIENT_INITIATED
    ) -> Participant | None:
        for name, people in self._people.items():
            if identity in people:
                self._on_leave(identity)
                person = people.pop(identity)
                person._info.disconnect_reason = reason  # type: ignore[assignment]
                self.emit(name, "participant_disconnected", person)
                return person
        return None

    def close_room(self, name: str, reason: int = rtc.DisconnectReason.ROOM_CLOSED) -> None:
        for identity in list(self._people.get(name, ())):
            self.remove(identity, reason)
        for room in self._connected_to(name):
            self._cut(room, reason)
        self.closed_rooms.add(name)

    def remove_agent(self, name: str, identity: str) -> None:
        for room in self._connected_to(name):
            if room.local_participant.identity == identity:
                self._cut(room, rtc.DisconnectReason.PARTICIPANT_REMOVED)

    def _connected_to(self, name: str) -> list[rtc.Room]:
        return [room for room in self._connections if room.name == name]

    def _is_callers(self, room: rtc.Room) -> bool:
        return room not in self._connections or room.name == ROOM

    def join(self, name: str, person: Participant) -> None:
        self._people.setdefault(name, {})[person.identity] = person
        self.emit(name, "participant_connected", person)
        self.emit(name, "participant_active", person)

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
        room._info.metadata = self.metadata.get(name, "")
        room._local_participant = _local_participant(claims.identity)
        room._remote_participants = self._people.setdefault(name, {})
        room._connection_state = _CONNECTED
        self._connections.append(room)
        self.closed_rooms.discard(name)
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
        line = self._new_line(io._agent_session, lambda: _listeners_in(io._room))
        line.speaker.subscribed = self.picked_up if self._is_callers(io._room) else None
        line.attach(
            audio_input=options.audio_input is not False,
            audio_output=options.audio_output is not False,
        )
        options.audio_input = options.audio_output = False
        options.video_input = options.text_output = False
        return original(io, **kwargs)


def _listeners_in(room: Any) -> list[str]:
    return [name for name, person in room.remote_participants.items() if not person.is_ringing]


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
