"""The provider streams that a session has open.

A stream is the session's when one of its tasks enters it with `async with`. One that a hook only
creates, and hands to a task of the application's, is not.
"""

from __future__ import annotations

import asyncio
import functools
from traceback import walk_stack
from typing import Any

from livekit.agents import llm, stt, tts, vad

from ...patching import Original, Patch
from .call import Call, Claim, Role, claim_of
from .ownership import current_claim
from .releases import own

# Each kind of stream, with its fields for the provider and for the task that talks to it.
_KINDS: tuple[tuple[type, str, str], ...] = (
    (stt.RecognizeStream, "_stt", "_task"),
    (llm.LLMStream, "_llm", "_task"),
    (tts.SynthesizeStream, "_tts", "_task"),
    (tts.ChunkedStream, "_tts", "_synthesize_task"),
)


def silence_streams(call: Call) -> None:
    """End the readers and metrics tasks of the streams that could not be closed."""
    for step in call.owned:
        if isinstance(step.target, (vad.VADStream, *(kind for kind, _, _ in _KINDS))):
            step.target._event_ch.close()  # type: ignore[attr-defined]


def _enrol(stream: Any, claim: Claim, provider_field: str, task_field: str) -> None:
    task: Any = getattr(stream, task_field, None)
    if isinstance(task, asyncio.Future) and claim_of(task) is None:
        provider = getattr(stream, provider_field)
        name = getattr(provider, "_label", type(provider).__name__)
        own(claim.call, stream, f"{name} stream", inline=True)
        role = Role.BACKGROUND if claim.role is Role.BACKGROUND else Role.SPEECH
        claim.call.adopt(task, role, f"{name} request")  # type: ignore[arg-type]


def _in_a_handler() -> bool:
    return any(frame.f_code.co_name in ("emit", "_emit") for frame, _ in walk_stack(None))


def plan(patch: Patch) -> None:
    def aenter(fields: tuple[str, str], original: Original, self: Any) -> Any:
        if claim := current_claim():
            _enrol(self, claim, *fields)
        return original(self)

    for cls, provider_field, task_field in _KINDS:
        patch.require(cls, provider_field, task_field, "_event_ch")
        patch.wrap(cls, "__aenter__")(functools.partial(aenter, (provider_field, task_field)))

    @patch.wrap(tts.AudioEmitter, "initialize")
    def initialize(original: Original, self: Any, **kwargs: Any) -> None:
        original(self, **kwargs)
        # The emitter's task would outlive a request that will not die.
        if (claim := current_claim()) and (task := getattr(self, "_main_atask", None)):
            claim.call.adopt(task, Role.BACKGROUND)

    patch.require(vad.VADStream, "_vad", "_task", "_event_ch")

    @patch.wrap(vad.VADStream, "__init__")
    def init(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        # Not a context manager. Only the session's listening tasks own one, and not for the
        # application's event handlers, which run inside them.
        if (claim := current_claim()) and claim.role is Role.BACKGROUND and not _in_a_handler():
            _enrol(self, claim, "_vad", "_task")
