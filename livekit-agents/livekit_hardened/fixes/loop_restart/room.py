"""The loops that carry media and transcripts between a room and the session."""

from __future__ import annotations

import asyncio
from typing import Any, TypeVar

from livekit.agents import AgentSession, BackgroundAudioPlayer
from livekit.agents.voice.avatar import AvatarRunner
from livekit.agents.voice.room_io import RoomIO
from livekit.agents.voice.room_io._input import (
    _ParticipantAudioInputStream,
    _ParticipantInputStream,
)
from livekit.agents.voice.room_io._output import _ParticipantAudioOutput

from ...patching import Patch, Slot
from .session_loop import CannotSpeak, SessionLoop, is_listening
from .supervision import Loop, note_closed, supervise

_Owner = TypeVar("_Owner")

_session = Slot[AgentSession[Any]]("session")


class _Track(SessionLoop[_Owner]):
    @property
    def session(self) -> AgentSession[Any] | None:
        return _session.get(self.owner)


class _Incoming(_Track[_ParticipantInputStream[Any]]):
    name = "room_input"

    def is_wanted(self) -> bool:
        return (
            self.owner._stream is not None and self.owner._forward_atask is asyncio.current_task()
        )

    def is_needed_by(self, session: AgentSession[Any]) -> bool:
        source = session.input.audio if is_listening(session) else None
        while source is not None and not isinstance(source, _ParticipantAudioInputStream):
            source = source.source
        return source is self.owner


class _Outgoing(_Track[_ParticipantAudioOutput]):
    name, error_type = "room_audio_output", CannotSpeak


class _Transcripts(Loop[RoomIO]):
    name = "room_transcripts"

    def is_wanted(self) -> bool:
        channel = self.owner._user_transcript_ch
        return channel is not None and not channel.closed


class _BackgroundAudio(Loop[BackgroundAudioPlayer]):
    name = "background_audio"


class _Avatar(Loop[AvatarRunner]):
    name, may_read_a_generator = "avatar", True

    def give_up(self, error: Exception) -> bool:
        return True  # `wait_for_complete()` then raises the error, as on stock


def _link_tracks(self: RoomIO, *_: Any, **__: Any) -> None:
    for track in (self._audio_input, self._audio_output):
        if track is not None:
            _session.set(track, self._agent_session)


def plan(patch: Patch) -> None:
    patch.before(RoomIO, "_init_task", _link_tracks)
    patch.before(_ParticipantAudioOutput, "aclose", note_closed)
    patch.before(AvatarRunner, "aclose", note_closed)
    supervise(patch, _ParticipantInputStream, "_forward_task", _Incoming)
    supervise(patch, _ParticipantAudioOutput, "_forward_audio", _Outgoing)
    supervise(patch, RoomIO, "_forward_user_transcript", _Transcripts)
    supervise(patch, BackgroundAudioPlayer, "_run_mixer_task", _BackgroundAudio)
    supervise(patch, AvatarRunner, "_read_audio", _Avatar)
    supervise(patch, AvatarRunner, "_forward_video", _Avatar)
