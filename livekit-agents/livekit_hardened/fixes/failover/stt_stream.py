"""A stream of the STT adapter. One provider serves; when it is late, others are asked as well.

The serving provider is replaced when it fails, or when a rival finds words that it has not
reported. A timer alone ends it only when there is nobody to take its place.
"""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from livekit.agents import APIConnectionError, APIError, APITimeoutError
from livekit.agents.log import logger as upstream_logger
from livekit.agents.stt import STT, RecognizeStream, SpeechEvent, SpeechEventType
from livekit.agents.stt.fallback_adapter import FallbackAdapter, FallbackRecognizeStream

from ...call.tasks import Task
from ...patching import Patch, attached, log_own_error
from ...providers.background import end_tasks, spawn
from ...providers.health import Adapters, Health
from ...providers.limits import FAILED_CLOSE_WAIT
from ...seams import upstream_is_at_least
from . import stt_leg, stt_timeline, stt_voice
from . import stt_limits as limits
from .stt_caller import Caller
from .stt_feed import Feed
from .stt_leg import Leg
from .stt_patience import Patience
from .stt_probes import Probes
from .stt_repeats import text_of
from .stt_replay import Span

_caller_of: Callable[[FallbackRecognizeStream], Caller] = attached("caller", Caller)

_Type = SpeechEventType
_KEPT_BACK = (_Type.START_OF_SPEECH, _Type.END_OF_SPEECH, _Type.FINAL_TRANSCRIPT)


class _EndedEarly(APIConnectionError):
    """A provider's stream has ended without an error, while its input was open."""


@dataclass(eq=False)
class _Runner:
    leg: Leg
    reader: Task = field(init=False)
    kept_back: deque[SpeechEvent] = field(default_factory=lambda: deque(maxlen=8))
    """A rival's latest events, which are passed on if it takes over."""


