"""The session's other loops: its inputs, its detectors, and the scheduler of its replies."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from livekit.agents import AgentSession, vad
from livekit.agents.inference.eot.base import _BaseStreamingTurnDetectorStream
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.audio_recognition import AudioRecognition

from ...patching import Patch
from ...session import lifecycle
from .session_loop import (
    KEPT_SPEECH,
    CannotSpeak,
    SessionLoop,
    is_listening,
    keep_latest,
    model_ends_turns,
    note_typing,
    wait_for_sound,
)
from .supervision import CARRY_ON, LAST_RESORT, REOPEN, Loop, supervise

_STILL_FRESH = 0.5


class _Input(SessionLoop[AgentSession[Any]]):
    may_read_a_generator = True

    @property
    def session(self) -> AgentSession[Any]:
        return self.owner


class _AudioInput(_Input):
    """The last wait is the application's time to reconnect, and put another input in its place."""

    name, waits = "audio_input", (*CARRY_ON, LAST_RESORT)

    def is_wanted(self) -> bool:
        return self.owner._forward_audio_atask is asyncio.current_task() and not self.is_closing()

    def is_needed_by(self, session: AgentSession[Any]) -> bool:
        return is_listening(session)

    def give_up(self, error: Exception) -> bool:
        return super().give_up(error) or (self.is_exhausted and self.is_reported)


class _VideoInput(_Input):
    name = "video_input"

    def is_wanted(self) -> bool:
        return self.owner._forward_video_atask is asyncio.current_task() and not self.is_closing()

    def give_up(self, error: Exception) -> bool:
        return self.is_exhausted


class _Detector(SessionLoop[AudioRecognition]):
    healthy_spell = 10.0

    @property
    def session(self) -> AgentSession[Any]:
        return self.owner._session

    def is_wanted(self) -> bool:
        return not (self.owner._closing.is_set() or self.is_closing())

    def ended_early(self) -> bool:
        return True  # upstream never ends its input


class _Vad(_Detector):
    name, waits = "vad", REOPEN

    def is_wanted(self) -> bool:
        return self.owner._vad_atask is asyncio.current_task() and super().is_wanted()

    def is_needed_by(self, session: AgentSession[Any]) -> bool:
        """Only a realtime model may have nothing else to end a turn: a transcript does too."""
        activity = session._activity
        return (
            is_listening(session)
            and activity is not None
            and activity._rt_session is not None
            and not model_ends_turns(session)
            and self.owner._stt is None
            and self.owner._turn_detection_mode != "manual"
        )

    async def prepare(self) -> None:
        recognition = self.owner
        if recognition._vad_ch is not None:
            # Speech that has been answered meanwhile would interrupt that answer.
            needed = self.is_needed_by(self.session)
            keep_latest(recognition._vad_ch, KEPT_SPEECH if needed else _STILL_FRESH)
        ending = recognition._end_of_turn_task
        if (
            recognition._speech_start_time is not None
            and recognition._turn_detection_mode != "stt"
            and (ending is None or ending.done())
        ):
            # The new stream will not end speech that it never heard begin. If the caller is
            # still talking, it reports a start, and the turn stays open.
            end = vad.VADEvent(vad.VADEventType.END_OF_SPEECH, 0, time.time(), 0.0, 0.0)
            await recognition._on_vad_event(end)
        if recognition._vad_ch is not None:
            await wait_for_sound(recognition._vad_ch)


class _Interruptions(_Detector):
    """A new stream would not know that the agent is speaking, so this is never restarted."""

    name, waits = "interruption_detector", ()

    def is_wanted(self) -> bool:
        return self.owner._interruption_atask is asyncio.current_task() and super().is_wanted()

    def give_up(self, error: Exception) -> bool:
        if isinstance(activity := self.owner._hooks, AgentActivity):
            activity._fallback_to_vad_interruption()
        return True


class _TurnDetector(Loop[_BaseStreamingTurnDetectorStream]):
    name, waits, healthy_spell = "turn_detector", REOPEN, 10.0

    def is_wanted(self) -> bool:
        return not self.owner._audio_ch.closed

    def ended_early(self) -> bool:
        return True

    async def prepare(self) -> None:
        keep_latest(self.owner._audio_ch, KEPT_SPEECH)


class _Scheduler(SessionLoop[AgentActivity]):
    """A handoff or a close waits for this task to end, so it never waits between runs."""

    name, waits, error_type = "scheduler", (0.0,) * 20, CannotSpeak

    @property
    def session(self) -> AgentSession[Any]:
        return self.owner._session

    async def prepare(self) -> None:
        self.owner._current_speech = None
        self.owner._wake_up_scheduling_task()


def plan(patch: Patch) -> None:
    patch.include(lifecycle.plan)
    patch.before(AgentSession, "generate_reply", note_typing)
    supervise(patch, AgentSession, "_forward_audio_task", _AudioInput)
    supervise(patch, AgentSession, "_forward_video_task", _VideoInput)
    supervise(patch, AudioRecognition, "_vad_task", _Vad)
    supervise(patch, AudioRecognition, "_interruption_task", _Interruptions)
    supervise(patch, _BaseStreamingTurnDetectorStream, "_main_task", _TurnDetector)
    supervise(patch, AgentActivity, "_scheduling_task", _Scheduler)
