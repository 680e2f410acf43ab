"""Tells the streams that transcribe a session's caller what that session's VAD hears."""

from __future__ import annotations

from typing import Any

from livekit.agents import AgentSession, vad
from livekit.agents.stt import RecognizeStream
from livekit.agents.utils import aio
from livekit.agents.voice.agent_activity import AgentActivity

from ...patching import Patch
from ...session import lifecycle
from ...session.call import current_claim
from ...session.state import state_of
from ...session.tasks import Role
from .transcriber import Transcriber


class _Followers(list[Transcriber]):
    pass


def opening_session() -> AgentSession[Any] | None:
    """The session that is opening a stream now. One that a tool or hook opens has other audio."""
    claim = current_claim()
    return claim.call.session if claim and claim.role is Role.BACKGROUND else None


def follow(session: AgentSession[Any], transcriber: Transcriber) -> None:
    followers = state_of(session).part(_Followers)
    followers.append(transcriber)
    transcriber.outer._task.add_done_callback(lambda _: followers.remove(transcriber))


def _speech_began(self: AgentActivity, ev: vad.VADEvent | None, *_: Any, **__: Any) -> None:
    if ev is not None:  # without one, it is the STT's own word
        for follower in state_of(self._session).part(_Followers):
            follower.owed.has_vad = True
            start = follower.buffer.end - ev.speech_duration
            follower.owed.begin(start, is_over_agent=self._session.agent_state == "speaking")


def _speech_ended(self: AgentActivity, ev: vad.VADEvent | None, *_: Any, **__: Any) -> None:
    for follower in state_of(self._session).part(_Followers):
        owed, position = follower.owed, follower.buffer.end
        follower.deadlines.stt_ends_turns = self._turn_detection == "stt"
        if ev and ev.speech_duration:
            owed.has_vad, end = True, position - ev.silence_duration
            # The stream may have opened in mid-utterance.
            owed.end(owed.begin(end - ev.speech_duration), end, position)
            follower.end_utterance()
        elif owed.has_vad and (cut := owed.current):
            # A mute or a restart of the VAD, which is no end that the provider can hear.
            cut.is_cut_off = True
            owed.end(cut, position, position, is_due=False)
            follower.end_utterance()


def plan(patch: Patch) -> None:
    patch.include(lifecycle.plan)
    patch.before(AgentActivity, "on_start_of_speech", _speech_began)
    patch.before(AgentActivity, "on_end_of_speech", _speech_ended)
    patch.uses(vad.VADEvent, "__init__", "speech_duration", "silence_duration")
    patch.uses(RecognizeStream, "_main_task", "_run")
    patch.uses(RecognizeStream, "push_frame", "send_nowait")
    patch.uses(aio.Chan, "send_nowait", "_queue", "_close_ev")
