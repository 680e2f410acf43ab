"""Defect: an LLM request that is accepted and never answered costs the caller a whole timeout.

Guarantee: a repeatable model that is unusually silent is asked again, and the first to answer
serves. See docs/failover.md. Affects: every supported release.
"""

from __future__ import annotations

import asyncio
import inspect
from typing import Any

from livekit.agents import llm
from livekit.agents.utils import aio

from ..patching import Patch
from ..providers import repeatable
from ..providers.connections import retire_connections
from ..providers.plugins import awaited_by_plugin, has_content
from ..providers.watch import Watch, is_copy, mute, unmute, watch_streams
from ..session import lifecycle

# They overwrite that option with the stream's tools.
_PUT_TOOLS_IN_OPTIONS = ("livekit.plugins.anthropic.", "livekit.plugins.google.llm")


class _ChatWatch(Watch[llm.LLMStream]):
    """The second request is a copy of the stream as it was before it ran: in effect, a retry."""

    kind = "llm"

    def __init__(self, stream: llm.LLMStream, provider: llm.LLM[Any]) -> None:
        self._fields = vars(stream).copy()
        # Once it is sent, the application may change the context, as to take a mask off.
        self._items = [(item, _fields_of(item)) for item in stream._chat_ctx.items]
        super().__init__(stream, provider)
        self._silent_since = self._due_since
        self._awaited: object = None
        self._look_at(self._due_since + self._delay / 2)

    def _on_output(self, output: llm.ChatChunk) -> None:
        type(self._channel).send_nowait(self._channel, output)
        if has_content(output):
            self._pace.note_answer(self._loop.time() - self._due_since)
            self.end()

    def _look(self) -> None:
        # A plugin yields nothing while a model reasons, but its task wakes up as it receives.
        awaited = awaited_by_plugin(self._first)
        if self._awaited is None or awaited is not self._awaited:
            self._awaited, self._silent_since = awaited, self._loop.time() - self._delay / 2
        if self._has_come(self._silent_since + self._delay) and self._is_repeatable():
            self._call_backup()
            self._ask_again(self._request)

    def _is_repeatable(self) -> bool:
        stream = self._stream
        # A wrapper on a step of this stream would lead the copy back to the first request.
        steps = (getattr(type(stream), name, None) for name in vars(stream) if name != "aclose")
        is_wrapped = any(map(callable, steps))
        return not is_wrapped and repeatable.may_ask_twice(
            self._provider, stream._tools, _options_of(stream)
        )

    async def _request(self) -> None:
        copy, held = object.__new__(type(self._stream)), list[llm.ChatChunk]()
        context = llm.ChatContext([item.model_copy(update=was) for item, was in self._items])
        vars(copy).update(self._fields, _chat_ctx=context, _event_ch=type(self._channel)())
        own_channel: aio.Chan[llm.ChatChunk] = copy._event_ch
        task, began = asyncio.current_task(), self._loop.time()

        def hold(chunk: llm.ChatChunk) -> None:
            held.append(chunk)
            if has_content(chunk) and task is self._second:
                self._pace.note_answer(self._loop.time() - began)
                self._take_over()
                unmute(copy)
                vars(own_channel)["send_nowait"] = self._channel.send_nowait
                copy._event_ch = self._channel
                while held:
                    self._channel.send_nowait(held.pop(0))

        vars(own_channel)["send_nowait"] = hold
        is_copy.set(copy, True)
        mute(copy)
        await retire_connections(self._provider)
        await copy._main_task()


def _options_of(stream: llm.LLMStream) -> dict[str, Any]:
    """What its plugin sends beside the context and the stream's tools."""
    options = dict(getattr(stream, "_extra_kwargs", None) or {})
    if request := getattr(stream, "_create_anthropic_stream", None):
        options = dict(inspect.getclosurevars(request).nonlocals["extra"])
    if stream._tools and type(stream).__module__.startswith(_PUT_TOOLS_IN_OPTIONS):
        options.pop("tools", None)
    return options


def _fields_of(item: llm.ChatItem) -> dict[str, Any]:
    fields = vars(item).copy()
    if "content" in fields:
        fields["content"] = fields["content"][:]
    return fields


def plan(patch: Patch) -> None:
    patch.include(lifecycle.plan)
    watch_streams(patch, llm.LLMStream, _ChatWatch)
