"""The replies that a test has scripted, shared by every model of the call."""

from __future__ import annotations

import asyncio
import inspect
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from livekit.agents import llm
from livekit.agents.voice import SpeechHandle
from livekit.agents.voice.agent_activity import _AgentActivityContextVar, _SpeechHandleContextVar

from ..llm import LLMStream, ToolCall
from .problems import Problem, choices

Parts = str | ToolCall | Sequence[str | ToolCall]
Reply = Parts | Callable[[llm.ChatContext], Parts]

# Without it, no hang-up could fall between a request and its reply.
THINKING_SECONDS = 0.2
_REMEMBERED = 16

_ticks = itertools.count()


class _Question:
    """One context, as it stood when it was first sent. A retry, backup or probe sends it again."""

    def __init__(self, chat_ctx: llm.ChatContext) -> None:
        self.chat_ctx, self.content = chat_ctx, _content_of(chat_ctx)
        self.first_asked = next(_ticks)


class Request:
    """One stream from a model, through all its attempts."""

    def __init__(self, question: _Question, *, is_stale: bool) -> None:
        self.question, self.is_stale = question, is_stale
        self.answer: _Answer | None = None

    def note_end(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception() is None:
            self.note_delivery()

    def note_delivery(self) -> None:
        if self.answer is not None:
            self.answer.delivered = min(self.answer.delivered, next(_ticks))


class _Answer:
    def __init__(self, question: _Question, parts: list[str | ToolCall]) -> None:
        self.content, self.parts = question.content, parts
        self.delivered = math.inf

    def is_for(self, question: _Question) -> bool:
        """The same thing, asked only after this has been delivered, is a new question."""
        return question.first_asked < self.delivered and question.content == self.content


class _Guess(NamedTuple):
    """The answer to a pre-emptive request. It uses up its reply only if the turn adopts it."""

    answer: _Answer
    speech: SpeechHandle
    is_scripted: bool
    mistakes: list[Problem]
    withdraw: Callable[[], None]


class Model:
    def __init__(self, stock_reply: str, report: Callable[[Problem], None]) -> None:
        self.opened_by_application: list[tuple[LLMStream, str]] = []
        self._replies: deque[Reply] = deque()
        self._stock_reply, self._report = stock_reply, report
        self._answers: deque[_Answer] = deque(maxlen=_REMEMBERED)
        self._questions: deque[_Question] = deque(maxlen=_REMEMBERED)
        self._step_began = -1
        self._guess: _Guess | None = None

    @property
    def unasked(self) -> list[Reply]:
        self._settle_guess()
        return list(self._replies)

    def script(self, replies: Sequence[Reply]) -> None:
        for reply in replies:
            if not callable(reply):
                _parts_of(reply)
        self._settle_guess()
        self._replies += replies
        self._step_began = next(_ticks)

    def request(self, chat_ctx: llm.ChatContext) -> Request:
        question = _Question(chat_ctx)
        for earlier in self._questions:
            if earlier.chat_ctx is chat_ctx and earlier.content == question.content:
                return Request(earlier, is_stale=earlier.first_asked < self._step_began)
        self._questions.append(question)
        return Request(question, is_stale=False)

    async def answer(self, request: Request, tools: Sequence[llm.Tool]) -> list[str | ToolCall]:
        self._settle_guess()
        earlier = (answer for answer in reversed(self._answers) if answer.is_for(request.question))
        request.answer = next(earlier, None) or self._next(request, tools)
        await asyncio.sleep(THINKING_SECONDS)
        return request.answer.parts

    def openers_of(self, name: str) -> list[str]:
        """Where the application opened the streams of that model which are still open."""
        streams = [(s, place) for s, place in self.opened_by_application if s._handle._open]
        return sorted({place for stream, place in streams if stream._provider.label == name})

    def note_unasked(self, why: str = "") -> None:
        if replies := ", ".join(map(repr, self.unasked)):
            self.drop_unasked()
            self._report(Problem("script", f"the model was never asked for {replies}{why}"))

    def drop_unasked(self) -> None:
        self._settle_guess()
        self._replies.clear()
        self._guess = None

    def _next(self, request: Request, tools: Sequence[llm.Tool]) -> _Answer:
        speech, question = _SpeechHandleContextVar.get(None), request.question
        is_discarded = speech is not None and speech.interrupted and not speech.scheduled
        if request.is_stale or is_discarded:  # a health probe, whose answer nobody hears
            return _Answer(question, [self._stock_reply])
        if self._guess is not None and self._guess.is_scripted:
            # Such as a guardrail's request in a hook. The script has that one first.
            self._guess.withdraw()
            self._forget_guess()
        parts, mistakes = self._read(question.chat_ctx, tools)
        self._answers.append(answer := _Answer(question, parts))
        is_scripted = bool(self._replies)
        if speech is None or speech.scheduled:
            self._use_up(is_scripted, mistakes)
        else:
            withdraw = _AgentActivityContextVar.get()._cancel_preemptive_generation
            self._guess = _Guess(answer, speech, is_scripted, mistakes, withdraw)
        return answer

    def _read(
        self, chat_ctx: llm.ChatContext, tools: Sequence[llm.Tool]
    ) -> tuple[list[str | ToolCall], list[Problem]]:
        """The next reply, and what is wrong with it."""
        reply = self._replies[0] if self._replies else self._stock_reply
        try:
            parts = _parts_of(reply(chat_ctx) if callable(reply) else reply)
        except Exception as error:  # upstream would only log it
            mistake = Problem("script", f"a reply function raised {error!r}", error)
            return [self._stock_reply], [mistake]
        texts = [_mistake_in(part, tools) for part in parts if isinstance(part, ToolCall)]
        return parts, [Problem("script", text) for text in texts if text]

    def _use_up(self, is_scripted: bool, mistakes: list[Problem]) -> None:
        if is_scripted:
            self._replies.popleft()
        for mistake in mistakes:
            self._report(mistake)

    def _settle_guess(self) -> None:
        if (guess := self._guess) is None:
            return
        if guess.speech.scheduled:
            self._guess = None
            self._use_up(guess.is_scripted, guess.mistakes)
        elif guess.speech.interrupted:
            self._forget_guess()

    def _forget_guess(self) -> None:
        """Its reply is still first in the script, so the same question must take it from there."""
        if self._guess is not None:
            self._guess.answer.delivered, self._guess = -math.inf, None


def _content_of(chat_ctx: llm.ChatContext) -> list[object]:
    """Without the ids, which differ between two askings of one question."""
    fields = ("type", "role", "text_content", "call_id")
    return [[getattr(item, field, None) for field in fields] for item in chat_ctx.items]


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
