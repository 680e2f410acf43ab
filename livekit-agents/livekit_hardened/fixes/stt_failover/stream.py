"""A stream of the STT adapter, in place of upstream's loop. `failover.py` is where to start."""

from __future__ import annotations

from typing import Any

from livekit.agents import vad
from livekit.agents.stt.fallback_adapter import FallbackRecognizeStream
from livekit.agents.voice.agent_activity import AgentActivity

from ...patching import Patch, attached
from ...providers.health import Adapters
from ...providers.hedging import hedge_delay
from ...session.call import current_claim
from ...session.state import state_of
from ...session.tasks import Role
from . import provider_stream
from .failover import Failover
from .output_due import OutputDue


def _new_due(stream: FallbackRecognizeStream) -> OutputDue:
    adapter = stream._fallback_adapter
    return OutputDue(stream, adapter._attempt_timeout, hedge_delay(adapter))


# It outlasts one `_run`, which upstream retries after every provider has failed.
_due_of = attached("output_due", _new_due)


class _Followers(list[OutputDue]):
    """Of a session: the streams that hear what its VAD hears."""


def _follow_session_vad(self: FallbackRecognizeStream, *_: Any, **__: Any) -> None:
    """If the session is opening this stream. One that a tool or hook opens has other audio."""
    claim = current_claim()
    if claim and claim.role is Role.BACKGROUND:
        followers, due = state_of(claim.call.session).part(_Followers), _due_of(self)
        followers.append(due)
        self._task.add_done_callback(lambda _: followers.remove(due))


def _speech_began(self: AgentActivity, ev: vad.VADEvent | None, *_: Any, **__: Any) -> None:
    if ev is not None:  # without one, it is the STT's own word
        for due in state_of(self._session).part(_Followers):
            due.vad_began(ev, is_over_agent=self._session.agent_state == "speaking")


def _speech_ended(self: AgentActivity, ev: vad.VADEvent | None, *_: Any, **__: Any) -> None:
    for due in state_of(self._session).part(_Followers):
        due.vad_ended(ev, stt_ends_turns=self._turn_detection == "stt")


def plan(patch: Patch, adapters: Adapters) -> None:
    async def run(self: FallbackRecognizeStream) -> None:
        await Failover(self, adapters.health(self._fallback_adapter), _due_of(self)).run()

    patch.replace(FallbackRecognizeStream, "_run", run)
    patch.knows_body(FallbackRecognizeStream, "_try_recovery")  # only `_run` called it
    patch.after(FallbackRecognizeStream, "__init__", _follow_session_vad)
    patch.before(AgentActivity, "on_start_of_speech", _speech_began)
    patch.before(AgentActivity, "on_end_of_speech", _speech_ended)
    patch.uses(vad.VADEvent, "__init__", "speech_duration", "silence_duration")
    provider_stream.plan(patch)
