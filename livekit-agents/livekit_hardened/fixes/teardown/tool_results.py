"""Keeps the history true for the tools that a close interrupts or cancels."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from livekit.agents import (
    Agent,
    AgentSession,
    FunctionToolsExecutedEvent,
    RunContext,
    ToolError,
    llm,
)
from livekit.agents.voice import SpeechHandle, generation
from livekit.agents.voice.agent import _get_activity_task_info
from livekit.agents.voice.tool_executor import _RunningTask, _RunningTasks, _ToolExecutor

from ...aio.waiting import Task
from ...patching import Patch, upstream_is_at_least
from ...session.call import Call, claim_of
from ...session.tasks import Claim
from .activities import agent_of

UNKNOWN = "The call ended before this tool finished, so its outcome is unknown."
_FINAL = "_final"  # upstream's suffix for the result of a tool that has reported progress
_DROPS_INTERRUPTED_TOOLS = not upstream_is_at_least("1.6.6")


class RunningTool:
    def __init__(self, call: Call, running: _RunningTask) -> None:
        self._call, self._running = call, running
        self._task, self._claim = running.exe_task, claim_of(running.exe_task)
        self._context: RunContext[Any] = running.ctx
        assert self._context._first_update_fut is not None
        self._answer: asyncio.Future[Any] = self._context._first_update_fut
        """What the reply is waiting for: the result, or the first report of progress."""
        self._agent = agent_of(self._task) or call.session._agent
        self._is_recorded = self._was_given_up = False

    def give_up(self) -> None:
        """Let its reply go on with an error, and take it out of reach of upstream's close."""
        if not self._task.done():
            if not self._answer.done():
                self._was_given_up = True
                self._answer.set_exception(ToolError(UNKNOWN))
                self._answer.exception()  # its reply may have gone, and asyncio would log it
            self._running.executor._running_tasks.pop(self._context.function_call.call_id, None)

    def record(self) -> None:
        """Call this once the replies have written what they will."""
        cancelled = self._task.cancelled() or bool(self._claim and self._claim.cancelled)
        if self._is_recorded or not (cancelled or self._task.done()):
            return
        self._is_recorded = True  # a `close` handler may take it out again
        self._record_answer(cancelled)
        if cancelled:
            self._record_final()

    def _record_answer(self, cancelled: bool) -> None:
        call, answer = self._context.function_call, self._answer
        answered = answer.done() and not answer.cancelled()
        error = answer.exception() if answered else None
        result = answer.result() if answered and error is None else None
        # Upstream answers None for a tool that was cancelled.
        if self._was_given_up or (cancelled and result is None and error is None):
            _write_unknown(self._histories(), call)
        elif answered and self._context.speech_handle.interrupted:
            _restore(self._call, self._histories(), call, _output(call, error or result))

    def _record_final(self) -> None:
        """Upstream adds the result of a tool that has reported progress as a second call."""
        first, updates = self._context.function_call, self._context._updates
        if updates and not any(call.call_id == first.call_id + _FINAL for call, _ in updates):
            ids = {"call_id": first.call_id + _FINAL, "id": first.id + _FINAL}
            final = first.model_copy(update={**ids, "created_at": time.time()})
            _write_unknown(self._histories(), final)
            if not self._task.done():
                self._task.add_done_callback(self._withdraw_final)

    def _withdraw_final(self, _: object) -> None:
        """It ignored its cancellation, and may have given its result in the end."""
        first = self._context.function_call
        if any(call.call_id == first.call_id + _FINAL for call, _ in self._context._updates):
            ours = (first.id + _FINAL, f"{first.id}{_FINAL}_output")
            for history in self._histories():
                history.items[:] = [item for item in history.items if item.id not in ours]

    def _histories(self) -> list[llm.ChatContext]:
        return [self._call.session.history, *([self._agent._chat_ctx] if self._agent else [])]


def _output(call: llm.FunctionCall, result: object) -> llm.FunctionCallOutput | None:
    """Older releases give some tools none."""
    error = result if isinstance(result, BaseException) else None
    made = generation.make_tool_output(
        fnc_call=call, output=None if error else result, exception=error
    )
    if (output := made.fnc_call_out) is not None:
        output.id, output.created_at = f"{call.id}_output", call.created_at  # next to its call
    return output


