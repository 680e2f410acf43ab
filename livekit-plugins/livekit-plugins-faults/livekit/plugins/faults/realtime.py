"""A realtime model that gives scripted replies."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Literal, TypeVar

from livekit import rtc
from livekit.agents import APIConnectionError, llm, utils

from .audio import tone, words_in
from .llm import DEFAULT_REPLY, ToolCall
from .script import Faults, Handle

_T = TypeVar("_T")


class RealtimeModel(llm.RealtimeModel):
    """Gives `replies` in order, with 0.1 s of tone per word, and then a stock phrase.

    Points: `update` (instructions, context or tools), `reply`, `frame` (after each) and `close`;
    and `open` and `interrupt`, which cannot wait.
    """

    def __init__(
        self, faults: Faults, replies: Iterable[str | ToolCall] = (), *, name: str = "realtime"
    ) -> None:
        super().__init__(
            capabilities=llm.RealtimeCapabilities(
                message_truncation=False,
                turn_detection=False,
                user_transcription=True,
                auto_tool_reply_generation=False,
                audio_output=True,
                manual_function_calls=True,
                mutable_chat_context=True,
                mutable_instructions=True,
                mutable_tools=True,
            )
        )
        self.sessions: list[RealtimeSession] = []
        """The sessions that are open now."""
        self._faults, self._label, self._replies = faults, name, iter(replies)

    def session(self, **_: Any) -> RealtimeSession:
        self._faults.passes(f"{self.label}.open")
        self.sessions.append(session := RealtimeSession(self))
        return session

    def disconnect(self) -> None:
        """Every open session reports an unrecoverable error."""
        for session in list(self.sessions):
            error = llm.RealtimeModelError(
                timestamp=time.time(),
                label=self.label,
                error=APIConnectionError("scripted disconnection"),
                recoverable=False,
            )
            session.emit("error", error)

    async def aclose(self) -> None:
        """The model itself holds nothing."""

    async def _answer(
        self, chat_ctx: llm.ChatContext, tools: Sequence[llm.Tool]
    ) -> Sequence[str | ToolCall]:
        return [next(self._replies, DEFAULT_REPLY)]


class RealtimeSession(llm.RealtimeSession[Any]):
    def __init__(self, model: RealtimeModel) -> None:
        super().__init__(model)
        self._model, self._handle = model, Handle(model._faults, model.label)
        self._chat_ctx, self._tools = llm.ChatContext.empty(), llm.ToolContext.empty()
        self.instructions = ""
        self._replying: set[asyncio.Task[llm.GenerationCreatedEvent]] = set()

    @property
    def chat_ctx(self) -> llm.ChatContext:
        return self._chat_ctx

    @property
    def tools(self) -> llm.ToolContext:
        return self._tools

    async def update_instructions(self, instructions: str) -> None:
        await self._handle.at("update")
        self.instructions = instructions

    async def update_chat_ctx(self, chat_ctx: llm.ChatContext) -> None:
        await self._handle.at("update")
        self._chat_ctx = chat_ctx.copy()

    async def update_tools(self, tools: list[llm.Tool]) -> None:
        await self._handle.at("update")
        self._tools = llm.ToolContext(tools)

    def push_audio(self, frame: rtc.AudioFrame) -> None:
        if words := words_in(frame):
            item = self._chat_ctx.add_message(role="user", content=words)
            heard = llm.InputTranscriptionCompleted(item.id, words, is_final=True)
            self.emit("input_audio_transcription_completed", heard)

    def generate_reply(self, **_: Any) -> asyncio.Future[llm.GenerationCreatedEvent]:
        task = asyncio.create_task(self._reply())
        self._replying.add(task)
        task.add_done_callback(self._replying.discard)
        return task

    async def _reply(self) -> llm.GenerationCreatedEvent:
        await self._handle.at("reply")
        messages, calls = [], []
        for reply in await self._model._answer(self._chat_ctx.copy(), self._tools.flatten()):
            if isinstance(reply, str):
                modalities: asyncio.Future[list[Literal["text", "audio"]]] = asyncio.Future()
                modalities.set_result(["text", "audio"])
                item = self._chat_ctx.add_message(role="assistant", content=reply)
                messages.append(
                    llm.MessageGeneration(item.id, _stream([reply]), self._speak(reply), modalities)
                )
            else:
                arguments = json.dumps(dict(reply.arguments))
                calls.append(
                    llm.FunctionCall(
                        call_id=utils.shortuuid(), name=reply.name, arguments=arguments
                    )
                )
        return llm.GenerationCreatedEvent(_stream(messages), _stream(calls), user_initiated=True)

    async def _speak(self, text: str) -> AsyncIterator[rtc.AudioFrame]:
        for _ in text.split():
            yield tone()
            await self._handle.at("frame")

    def interrupt(self) -> None:
        self._handle.passes("interrupt")

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        """Scripted replies do not depend on these."""

    update_options = push_video = commit_audio = clear_audio = truncate = _ignore

    async def aclose(self) -> None:
        await self._handle.close(lambda: utils.aio.cancel_and_wait(*self._replying))
        if self in self._model.sessions:
            self._model.sessions.remove(self)


async def _stream(items: list[_T]) -> AsyncIterator[_T]:
    for item in items:
        yield item