class Failover:
    def __init__(self, outer: FallbackRecognizeStream, health: Health) -> None:
        self._outer, self._adapter, self._health = outer, outer._fallback_adapter, health
        self._caller = _caller_of(outer)
        self._tape, self._owed = self._caller.tape, self._caller.owed
        self._loop = asyncio.get_running_loop()

        self._patience = Patience(self._adapter, self._caller)

        self._serving: _Runner | None = None
        self._rivals: list[_Runner] = []
        self._probes = Probes(health, self._patience.timeout, self._dial_probe)
        self._failed: set[int] = set()
        self._last_error: Exception | None = None
        self._asked: set[int] = set()  # since the serving provider was last on time
        self._ask_next_at = 0.0
        self._closing: set[Task] = set()
        self._changed = asyncio.Event()
        self._is_finished = False
        self._feed = Feed(outer, self._caller, self._probes.listening.values(), self._changed.set)

    async def run(self) -> None:
        self._caller.on_utterance = self._feed.end_utterance
        pump: Task | None = None
        name = "input of the STT fallback adapter"
        try:
            while not self._is_finished and (serving := await self._find_serving()):
                self._changed.clear()
                # No sooner, or a long recording would overflow the tape with nobody to read it.
                pump = pump or spawn(self._feed.pump(), name)
                try:
                    next_review = await self._review(serving)
                except Exception:
                    log_own_error("judging an STT")
                    next_review = self._loop.time() + self._patience.timeout
                await self._sleep_until(next_review)
        finally:
            self._caller.on_utterance = None
            if pump:
                pump.cancel()
            await self._close({pump: name} if pump else {})
        if not (self._is_finished or isinstance(self._last_error, _EndedEarly)):
            labels = [provider.label for provider in self._health.providers]
            raise APIConnectionError(f"all STTs failed ({labels})")

    async def _sleep_until(self, when: float) -> None:
        timer = self._loop.call_at(when, self._changed.set) if when < math.inf else None
        try:
            await self._changed.wait()
        finally:
            if timer:
                timer.cancel()
        if self._serving and self._loop.time() > when + limits.LOOP_BLOCKED:
            await asyncio.sleep(limits.LOOP_BLOCKED)

    async def _close(self, tasks: dict[Task, str]) -> None:
        serving, self._serving = self._serving, None
        tasks |= self._probes.cancel()
        for runner in [*self._rivals, *([serving] if serving else [])]:
            runner.reader.cancel()
            tasks[runner.reader] = f"reader of {runner.leg.provider.label}"
        self._dismiss_rivals()
        try:
            if serving:
                await serving.leg.stream.__aexit__(None, None, None)
        finally:
            await end_tasks(tasks)
            if self._closing:
                await asyncio.wait(self._closing, timeout=FAILED_CLOSE_WAIT)

    def _owed_spans(self) -> list[Span]:
        if self._serving is None:
            return self._caller.owed_spans()
        self._caller.note_reading(self._serving.leg)
        # One that has not failed may still be working on what it read.
        return self._caller.owed_spans(look_back=self._patience.timeout)

    def _resend(self, runner: _Runner) -> None:
        """The plugin is reconnecting, and what its last connection had read is gone with it."""
        leg = runner.leg
        if runner is self._serving:
            self._caller.note_reading(leg)
            if not self._caller.can_replay_from(leg.read_until()):
                return  # its own queue has unread audio that the tape has dropped
            leg.rewind(lambda: self._feed.start(leg, self._caller.owed_spans()))
            self._owed.note_resent(self._tape.end)
        elif runner in self._rivals:
            self._feed.stop(leg)
            leg.rewind(lambda: self._feed_rival(leg))

    # Who serves

    async def _find_serving(self) -> _Runner | None:
        """A rival; else one that is available; not yet tried; or whose probe has held up."""
        while self._serving is None:
            if self._rivals:
                self._promote(self._rivals[0])
                break
            tests = (
                self._health.available,
                lambda provider: id(provider) not in self._failed,
                self._probes.has_held_up,
            )
            suitable = (p for suits in tests for p in self._health.providers if suits(p))
            if (provider := next(suitable, None)) is None:
                return None
            self._probes.probe_all_but(provider)
            await self._start(provider, self._promote)
        return self._serving

    def _dial_probe(self, provider: STT[Any]) -> Leg:
        return Leg(self._outer, provider, self._tape, retries=0)

    async def _start(self, provider: STT[Any], enlist: Callable[[_Runner], None]) -> None:
        try:
            with self._health.evidence(provider, probe=False, lasting=True):
                retries = self._adapter._max_retry_per_stt
                runner = _Runner(leg := Leg(self._outer, provider, self._tape, retries=retries))
                leg.on_reconnect(lambda: self._resend(runner))
                await leg.stream.__aenter__()
        except Exception as error:
            self._note_failure(provider, error)
        else:
            runner.reader = spawn(self._read(runner), f"reader of {provider.label}")
            enlist(runner)

    def _promote(self, runner: _Runner) -> None:
        leg, outer = runner.leg, self._outer
        spans = self._owed_spans()
        if leg.sent_until and not self._owed.hears_voice:  # any of the rest may be speech
            spans = [(leg.sent_until, self._tape.end)]
        if self._serving:
            self._dismiss(self._serving)
        if runner in self._rivals:
            self._rivals.remove(runner)
        self._serving = runner
        self._dismiss_rivals()
        if upstream_is_at_least("1.8.10"):
            leg.stream._on_provider_progress = outer._mark_provider_progress
        if upstream_is_at_least("1.9.0"):
            outer._main_stream = leg.stream  # type: ignore[attr-defined, unused-ignore]
        self._feed.start(leg, spans)
        self._caller.wait_afresh()
        self._probes.probe_all_but(leg.provider)
        while runner.kept_back:
            outer._event_ch.send_nowait(runner.kept_back.popleft())
        self._changed.set()

    def _judge_losers(self, winner: _Runner) -> None:
        """A loser is down if it was silent for its whole timeout, or has lost too often."""
        if self._serving is None:
            return
        now, first = self._patience.now(), self._serving.leg
        latest = (utterance.since for utterance in self._patience.overdue()[-1:])
        silent_since = {first.provider: min([first.stalled_since(), *latest])}
        silent_since |= {r.leg.provider: r.leg.opened_at for r in self._rivals if r is not winner}
        upstream_logger.warning(
            "%s missed words that %s found, switching to it",
            first.provider.label,
            winner.leg.provider.label,
            extra={"streamed": True},
        )
        self._health.count_race(winner.leg.provider, list(silent_since))
        for provider, since in silent_since.items():
            reporter = self._health.reporter(provider, probe=False)
            if now - since >= self._patience.timeout:
                reporter.failed()
            else:
                reporter.lost()

    def _dismiss(self, runner: _Runner) -> None:
        if runner is self._serving:
            self._serving = None
            self._caller.note_reading(runner.leg)
        if runner in self._rivals:
            self._rivals.remove(runner)
        self._feed.stop(runner.leg)
        if runner.reader is not asyncio.current_task():
            runner.reader.cancel()
        self._closing.add(closing := runner.leg.close_in_background(self._health.background))
        closing.add_done_callback(self._closing.discard)

    def _dismiss_rivals(self) -> None:
        for rival in list(self._rivals):
            self._dismiss(rival)
        self._asked.clear()
        self._ask_next_at = 0.0

    def _fail(self, runner: _Runner, error: Exception) -> None:
        self._dismiss(runner)
        self._note_failure(runner.leg.provider, error)
        if self._serving:
            self._probes.probe_all_but(self._serving.leg.provider)

    def _note_failure(self, provider: STT[Any], error: Exception) -> None:
        upstream_logger.warning(
            "%s failed, switching to next STT: %s",
            provider.label,
            error,
            exc_info=not isinstance(error, (APIError, asyncio.TimeoutError)),
            extra={"streamed": True},
        )
        self._failed.add(id(provider))
        self._last_error, self._ask_next_at = error, 0.0
        self._changed.set()
        self._health.announce(provider, False)

    # What the providers say

    async def _read(self, runner: _Runner) -> None:
        leg = runner.leg
        try:
            with self._health.evidence(leg.provider, probe=False, lasting=True) as served:
                async for event in leg.stream:
                    self._receive(runner, event, served)
                if not leg.stream._input_ch.closed:
                    raise _EndedEarly("its stream ended before the audio did")
        except Exception as error:
            self._fail(runner, error)
        else:
            if runner is self._serving:
                self._is_finished = True
            else:
                self._dismiss(runner)
            self._changed.set()

    def _receive(self, runner: _Runner, event: SpeechEvent, served: Callable[[], None]) -> None:
        has_words = event.type == _Type.FINAL_TRANSCRIPT and bool(text_of(event))
        fresh: SpeechEvent | None = event
        try:
            fresh = self._account_for(runner, event, has_words)
        except Exception:
            log_own_error("reading a transcript")
        if runner is self._serving:
            self._adapter._active_instance = runner.leg.provider
            if fresh is not None:
                self._outer._event_ch.send_nowait(fresh)
        if has_words:
            served()

    def _account_for(
        self, runner: _Runner, event: SpeechEvent, has_words: bool
    ) -> SpeechEvent | None:
        """Returns what is new in the event, having made a rival serve if it has new words."""
        leg = runner.leg
        place = leg.place_of(event) if has_words else None
        leg.correct_times(event)
        if self._loop.time() > leg.replayed_at + limits.SECOND_OPINION * self._patience.timeout:
            leg.repeats.forget()
        fresh = leg.repeats.remove(event)

        if runner is not self._serving:
            if fresh is None or fresh.type not in _KEPT_BACK:
                return None
            if not has_words or leg.repeats.might_explain(fresh):
                runner.kept_back.append(fresh)
                return None
            self._judge_losers(runner)
            self._promote(runner)

        if has_words:
            if fresh is not None:
                leg.repeats.forget()
            self._health.reporter(leg.provider, probe=False).won()
            self._probes.note_words()
            if self._rivals:
                self._health.count_race(leg.provider, [r.leg.provider for r in self._rivals])
            self._dismiss_rivals()
            self._caller.note_final(leg, text_of(fresh) if fresh else "", place)
        elif fresh is not None and self._caller.note_event(leg, fresh):
            self._changed.set()
        return fresh

    # Whether the serving provider is late

    async def _review(self, serving: _Runner) -> float:
        """Do what is due, and return the loop time at which to look again."""
        patience, leg = self._patience, serving.leg
        now = patience.now()
        self._caller.forget_silence(ended_by=now - min(patience.delay, patience.timeout))
        if now >= patience.gives_up_at(leg):
            if patience.has_left_work_undone(leg):
                self._fail(serving, APITimeoutError("it was silent for too long"))
            else:
                self._is_finished = True
            return now
        if not (patience.is_stalled(leg) or patience.overdue()):
            self._dismiss_rivals()
            return patience.next_look(leg)

        for rival in self._rivals:
            self._feed_rival(rival.leg)
        if (provider := self._next_to_ask(leg)) is None:
            return min(self._end_if_only_noise(leg), patience.next_look(leg))
        if now < self._ask_next_at:
            return min(self._ask_next_at, patience.next_look(leg))
        self._asked.add(id(provider))
        self._ask_next_at = now + patience.delay
        await self._start(provider, self._enlist)
        return now

    def _next_to_ask(self, serving: Leg) -> STT[Any] | None:
        if not self._caller.can_replay_from(serving.read_until()):
            return None
        asked = {*self._asked, id(serving.provider)}
        others = (provider for provider in self._health.providers if id(provider) not in asked)
        return max(others, key=self._health.available, default=None)

    def _enlist(self, runner: _Runner) -> None:
        self._rivals.append(runner)
        self._feed_rival(runner.leg)

    def _feed_rival(self, leg: Leg) -> None:
        if self._serving and self._patience.is_stalled(self._serving.leg):
            self._feed.start(leg, self._owed_spans())
        else:
            overdue = [utterance.span for utterance in self._patience.overdue()]
            self._feed.send_overdue(leg, self._owed_spans(), overdue)

    def _end_if_only_noise(self, serving: Leg) -> float:
        """Everybody has been asked. If nobody finds words, there were none."""
        patience, overdue = self._patience, self._patience.overdue()
        if not overdue or patience.is_stalled(serving) or self._tape.input_ended:
            return math.inf
        asked_at = max([patience.due(overdue[-1]), *(r.leg.replayed_at for r in self._rivals)])
        if patience.now() < (ends := asked_at + limits.SECOND_OPINION * patience.timeout):
            return ends
        del self._caller.unanswered[: len(overdue)]
        self._dismiss_rivals()
        return math.inf


def _follow_caller(self: FallbackRecognizeStream, *_: Any, **__: Any) -> None:
    stt_voice.follow_caller(self, _caller_of(self).note_voice)


def plan(patch: Patch, adapters: Adapters) -> None:
    async def run(self: FallbackRecognizeStream) -> None:
        await Failover(self, adapters.health(self._fallback_adapter)).run()

    patch.replace(FallbackRecognizeStream, "_run", run)
    patch.knows_body(FallbackRecognizeStream, "_try_recovery")  # only `_run` called it
    patch.after(FallbackRecognizeStream, "__init__", _follow_caller)
    stt_leg.plan(patch)
    stt_timeline.plan(patch)
    stt_voice.plan(patch)
    patch.require(FallbackAdapter, "_attempt_timeout", "_max_retry_per_stt", "_retry_interval")
    if upstream_is_at_least("1.6.10"):
        patch.require(FallbackAdapter, "_active_instance")
    if upstream_is_at_least("1.8.10"):
        patch.require(RecognizeStream, "_on_provider_progress", "_mark_provider_progress")
    if upstream_is_at_least("1.9.0"):
        patch.require(FallbackRecognizeStream, "_main_stream")
