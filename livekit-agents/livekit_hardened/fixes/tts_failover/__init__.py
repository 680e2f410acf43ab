"""Defect: the TTS adapter waits for ever on a silent provider or probe, leaves a provider that
serves requests marked down, announces a recovery twice, hides a failure in mid-reply, and its
probes outlive their session.

Guarantee: see docs/failover.md. Affects: every supported release.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from livekit.agents import APIConnectionError, tts, utils
from livekit.agents.tts import fallback_adapter as upstream

from ...patching import Patch
from ...providers import reply as replies
from ...providers import spans
from ...providers.health import Adapters, close_adapter
from ...providers.race import Race
from ...session import lifecycle
from . import requests
from .requests import BrokeOff, ChunkedSynthesis, StreamedSynthesis, Synthesis

_Chunked = upstream.FallbackChunkedStream
_Streamed = upstream.FallbackSynthesizeStream
_adapters = Adapters(
    "_tts_instances", "tts_availability_changed", upstream.AvailabilityChangedEvent
)


async def _run(self: _Chunked | _Streamed, output_emitter: tts.AudioEmitter) -> None:
    adapter, reply = self._fallback_adapter, replies.join_reply()
    output_emitter.initialize(
        request_id=utils.shortuuid(),
        sample_rate=adapter.sample_rate,
        num_channels=adapter.num_channels,
        mime_type="audio/pcm",
        stream=isinstance(self, _Streamed),
    )
    request: Synthesis
    if isinstance(self, _Streamed):
        output_emitter.start_segment(segment_id=utils.shortuuid())
        request = StreamedSynthesis(_adapters.health(adapter), self, output_emitter)
    else:
        request = ChunkedSynthesis(_adapters.health(adapter), self, output_emitter)
    try:
        winner = await Race(request).run()
    except APIConnectionError:
        if not (isinstance(self, _Streamed) and request.plays_until):
            raise  # otherwise nobody could go on with it
    else:
        spans.name_the_winner(self, self._tts_request_span, winner)
        if winner.error is None or request.is_whole():
            return
    finally:
        request.close()

    error = BrokeOff()
    if reply is None:
        output_emitter.end_input()  # an error would drop the audio that it still holds
        await output_emitter.join()
        raise error
    if reply.cut_by is None:
        reply.cut_by = error
        self._emit_error(error, recoverable=True)


def _keep_recoverable(self: object, event: str, *args: Any, **_: object) -> None:
    """Upstream reports what a stream raises as unrecoverable, and many handlers then hang up."""
    if event == "error" and args and type(getattr(args[0], "error", None)) is BrokeOff:
        args[0].recoverable = True


def plan(patch: Patch) -> None:
    patch.include(lifecycle.plan)
    requests.plan(patch)
    patch.include(replies.plan)
    for stream in (_Chunked, _Streamed):
        patch.knows_body(stream, "_try_recovery")
        patch.replace(stream, "_run", _run)
    patch.before(tts.TTS, "emit", _keep_recoverable)
    patch.wrap(upstream.FallbackAdapter, "aclose", partial(close_adapter, _adapters))
