"""Which fixes apply to the installed upstream release, and the state of each."""

from __future__ import annotations

import functools
import importlib
from dataclasses import dataclass
from types import ModuleType

from .patching import Patch
from .patching.record import RECORD
from .patching.releases import parse_release
from .runtime import settings
from .runtime.logs import log_own_error
from .runtime.status import FixStatus, states

OLDEST_TESTED, *_, NEWEST_TESTED = RECORD["releases"]


@dataclass(frozen=True)
class _Fix:
    name: str
    """Also that of its module in `fixes/`."""
    guarantee: str
    package: str = "livekit.agents"
    offered_from: str | None = None
    fixed_in: str | None = None


_FIXES = (
    _Fix("tagger", "one outcome, and a reason only with its outcome"),
    _Fix("event_emitter", "every handler runs, in order", package="livekit.rtc"),
    _Fix("speech_id", "every metrics handler sees speech_id"),
    _Fix("tts_audio", "TTS failover keeps flushes, retries and channels"),
    _Fix("tts_failover", "TTS silence fails over; true availability"),
    _Fix("tts_recovery", "one TTS probe per path", fixed_in="1.6.9"),
    _Fix("stt_failover", "STT failover loses no audio; probes redial"),
    _Fix("llm_failover", "LLM silence fails over; true availability"),
    _Fix("llm_hedging", "an unusually silent LLM is asked again"),
    _Fix("tts_hedging", "an unusually silent TTS is asked again"),
    _Fix("tts_resume", "a reply goes on from its broken sentence"),
    _Fix(
        "realtime_failover",
        "a swap ends on a live model, in bounded time",
        offered_from="1.6.5",
    ),
    _Fix(
        "decision_failover",
        "a stuck decision model fails over; its probes end",
        offered_from="1.9.0",
    ),
    _Fix("stt_stream_adapter", "usage and retries count once"),
    _Fix("connection_pool", "no socket blocks or outlives the pool"),
    _Fix("loop_restart", "one error leaves no call deaf or mute"),
    _Fix("handler_errors", "an event handler's error ends nothing"),
    _Fix("turn_errors", "a failed turn fails alone, and is reported"),
    _Fix("handoff", "a failed handoff is reported, and leaves no dead call"),
    _Fix("handoff_speech", "words said during a handoff reach the history"),
    _Fix("tool_outputs", "a dropped tool call gets an output"),
    _Fix("turn_end", "a turn that the STT never ends is ended"),
    _Fix("user_turn_limit", "max_duration fires without a transcript"),
    _Fix("transcription_delay", "a turn's timings are true, or absent"),
    _Fix("lost_playout", "a speech ends though its playout report is lost"),
    _Fix("realtime_retry", "a failed realtime reply is asked for once more"),
    _Fix("realtime_transcript", "a close waits for a realtime model's transcript"),
    _Fix("warm_transfer", "a warm transfer cleans up however it ends"),
    _Fix("inference_process", "a worker without its inference process refuses calls"),
    _Fix("stt_hedging", "a deaf STT is asked again"),
    _Fix("shared_toolsets", "the last agent closes a shared toolset"),
    _Fix("teardown", "a session's close is bounded and retryable"),
    _Fix("stall_watch", "dead air is reported, with its cause"),
    _Fix("call_report", "a call's report says why its caller waited"),
    _Fix("outage_plan", "with a plan, a failed call ends in an apology and a hang-up"),
    _Fix("job", "a job that ends delivers everything, and exits"),
    _Fix("job_telemetry", "jobs in threads export their own", fixed_in="1.8.0"),
    _Fix("metrics_export", "metrics are flushed, and served to Prometheus"),
    _Fix("startup_log", "the worker logs the state of the fixes"),
)

plans: dict[str, Patch] = {}
"""By fix, for `make record` and `make changes`."""


def install() -> None:
    """Apply the fixes now. Idempotent.

    Only needed where Python skips `.pth` files (`pip install --target`, `python -S`). Call it at
    module level, so that job processes run it too.
    """
    for package in ("livekit.rtc", "livekit.agents"):
        apply(importlib.import_module(package))


def status() -> tuple[FixStatus, ...]:
    """The state of each fix in this process. Imports `livekit.agents`."""
    importlib.import_module("livekit.agents")
    no_hook = "the start-up hook did not run; call livekit_hardened.install()"
    return tuple(
        states.get(fix.name) or FixStatus(fix.name, "unavailable", no_hook) for fix in _FIXES
    )


def apply(package: ModuleType) -> None:
    """Apply the fixes for an upstream package that has finished importing."""
    release = getattr(package, "__version__", "unknown")
    if package.__name__ == "livekit.agents" and not (
        parse_release(OLDEST_TESTED) <= parse_release(release) <= parse_release(NEWEST_TESTED)
    ):
        settings.warn(
            f"livekit-agents {release} is untested: livekit-agents-hardened supports "
            f"{OLDEST_TESTED} to {NEWEST_TESTED}"
        )
    settings.check(at_import=True)
    disabled = settings.disabled_fixes([fix.name for fix in _FIXES])

    for fix in _FIXES:
        if fix.package != package.__name__:
            continue
        if fix.name not in states:
            states[fix.name] = _apply(fix, release, disabled_by=disabled.get(fix.name))
        state = states[fix.name]
        if state.needed and state.state == "unavailable":
            settings.warn(f"the {fix.name} fix is skipped: {state.reason}")
    if package.__name__ == "livekit.agents" and any(f.state == "active" for f in states.values()):
        patch = Patch(log_own_error)
        patch.include(_check_settings_later)
        if not patch.problems:
            patch.commit()


def _check_settings_later(patch: Patch) -> None:
    """Applications load `.env` after their imports, and before their worker or session starts."""
    from livekit.agents import AgentServer, AgentSession

    check_once = functools.cache(functools.partial(settings.check, at_import=False))
    patch.before(AgentServer, "run", lambda *_, **__: settings.check(at_import=False))
    patch.before(AgentSession, "start", lambda *_, **__: check_once())


def _apply(fix: _Fix, release: str, *, disabled_by: str | None) -> FixStatus:
    if fix.fixed_in and parse_release(release) >= parse_release(fix.fixed_in):
        return FixStatus(fix.name, "already upstream", f"fixed in {fix.fixed_in}", needed=False)
    if disabled_by:
        return FixStatus(fix.name, "disabled", f"by {disabled_by}")
    if fix.offered_from and parse_release(release) < parse_release(fix.offered_from):
        reason = f"not offered before {fix.offered_from}"
        return FixStatus(fix.name, "unavailable", reason, needed=False)

    patch = plans[fix.name] = Patch(log_own_error)
    try:
        importlib.import_module(f"{__package__}.fixes.{fix.name}").plan(patch)
        patch.as_recorded(fix.name)
    except Exception as error:  # upstream has changed; the application's import must survive it
        patch.problems.append(f"{type(error).__name__}: {error}")
    if patch.problems:
        return FixStatus(fix.name, "unavailable", "; ".join(dict.fromkeys(patch.problems)))
    patch.commit()
    return FixStatus(fix.name, "active", fix.guarantee)
