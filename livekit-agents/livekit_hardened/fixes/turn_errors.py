"""Defect: each user turn awaits the one before it, so one that fails or is cancelled takes every
later turn with it. So do the tasks that end a paused speech, and those that rotate the transcript.

Guarantee: each fails alone, and a turn that fails is reported. Affects: every supported release.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.transcription.synchronizer import TranscriptSynchronizer

from ..patching import Original, Patch
from ..session import failures


async def _run_turn(original: Original, self: AgentActivity, *args: Any, **kwargs: Any) -> None:
    try:
        await original(self, *args, **kwargs)
    except Exception as error:
        # Upstream has logged it. Raised again, it would also end whoever waits for an idle agent.
        if not self.session._closing:
            failures.report(self.session, "turn_error", self.agent, error)


def _turn(original: Original, self: AgentActivity, old_task: Any, *args: Any, **kw: Any) -> Any:
    return failures.after_any_outcome(partial(_run_turn, original), self, old_task, *args, **kw)


def plan(patch: Patch) -> None:
    patch.wrap(AgentActivity, "_user_turn_completed_task", _turn, bare=True)
    patch.wrap(AgentActivity, "_cancel_speech_pause", failures.after_any_outcome, bare=True)
    patch.wrap(
        TranscriptSynchronizer, "_rotate_segment_task", failures.after_any_outcome, bare=True
    )
