"""Defect: an STT whose socket stays open, and gives nothing more, leaves the agent deaf for good.

Guarantee: a session's repeatable STT is asked again, on a second connection, about speech that it
is late with. If that finds words, they are reported once and the application's own stream
reconnects. Affects: every supported release.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable
from typing import Any

from livekit.agents.stt import RecognizeStream, SpeechEvent, SpeechEventType

from ..aio import internals
from ..patching import Patch
from ..providers.background import BackgroundTasks, spawn
from ..providers.hedging import hedge_delay
from ..providers.repeatable import may_ask_twice
from ..providers.transcription import voice
from ..providers.transcription.connection import Connection
from ..providers.transcription.limits import SHORT_PAUSE
from ..providers.transcription.owed import Utterance
from ..providers.transcription.transcriber import Transcriber
from ..runtime.logs import guard

# Where a plugin's stream keeps what `stream()` and `update_options()` have given it.
_OPTIONS = ("_opts", "_config", "_language", "_model")
_WATCHER = "watch over an STT"
# A plugin waits 10 s for a dead socket's goodbye, unless it is cancelled again.
_CANCEL_AGAIN = 0.2


class _Hedge(Transcriber):
    """The stream is its own serving connection, and runs in its own task as on stock."""

    def __init__(self, stream: RecognizeStream, delay: float | None) -> None:
        super().__init__(stream, stream._conn_options.timeout, delay, BackgroundTasks())
        self._own = Connection(stream._stt, stream, self.buffer)
        self._run: Callable[..., Any] = stream._run
        self._report = stream._event_ch.send_nowait
        self._is_running = self._is_cancelled = False
        self._canceller: asyncio.TimerHandle | None = None
        self._watcher = spawn(self._watch(), _WATCHER)
        vars(stream)["_run"] = self._attempt
        stream._task.add_done_callback(self._end)
        internals.on_cancel(stream._task, self._note_cancelled)

    async def _attempt(self, *args: Any, **kwargs: Any) -> None:
        """One of upstream's tries. It goes round again whenever the connection is replaced."""
        while True:
            with guard("connecting an STT"):
                self._note_connecting()
            self._is_running = True
            try:
                await self._run(*args, **kwargs)
            except asyncio.CancelledError:
                if self._is_cancelled or not self._canceller:
                    raise
            finally:
                canceller, self._canceller, self._is_running = self._canceller, None, False
                if canceller:
                    canceller.cancel()
            if self._is_cancelled or not canceller:
                return

    def _note_connecting(self) -> None:
        own, stream = self._own, self.outer
        if not self.live:
            for item in stream._input_ch._queue:
                self.push(item)
            vars(own)["send"] = stream._input_ch.send_nowait  # it has been resampled already
            vars(stream._input_ch)["send_nowait"] = self.push
            vars(stream._event_ch)["send_nowait"] = self._on_own_event
            own.start_over(live_from=0.0)
            self.live, self.serving = [own], own
        elif self.serving:  # upstream's retry, which goes on with the audio that is unread
            own.start_over(live_from=own.read_until())
        else:
            self.buffer.input_ended = stream._input_ch.closed
            if vars(stream).get("_speaking") is True:  # or the next start of speech is not reported
                vars(stream)["_speaking"] = False
            self.go_live(own)
            self.serve(own)

    async def _watch(self) -> None:
        try:
            while True:
                await self.review_and_sleep()
        except asyncio.CancelledError:
            self.dismiss_rivals()
            if self.serving and self.serving is not self._own:
                self.dismiss(self.serving)
            raise

    def _note_cancelled(self) -> None:
        self._is_cancelled = True
        self._watcher.cancel()

    def _end(self, _: object) -> None:
        self._note_cancelled()
        stream = self.outer
        vars(stream).pop("_run")
        for channel in (stream._input_ch, stream._event_ch):
            vars(channel).pop("send_nowait", None)

    def ask(self, serving: Connection, overdue: list[Utterance], moment: float) -> float:
        provider, until = serving.provider, overdue[-1].closed
        is_new = until > self.asked_until.get(id(provider), 0.0)
        if is_new and self.may_ask_itself(serving, overdue):
            self.dismiss_rivals()
            # Old words could answer a newer question, or get past a mask that is off by now.
            old = (u.closed for u in overdue[:-1] if u.resumed - u.closed > SHORT_PAUSE)
            recent = self.buffer.end - self.timeout
            self.owed.settle(max((closed for closed in old if closed < recent), default=0.0))
            with contextlib.suppress(Exception):  # the first connection goes on
                self.rivals.append(self.read(provider, self._open_again()))
        self.asked_until[id(provider)] = until
        return math.inf

    def _open_again(self) -> RecognizeStream:
        own = self.outer
        options = dataclasses.replace(own._conn_options, max_retry=0)
        # By its class: a wrapper on the object would take this stream for the session's.
        stream = type(own._stt).stream(own._stt, conn_options=options)
        vars(stream).update({name: vars(own)[name] for name in _OPTIONS if name in vars(own)})
        stream._needed_sr = own._needed_sr
        vars(stream)["_emit_error"] = lambda *_, **__: None  # it would count against the session
        return stream

    def replace_serving(self) -> None:
        """Cancel the plugin's `_run`, and not its stream. This is no failure, and uses no retry."""
        if self._is_running and not self._is_cancelled:
            task = self.outer._task
            type(task).cancel(task)  # past `on_cancel`
            if sys.version_info >= (3, 11):
                task.uncancel()
            self._canceller = task.get_loop().call_later(_CANCEL_AGAIN, self.replace_serving)

    def _on_own_event(self, event: SpeechEvent) -> None:
        if event.type == SpeechEventType.RECOGNITION_USAGE:
            self._report(event)
        else:
            self.on_event(self._own, event)

    def pass_on(self, source: Connection, event: SpeechEvent) -> None:
        if event.type != SpeechEventType.RECOGNITION_USAGE:  # a second stream counts its own
            self._report(event)


def _watch_over(self: RecognizeStream, *_: Any, **__: Any) -> None:
    session, provider = voice.opening_session(), self._stt
    if not (session and session._activity and session._activity.stt is provider):
        return
    task = asyncio.current_task()
    is_adapter = type(provider).__module__.startswith("livekit.agents.stt.")  # it has no socket
    if is_adapter or (task and task.get_name() == _WATCHER):
        return
    if may_ask_twice(provider) and (delay := hedge_delay(provider)) != math.inf:
        voice.follow(session, _Hedge(self, delay))


def plan(patch: Patch) -> None:
    patch.include(voice.plan)
    patch.after(RecognizeStream, "__init__", _watch_over)