def _write_unknown(histories: list[llm.ChatContext], call: llm.FunctionCall) -> None:
    if output := _output(call, ToolError(UNKNOWN)):
        for history in histories:  # if the call is not there, the application may have removed it
            _insert(history, call.model_copy(update={"arguments": "{}"}), output)


def _restore(
    call: Call,
    histories: list[llm.ChatContext],
    asked: llm.FunctionCall,
    output: llm.FunctionCallOutput | None,
) -> None:
    """Record a result that upstream has dropped. The event comes first: a handler may mask it."""
    if output is None or output.type in _items_of(histories[0], asked):
        return
    if announced := _announced(call.session, asked):
        if not _DROPS_INTERRUPTED_TOOLS:  # so upstream wrote it, and the application removed it
            return
        asked, output = announced
    else:
        event = FunctionToolsExecutedEvent(function_calls=[asked], function_call_outputs=[output])
        call.session.emit("function_tools_executed", event)
    if output is not None:
        for history in histories:
            _insert(history, asked, output)


def _announced(
    session: AgentSession[Any], asked: llm.FunctionCall
) -> tuple[llm.FunctionCall, llm.FunctionCallOutput | None] | None:
    """The call and its result as the handlers left them, if upstream has sent that event."""
    events = (e for e in session._recorded_events if isinstance(e, FunctionToolsExecutedEvent))
    return next((p for e in events for p in e.zipped() if p[0].call_id == asked.call_id), None)


def _insert(
    history: llm.ChatContext, call: llm.FunctionCall, output: llm.FunctionCallOutput
) -> None:
    found = _items_of(history, call)
    if "function_call" not in found:
        history.insert(call)
    if isinstance(old := found.get("function_call_output"), llm.FunctionCallOutput):
        # In place, since the session's recorded events hold the same item.
        old.output, old.is_error = output.output, output.is_error
    else:
        history.insert(output)


def _items_of(history: llm.ChatContext, call: llm.FunctionCall) -> dict[str, llm.ChatItem]:
    items = (item for item in history.items if getattr(item, "call_id", None) == call.call_id)
    return {item.type: item for item in items}


@dataclass
class _Seen:
    tools: dict[Task, RunningTool] = field(default_factory=dict)
    replies: list[tuple[Agent, SpeechHandle]] = field(default_factory=list)


def _running(call: Call) -> Iterator[tuple[_RunningTask, Claim[Call]]]:
    for running in _RunningTasks.get(call.session, {}).values():
        claim = claim_of(running.exe_task)
        if claim and claim.call is call and not running.exe_task.done():
            yield running, claim


def note_running_tools(call: Call) -> list[RunningTool]:
    """Returns every tool that this close has seen running."""
    tools = call.part(_Seen).tools
    for running, _ in _running(call):
        if running.exe_task not in tools:
            tools[running.exe_task] = RunningTool(call, running)
    return list(tools.values())


def to_be_cancelled(call: Call) -> list[Task]:
    """The cancellable tools in the background, which upstream's close ends in its turn."""
    return [
        running.exe_task
        for running, claim in _running(call)
        if running.allow_cancellation and running.ctx._updates and not claim.cancelled
    ]


def note_close_begins(call: Call) -> None:
    with call.guard("listing the tools"):
        note_running_tools(call)
        for activity in call.open_activities() if _DROPS_INTERRUPTED_TOOLS else ():
            infos = filter(None, map(_get_activity_task_info, activity._speech_tasks))
            speeches = filter(None, (info.speech_handle for info in infos))
            call.part(_Seen).replies.extend((activity.agent, speech) for speech in speeches)


def record_tools(call: Call) -> None:
    with call.guard("recording the tools' results"):
        for tool in note_running_tools(call):
            tool.record()
        while replies := call.part(_Seen).replies:
            _record_returned(call, *replies.pop())


def _record_returned(call: Call, agent: Agent, speech: SpeechHandle) -> None:
    """The tools that had returned before the close began, while their reply still played."""
    calls = {i.call_id: i for i in speech.chat_items if isinstance(i, llm.FunctionCall)}
    for output in (i for i in speech.chat_items if isinstance(i, llm.FunctionCallOutput)):
        if asked := calls.get(output.call_id):
            _restore(call, [call.session.history, agent._chat_ctx], asked, output)


def plan(patch: Patch) -> None:
    patch.uses(_ToolExecutor, "execute", _FINAL, "_attach_executor", "_updates")
