"""The provider streams that a session has open.

A stream is the session's when one of its tasks enters it with `async with`. One that a hook only
creates, and hands to a task of the application's, is not.
"""

from __future__ import annotations

import asyncio
import functools
from typing import Any

from livekit.agents import llm, stt, tts, vad

from ...patching import Patch, Slot
from ...session.call import Call, claim_of, current_claim
from ...session.tasks import Claim, Role, served_task
from .releases import Watched, watch_owned

# Each kind of stream, with its fields for the provider and for the task that talks to it.
_KINDS: tuple[tuple[type, str, str], ...] = (
    (stt.RecognizeStream, "_stt", "_task"),
    (llm.LLMStream, "_llm", "_task"),
    (tts.SynthesizeStream, "_tts", "_task"),
    (tts.ChunkedStream, "_tts", "_synthesize_task"),
)
_STREAMS = (
    vad.VADStream,
    stt.RecognizeStream,
    llm.LLMStream,
    tts.SynthesizeStream,
    tts.ChunkedStream,
)

_creator = Slot[Claim[Call]]("creator")


def silence_streams(call: Call) -> None:
    """End the readers and metrics tasks of the streams that could not be closed."""
    for step in call.part(Watched).owned():
        if isinstance(step.target, _STREAMS):
            step.target._event_ch.close()


def _watch(provider_field: str, task_field: str, self: object, *_: Any, **__: Any) -> None:
    # A subclass may skip upstream's __init__, and then has no task.
    task = getattr(self, task_field, None)
    if (claim := current_claim()) and isinstance(task, asyncio.Task) and claim_of(task) is None:
        provider = getattr(self, provider_field)
        name = getattr(provider, "_label", type(provider).__name__)
        watch_owned(claim.call, self, f"{name} stream", inline=True)
        role = Role.BACKGROUND if claim.role in (Role.BACKGROUND, Role.PROBE) else Role.SPEECH
        claim.call.tasks.adopt(task, role, f"{name} request", served_task())


def _adopt_emitter(self: tts.AudioEmitter, *_: Any, **__: Any) -> None:
    """Its task would outlive a request that will not die."""
    if claim := current_claim():
        claim.call.tasks.adopt(self._main_atask, Role.BACKGROUND, serves=served_task())


def _note_vad_creator(self: vad.VADStream, *_: Any, **__: Any) -> None:
    if (claim := current_claim()) and claim.role is Role.BACKGROUND:
        _creator.set(self, claim)


def _watch_vad(self: vad.VADStream, *_: Any, **__: Any) -> None:
    """It is no context manager, so it is the session's if the task that made it also reads it.

    The application's event handlers run inside the session's tasks, but cannot read there.
    """
    if (claim := current_claim()) and _creator.get(self) is claim:
        _watch("_vad", "_task", self)


def plan(patch: Patch) -> None:
    for cls, provider_field, task_field in _KINDS:
        patch.before(cls, "__aenter__", functools.partial(_watch, provider_field, task_field))
    patch.uses(tts.AudioEmitter, "initialize", "_main_atask")
    patch.after(tts.AudioEmitter, "initialize", _adopt_emitter)
    patch.after(vad.VADStream, "__init__", _note_vad_creator)
    patch.before(vad.VADStream, "__aiter__", _watch_vad)
