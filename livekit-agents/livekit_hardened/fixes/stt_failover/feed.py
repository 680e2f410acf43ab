"""Opens and closes the providers' streams, and sends them the caller's audio."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from livekit.agents.stt import STT
from livekit.agents.stt.fallback_adapter import FallbackRecognizeStream

from ...aio.waiting import Task, now, wait_until
from ...patching import upstream_is_at_least
from ...providers.background import BackgroundTasks, end_tasks, spawn
from ...providers.limits import FAILED_CLOSE_WAIT
from ...runtime.logs import guard
from . import limits
from .output_due import OutputDue
from .provider_stream import OnEnd, OnEvent, ProviderStream, needs_flush
from .repeats import Repeats
from .replay_buffer import ROUNDING, Flush, Span
from .turn_limit import turn_limit


class Feed:
    def __init__(
        self,
        outer: FallbackRecognizeStream,
        due: OutputDue,
        background: BackgroundTasks,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when words may have become due."""
        self._outer, self._due, self._buffer = outer, due, due.buffer
        self._background, self._on_change = background, on_change
        self._live: list[ProviderStream] = []
        self._tasks: dict[Task, str] = {}
        self._closing: set[Task] = set()
        self._tidy_at = 0.0
        due.on_utterance_end = self._end_utterance
        self.keep(spawn(self._forward(), "input of the STT fallback adapter"))

    def open(
        self, provider: STT[Any], on_event: OnEvent, on_end: OnEnd, *, is_probe: bool = False
    ) -> ProviderStream:
        outer, adapter = self._outer, self._outer._fallback_adapter
        options = dataclasses.replace(
            outer._conn_options,
            max_retry=0 if is_probe else adapter._max_retry_per_stt,
            timeout=adapter._attempt_timeout,
            retry_interval=adapter._retry_interval,
        )
        opened = provider.stream(language=outer._language, conn_options=options)
        stream = ProviderStream(provider, opened, self._buffer, on_event, on_end)
        self.keep(stream.reader)
        if is_probe:
            self._live.append(stream)
        return stream

    def serve(self, stream: ProviderStream) -> None:
        self.go_live(stream)
        self._due.follow(stream)

    def go_live(self, stream: ProviderStream) -> None:
        """Replay what it has not had, and go on with each frame as it comes."""
        if not stream.is_live:
            spans = self._replay_for(stream)
            if stream.sent_until and not self._due.speech.has_vad:  # any of the rest may be speech
                spans = [(stream.sent_until, self._buffer.end)]
            stream.catch_up(spans)
            if not stream.had_replay:
                stream.join_timeline(self._outer)
            if needs_flush(stream.stream) and self._due.awaits_final:
                stream.send(Flush())
        if stream not in self._live:
            self._live.append(stream)

    def send_overdue(self, stream: ProviderStream, until: float) -> None:
        """No later audio, so that it cannot win by being quicker with words that are not late."""
        if not stream.is_live and until > stream.sent_until + ROUNDING:
            silence = limits.FINAL_TAKES + turn_limit(stream.provider, self._due.stt_ends_turns)
            stream.send_alone(self._replay_for(stream), until, silence)

    def stop(self, stream: ProviderStream) -> None:
        if stream in self._live:
            self._live.remove(stream)

    def dismiss(self, stream: ProviderStream) -> None:
        """It closes in the background, since a failed provider's slow close would be dead air."""
        self.stop(stream)
        stream.reader.cancel()
        with guard("leaving an STT"):
            self._due.leave(stream)
            stream.report_usage()
        name = f"close of {stream.provider.label}"
        self._closing.add(closing := spawn(stream.stream.__aexit__(None, None, None), name))
        closing.add_done_callback(self._closing.discard)
        self._background.finish_in_background(closing, name)

    def keep(self, task: Task) -> Task:
        """See that it ends with the adapter's stream."""
        self._tasks[task] = task.get_name()
        task.add_done_callback(self._tasks.pop)
        return task

    async def aclose(self, serving: ProviderStream | None) -> None:
        self._due.on_utterance_end = None
        for task in self._tasks:
            task.cancel()
        try:
            if serving:
                await serving.stream.__aexit__(None, None, None)
        finally:
            await end_tasks(self._tasks)
            await wait_until(self._closing, now() + FAILED_CLOSE_WAIT)

    async def _forward(self) -> None:
        channel: Any = self._outer._input_ch
        async for item in channel:
            if not self._buffer.end and upstream_is_at_least("1.9.0"):
                for stream in self._live:
                    stream.join_timeline(self._outer)  # which may have begun with this frame
            self._push(item)
            if self._buffer.end and channel.empty():
                break
        channel.send_nowait = self._push  # straight through: waking this task costs more per frame
        try:
            await anext(channel, None)  # so this returns only when the input ends
        finally:
            del channel.send_nowait
        self._buffer.input_ended = True
        for stream in self._live:
            stream.end_input()
        self._on_change()
        with guard("ending an STT's input"):
            self._due.note_end_of_input()

    def _push(self, item: Any) -> None:
        self._buffer.push(item)
        for stream in self._live:
            stream.send(item)
        if type(item) is Flush:
            self._due.note_flush()
            self._on_change()
        elif self._buffer.end > self._tidy_at:  # not for each frame, to save time
            self._tidy_at = self._buffer.end + limits.LOOK_BACK
            with guard("trimming an STT's audio"):
                self._due.tidy()

    def _end_utterance(self) -> None:
        for stream in self._live:
            # The session flushes only if the adapter says that it needs it.
            if needs_flush(stream.stream) and not needs_flush(self._outer):
                stream.send(Flush())
        self._on_change()

    def _replay_for(self, stream: ProviderStream) -> list[Span]:
        speech, read, end = self._due.speech, self._due.read_until(), self._buffer.end
        spans = [(read, end)]
        with guard("choosing the audio to replay"):
            spans = speech.spans(read, end)
            if not stream.sent_until:  # a new connection
                stream.repeats = Repeats(speech.reported_text)
        return spans
