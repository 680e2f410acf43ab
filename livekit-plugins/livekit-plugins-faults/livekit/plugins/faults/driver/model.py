"""The replies that a test has scripted, shared by every model of the call."""

from __future__ import annotations

import asyncio
import inspect
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from livekit.agents import llm

from ..llm import LLMStream, ToolCall
from .problems import Problem, choices

Parts = str | ToolCall | Sequence[str | ToolCall]
Reply = Parts | Callable[[llm.ChatContext], Parts]

# Without it, no hang-up could fall between a request and its reply.
THINKING_SECONDS = 0.2
_REMEMBERED = 16


class _Answered(NamedTuple):
    chat_ctx: llm.ChatContext
    length: int
    parts: list[str | ToolCall]


class Model:
    def __init__(self, stock_reply: str, report: Callable[[Problem], None]) -> None:
        self.unasked: deque[Reply] = deque()
        self.opened_by_application: list[tuple[LLMStream, str]] = []
        self._stock_reply, self._report = stock_reply, report
        self._answered: deque[_Answered] = deque(maxlen=_REMEMBERED)

    def script(self, replies: Sequence[Reply]) -> None:
        for reply in replies:
            if not callable(reply):
                _parts_of(reply)
        self.unasked += replies

    async def answer(
        self, chat_ctx: llm.ChatContext, tools: Sequence[llm.Tool]
    ) -> list[str | ToolCall]:
        parts = self._choose(chat_ctx, tools)
        await asyncio.sleep(THINKING_SECONDS)
        return parts

    def openers_of(self, name: str) -> list[str]:
        """Where the application opened the streams of that model which are still open."""
        streams = [(s, place) for s, place in self.opened_by_application if s._handle._open]
        return sorted({place for stream, place in streams if stream._provider.label == name})

    def note_unasked(self, why: str = "") -> None:
        if self.unasked:
            replies = ", ".join(map(repr, self.unasked))
            self.unasked.clear()
            self._report(Problem("script", f"the model was never asked for {replies}{why}"))

    def _choose(self, chat_ctx: llm.ChatContext, tools: Sequence[llm.Tool]) -> list[str | ToolCall]:
        # A retry, a backup or a health probe repeats a request, and must not use up a reply.
        for earlier in self._answered:
            if earlier.chat_ctx is chat_ctx and earlier.length == len(chat_ctx.items):
                return earlier.parts
        parts = self._next(chat_ctx)
        self._answered.append(_Answered(chat_ctx, len(chat_ctx.items), parts))
        for part in parts:
            if isinstance(part, ToolCall) and (mistake := _mistake_in(part, tools)):
                self._report(Problem("script", mistake))
        return parts

    def _next(self, chat_ctx: llm.ChatContext) -> list[str | ToolCall]:
        reply = self.unasked.popleft() if self.unasked else self._stock_reply
        try:
            return _parts_of(reply(chat_ctx) if callable(reply) else reply)
        except Exception as error:  # upstream would only log it
            self._report(Problem("script", f"a reply function raised {error!r}", error))
            return [self._stock_reply]


def _parts_of(reply: Parts) -> list[str | ToolCall]:
    parts: list[Any] = list(reply) if isinstance(reply, (list, tuple)) else [reply]
    if not all(isinstance(part, (str, ToolCall)) for part in parts):
        raise TypeError(f"a reply is text, a ToolCall, a list of those or a function: {reply!r}")
    return parts


def _mistake_in(call: ToolCall, tools: Sequence[llm.Tool]) -> str | None:
    offered = llm.ToolContext(list(tools)).function_tools
    if (tool := offered.get(call.name)) is None:
        return f"the model was offered no tool {call.name!r}; {choices(call.name, offered)}"
    if isinstance(tool, llm.FunctionTool):
        known = list(llm.utils.function_arguments_to_pydantic_model(tool).model_fields)
        accepted = {*known, *inspect.signature(tool).parameters}
    else:
        schema = tool.info.raw_schema.get("parameters", {})
        if not (known := list(schema.get("properties", ()))) or schema.get("additionalProperties"):
            return None
        accepted = set(known)
    # Upstream drops an argument that it does not know, so a default would hide the slip.
    for name in call.arguments:
        if name not in accepted:
            return f"tool {call.name!r} has no argument {name!r}; {choices(name, known)}"
    return None
