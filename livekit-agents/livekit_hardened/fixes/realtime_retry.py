"""Defect: a realtime reply that fails before any output is never asked for again. The caller waits.

Guarantee: the same request is sent once more, within the same speech. Not after output or a tool
call, nor once anyone else has something to say, nor if the application has been told of the error
and may retry by itself. Affects: every supported release.
"""

from __future__ import annotations

import asyncio
import copy
import re
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from livekit.agents import APIError, llm
from livekit.agents.voice import SpeechHandle
from livekit.agents.voice.agent_activity import AgentActivity, _SpeechHandleContextVar

from ..aio.waiting import now, wait_until
from ..patching import Original, Patch, attached
from ..patching.objects import intercepting
from ..runtime.logs import guard, logger
from ..session.filters import application_handles

_T = TypeVar("_T")
_Request = Callable[[], "asyncio.Future[llm.GenerationCreatedEvent]"]

PAUSE = 0.5
"""Time for a fallback adapter to take over instead."""
_FAILURES = (llm.RealtimeError, APIError)
_TIMED_OUT = re.compile("time(d )?out", re.IGNORECASE)  # it has no type of its own
_ON_PURPOSE = re.compile("policy|filter|safety|moderation")


@dataclass
class _Counts:
    errors: int = 0
    vetoes: int = 0
    """What the caller has said, and errors that are not ours to mend."""


_counts = attached("realtime_counts", lambda _: _Counts())


class _Watched(AsyncIterator[_T]):
    """No generator, which would end if a node's read of it timed out."""

    def __init__(self, stream: AsyncIterable[_T]) -> None:
        self._items = aiter(stream)
        self.has_output = self.has_ended = False

    async def __anext__(self) -> _T:
        try:
            item = await anext(self._items)
        except StopAsyncIteration:
            self.has_ended = True
            raise
        self.has_output |= item != ""
        return item


class _Reply:
    def __init__(self, activity: AgentActivity, model: llm.RealtimeSession[Any], ask: _Request):
        self._activity, self._model, self._ask = activity, model, ask
        self._before = copy.copy(_counts(activity))
        self._is_decided = self._may_have_more = False
        self._streams: list[_Watched[Any]] = []
        self._audio: list[_Watched[Any]] = []
        """Unlike the others, these may have no reader."""
        self._deciding = asyncio.Lock()
        self._second: llm.GenerationCreatedEvent | None = None

    def request(self) -> asyncio.Future[llm.GenerationCreatedEvent]:
        first = self._ask()

        def pass_on_cancellation(task: asyncio.Future[Any]) -> None:
            if task.cancelled():
                self._withdraw(first)

        task = asyncio.create_task(self._answer(first))
        task.add_done_callback(pass_on_cancellation)
        return task

    async def _answer(
        self, first: asyncio.Future[llm.GenerationCreatedEvent]
    ) -> llm.GenerationCreatedEvent:
        try:
            event = await first
        except _FAILURES as error:
            # The answer to a request that timed out may yet come, and not every plugin discards it.
            discards = hasattr(getattr(self._model, "_active", self._model), "_discarded_event_ids")
            if (discards or not _TIMED_OUT.search(str(error))) and (second := await self._retry()):
                return second
            raise
        with guard("watching a realtime reply"):
            self.watch(watched := copy.copy(event))
            return watched
        return event

    def watch(self, event: llm.GenerationCreatedEvent) -> None:
        """A reply that fails once it has begun shows as an error event, and streams that end."""
        self._may_have_more = True
        self._streams.append(calls := _Watched(event.function_stream))
        event.message_stream = self._messages(event.message_stream)
        event.function_stream = self._calls(calls)

    async def _messages(
        self, messages: AsyncIterable[llm.MessageGeneration]
    ) -> AsyncIterator[llm.MessageGeneration]:
        async for message in messages:
            self._streams.append(text := _Watched(message.text_stream))
            watched = copy.copy(message)
            watched.text_stream = text
            if isinstance(message.audio_stream, AsyncIterable):  # a test's text model may have none
                self._audio.append(audio := _Watched(message.audio_stream))
                watched.audio_stream = audio
            yield watched
        self._may_have_more = False
        if second := await self._replacement():
            async for message in second.message_stream:
                yield message

    async def _calls(
        self, calls: AsyncIterable[llm.FunctionCall]
    ) -> AsyncIterator[llm.FunctionCall]:
        async for call in calls:
            yield call
        if second := await self._replacement():
            async for call in second.function_stream:
                yield call

    @property
    def _has_output(self) -> bool:
        return any(stream.has_output for stream in (*self._streams, *self._audio))

    async def _replacement(self) -> llm.GenerationCreatedEvent | None:
        """The first stream to end decides for both."""
        async with self._deciding:
            was_decided, self._is_decided = self._is_decided, True
            has_failed = _counts(self._activity).errors > self._before.errors
            if has_failed and not (was_decided or self._has_output):
                self._second = await self._retry()
        return self._second

    async def _retry(self) -> llm.GenerationCreatedEvent | None:
        if (speech := _SpeechHandleContextVar.get(None)) is None:
            return None
        await wait_until([speech._interrupt_fut], now() + PAUSE)
        try:
            if not self._is_owed(speech):
                return None
            logger.warning("a realtime reply failed before any output; asking once more")
            second = self._ask()
            try:
                await wait_until([second, speech._interrupt_fut], first=True)
            finally:
                if speech.interrupted or not second.done():
                    self._withdraw(second)
            return None if speech.interrupted or second.cancelled() else second.result()
        except Exception:
            logger.warning("the realtime reply failed again", exc_info=True)
            return None

    def _is_owed(self, speech: SpeechHandle) -> bool:
        activity, session = self._activity, self._activity.session
        is_unread = self._may_have_more or not all(stream.has_ended for stream in self._streams)
        may_have_acted = self._has_output or is_unread or self._model.tools.provider_tools
        is_vetoed = _counts(activity).vetoes > self._before.vetoes
        is_replaced = activity._speech_q or getattr(self._model, "_swapping", False)
        is_leaving = activity.scheduling_paused or activity._new_turns_blocked or session._closing
        return not (speech.interrupted or may_have_acted or is_vetoed or is_replaced or is_leaving)

    def _withdraw(self, request: asyncio.Future[llm.GenerationCreatedEvent]) -> None:
        request.cancel()
        if request.done() and not request.cancelled() and request.exception() is None:
            with guard("cancelling a realtime reply"):
                self._model.interrupt()


