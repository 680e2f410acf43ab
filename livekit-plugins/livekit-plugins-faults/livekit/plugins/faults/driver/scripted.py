"""The stand-ins: this plugin's providers, on the call's script and with a real one's limits."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from livekit import rtc
from livekit.agents import (
    DEFAULT_API_CONNECT_OPTIONS,
    APIConnectOptions,
    APIError,
    llm,
    stt,
    utils,
)

from ..audio import speech
from ..llm import LLM, LLMStream, ToolCall
from ..realtime import RealtimeModel, RealtimeSession
from ..stt import STT, STTStream
from ..tts import TTS, TTSChunkedStream, TTSStream
from ..vad import VAD
from . import wire
from .constructors import check_arguments
from .model import Model, Request

_request = contextvars.ContextVar[Request]("request")


class StandIn:
    kind: str
    _replaces: type = object
    _model_name = "unknown"
    _script: Model
    _on_failure: Callable[[], None]

    @property
    def model(self) -> str:
        return self._model_name

    def __getattr__(self, name: str) -> Any:
        """A method that only the real class has, such as `update_options`, does nothing."""
        method = None if name.startswith("_") else getattr(self._replaces, name, None)
        if not inspect.isfunction(method):
            raise AttributeError(f"the stand-in for {self._replaces.__name__} has no {name!r}")
        is_static = isinstance(inspect.getattr_static(self._replaces, name), staticmethod)

        def do_nothing(*args: Any, **kwargs: Any) -> Any:
            check_arguments(method, args if is_static else (self, *args), kwargs)
            return asyncio.sleep(0) if inspect.iscoroutinefunction(method) else None

        return do_nothing


class ScriptedLLM(StandIn, LLM):
    kind = "llm"

    def chat(
        self, *, conn_options: APIConnectOptions = DEFAULT_API_CONNECT_OPTIONS, **options: Any
    ) -> LLMStream:
        request = self._script.request(options["chat_ctx"])
        with wire.timeout(conn_options.timeout), wire.setting(_request, request):
            stream = super().chat(conn_options=conn_options, **options)
        stream._task.add_done_callback(request.note_end)
        caller = sys._getframe(1)
        if not caller.f_globals["__name__"].startswith("livekit"):
            place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            self._script.opened_by_application.append((stream, place))
        return stream

    async def _answer(
        self, chat_ctx: llm.ChatContext, tools: Sequence[llm.Tool]
    ) -> Sequence[str | ToolCall]:
        return await self._script.answer(_request.get(), tools)


class ScriptedSTT(StandIn, STT):
    kind = "stt"

    async def _recognize_impl(self, buffer: utils.AudioBuffer, **options: Any) -> stt.SpeechEvent:
        with wire.timeout(options.get("conn_options", DEFAULT_API_CONNECT_OPTIONS).timeout):
            return await super()._recognize_impl(buffer)

    def stream(
        self, *, conn_options: APIConnectOptions = DEFAULT_API_CONNECT_OPTIONS, **_: Any
    ) -> STTStream:
        with wire.timeout(conn_options.timeout):
            return super().stream(conn_options=conn_options)


class ScriptedVAD(StandIn, VAD):
    kind = "vad"


class ScriptedTTS(StandIn, TTS):
    kind = "tts"

    def synthesize(
        self, text: str, *, conn_options: APIConnectOptions = DEFAULT_API_CONNECT_OPTIONS
    ) -> TTSChunkedStream:
        with wire.timeout(conn_options.timeout):
            return super().synthesize(text, conn_options=conn_options)

    def stream(self, *, conn_options: APIConnectOptions = DEFAULT_API_CONNECT_OPTIONS) -> TTSStream:
        with wire.timeout(conn_options.timeout):
            return super().stream(conn_options=conn_options)

    def _sound(self, word: str) -> rtc.AudioFrame:
        """The samples spell the word, so the caller's speaker can tell what really played."""
        spelt = (self.sample_rate, self.num_channels) == (24000, 1)
        return speech(word) if spelt else super()._sound(word)


class ScriptedRealtimeModel(StandIn, RealtimeModel):
    kind = "realtime"

    def session(self, **_: Any) -> RealtimeSession:
        self._faults.passes(f"{self.label}.open")
        self.sessions.append(session := _RealtimeSession(self))
        return session

    async def _answer(
        self, chat_ctx: llm.ChatContext, tools: Sequence[llm.Tool]
    ) -> Sequence[str | ToolCall]:
        parts = await self._script.answer(request := self._script.request(chat_ctx), tools)
        request.note_delivery()
        return parts


class _RealtimeSession(RealtimeSession):
    """A real one raises only `RealtimeError`, and a reply that it loses just ends."""

    _model: ScriptedRealtimeModel

    async def update_chat_ctx(self, chat_ctx: llm.ChatContext) -> None:
        try:
            await super().update_chat_ctx(chat_ctx)
        except APIError as error:
            raise llm.RealtimeError(error.message) from error

    async def _reply(self) -> llm.GenerationCreatedEvent:
        try:
            return await super()._reply()
        except APIError as error:
            self._model._on_failure()
            raise llm.RealtimeError(error.message) from error

    async def _speak(self, text: str) -> AsyncIterator[rtc.AudioFrame]:
        try:
            for word in text.split():
                yield speech(word)
                await self._handle.at("frame")
        except APIError as error:
            label = self._model.label
            self.emit(
                "error",
                llm.RealtimeModelError(
                    timestamp=time.time(), label=label, error=error, recoverable=True
                ),
            )
