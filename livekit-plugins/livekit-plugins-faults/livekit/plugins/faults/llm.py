"""A language model that gives scripted replies."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from livekit.agents import DEFAULT_API_CONNECT_OPTIONS, APIConnectOptions, llm, utils

from .script import Faults, Handle


@dataclass(frozen=True)
class ToolCall:
    """A reply that calls the tool `name`."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


DEFAULT_REPLY = "All right then."


class LLM(llm.LLM[Any]):
    """Gives `replies` in order, a word per chunk, and then a stock phrase.

    Points: `request`, `chunk` (after each), `disconnect` and `close`; and `open`, which cannot
    wait.
    """

    def __init__(
        self, faults: Faults, replies: Iterable[str | ToolCall] = (), *, name: str = "llm"
    ) -> None:
        super().__init__()
        self._faults, self._label, self._replies = faults, name, iter(replies)

    def chat(
        self,
        *,
        chat_ctx: llm.ChatContext,
        tools: list[llm.Tool] | None = None,
        conn_options: APIConnectOptions = DEFAULT_API_CONNECT_OPTIONS,
        **_: Any,
    ) -> LLMStream:
        self._faults.passes(f"{self.label}.open")
        return LLMStream(self, chat_ctx, tools or [], conn_options)

    async def _answer(
        self, chat_ctx: llm.ChatContext, tools: Sequence[llm.Tool]
    ) -> Sequence[str | ToolCall]:
        return [next(self._replies, DEFAULT_REPLY)]


class LLMStream(llm.LLMStream):
    def __init__(
        self,
        provider: LLM,
        chat_ctx: llm.ChatContext,
        tools: list[llm.Tool],
        conn_options: APIConnectOptions,
    ) -> None:
        self._handle = Handle(provider._faults, provider.label)
        self._provider = provider
        super().__init__(provider, chat_ctx=chat_ctx, tools=tools, conn_options=conn_options)

    async def _run(self) -> None:
        await self._handle.at("request")
        request_id = utils.shortuuid()
        try:
            parts = await self._provider._answer(self.chat_ctx, self.tools)
            for delta in [delta for part in parts for delta in _deltas(part)]:
                self._event_ch.send_nowait(llm.ChatChunk(id=request_id, delta=delta))
                await self._handle.at("chunk")
        finally:
            await self._handle.at("disconnect")

    async def aclose(self) -> None:
        await self._handle.close(super().aclose)


def _deltas(reply: str | ToolCall) -> list[llm.ChoiceDelta]:
    if isinstance(reply, str):
        return [llm.ChoiceDelta(role="assistant", content=w) for w in re.findall(r"\s*\S+", reply)]
    call = llm.FunctionToolCall(
        name=reply.name, arguments=json.dumps(dict(reply.arguments)), call_id=utils.shortuuid()
    )
    return [llm.ChoiceDelta(role="assistant", tool_calls=[call])]
