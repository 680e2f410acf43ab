"""Tells a session's STT streams when its VAD hears the caller start and stop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from livekit.agents import vad
from livekit.agents.stt import RecognizeStream
from livekit.agents.voice.agent_activity import AgentActivity

from ...call.tasks import Role, current_claim
from ...patching import Patch, Slot

Listener = Callable[[bool, "vad.VADEvent | None"], None]
"""Called with whether the caller is speaking now. An end that the VAD did not hear has no event."""

_listeners = Slot[list[Listener]]("voice_listeners")


def follow_caller(stream: RecognizeStream, listener: Listener) -> None:
    """If the session is opening this stream. One that a tool or hook opens has other audio."""
    claim = current_claim()
    if claim is None or claim.role is not Role.BACKGROUND:
        return
    session = claim.call.session
    listeners = _listeners.get(session) or _listeners.set(session, [])
    listeners.append(listener)
    stream._task.add_done_callback(lambda _: listeners.remove(listener))


def _began(self: AgentActivity, ev: vad.VADEvent | None, *_: Any, **__: Any) -> None:
    if ev is not None:  # without one, it is the STT's own word
        for listener in _listeners.get(self._session) or ():
            listener(True, ev)


def _ended(self: AgentActivity, ev: vad.VADEvent | None, *_: Any, **__: Any) -> None:
    for listener in _listeners.get(self._session) or ():
        listener(False, ev)


def plan(patch: Patch) -> None:
    patch.require(AgentActivity, "_session")
    patch.uses(vad.VADEvent, "__init__", "speech_duration", "silence_duration")
    patch.before(AgentActivity, "on_start_of_speech", _began)
    patch.before(AgentActivity, "on_end_of_speech", _ended)
