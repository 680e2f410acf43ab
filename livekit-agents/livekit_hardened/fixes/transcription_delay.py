"""Defect: words that the VAD misses are timed from the last sound that it heard, such as a cough
long before, so `transcription_delay` and the turn's other timings are far too long.

Guarantee: such timings are absent. Affects: every supported release.
"""

from __future__ import annotations

from typing import Any

from livekit.agents import stt
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.audio_recognition import _EndOfTurnInfo

from ..patching import Patch, Slot

CLOCK_ERROR = 1.0
"""How far an STT's word timings may be from the VAD's."""
UNLIKELY = 5.0
"""A longer delay is believed only if the STT's timings bear it out."""

_offset = Slot[float]("words_offset")
"""On an activity: where its latest final transcript began in the STT's audio, or 0 if unknown."""


def _note_words(self: AgentActivity, ev: stt.SpeechEvent, *_: Any, **__: Any) -> None:
    _offset.set(self, ev.alternatives[0].start_time)


def _check_timings(self: AgentActivity, info: _EndOfTurnInfo, *_: Any, **__: Any) -> None:
    stopped_at, delay = info.metrics.stopped_speaking_at, info.metrics.transcription_delay
    if not (stopped_at and delay and self._audio_recognition and self.stt):
        return
    if not self.stt.capabilities.streaming or isinstance(self.stt, stt.StreamAdapter):
        return  # it is given only what a VAD has heard
    origin, offset = self._audio_recognition._input_started_at, _offset.get(self)
    if delay > CLOCK_ERROR and (
        origin + offset > stopped_at + CLOCK_ERROR if origin and offset else delay > UNLIKELY
    ):
        timings = info.metrics  # in place, since the turn's span is given them too
        timings.started_speaking_at = timings.stopped_speaking_at = None
        timings.transcription_delay = timings.end_of_turn_delay = None


def plan(patch: Patch) -> None:
    patch.before(AgentActivity, "on_final_transcript", _note_words)
    patch.before(AgentActivity, "on_end_of_turn", _check_timings)