async def _reply_task(
    original: Original, self: AgentActivity, *args: Any, tool_reply: bool = False, **kwargs: Any
) -> None:
    task = asyncio.current_task()

    def request(ask: _Request, model: llm.RealtimeSession[Any]) -> Any:
        # The reply's tools inherit this block, and may ask the model themselves.
        return _Reply(self, model, ask).request() if asyncio.current_task() is task else ask()

    models = [] if tool_reply or self._rt_session is None else [self._rt_session]
    with intercepting(models, "generate_reply", request):
        await original(self, *args, tool_reply=tool_reply, **kwargs)


def _watch_own_reply(
    self: AgentActivity, ev: llm.GenerationCreatedEvent, *_: Any, **__: Any
) -> None:
    """One that the model began itself, at the end of the caller's turn."""
    follows_tool = any(i.type == "function_call_output" for i in self.agent._chat_ctx.items[-1:])
    if (model := self._rt_session) and not (ev.user_initiated or follows_tool):
        _Reply(self, model, model.generate_reply).watch(ev)


def _count_error(self: AgentActivity, error: object, *_: Any, **__: Any) -> None:
    if isinstance(error, llm.RealtimeModelError):
        body = getattr(error.error, "body", None)
        # One that names a request is of no reply under way. If it refuses ours, that raises too.
        _counts(self).errors += not hasattr(body, "event_id")
        emitters = [self.session, self._rt_session]
        is_told = any(application_handles(each, "error") for each in emitters if each)
        if is_told or _ON_PURPOSE.search(str(getattr(body, "code", ""))):
            _counts(self).vetoes += 1


def _count_utterance(self: AgentActivity, *_: Any, **__: Any) -> None:
    _counts(self).vetoes += 1


def plan(patch: Patch) -> None:
    patch.uses(AgentActivity, "_realtime_reply_task", "generate_reply")
    patch.wrap(AgentActivity, "_realtime_reply_task", _reply_task, bare=True)
    patch.before(AgentActivity, "_on_generation_created", _watch_own_reply)
    patch.before(AgentActivity, "_on_error", _count_error)
    for method in ("on_start_of_speech", "_on_input_speech_started"):
        patch.before(AgentActivity, method, _count_utterance)
