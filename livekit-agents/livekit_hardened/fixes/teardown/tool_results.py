"""Keeps the history true for the tools that a close cancels, or stops waiting for."""

from __future__ import annotations

import asyncio
from typing import Any

from livekit.agents import (
    Agent,
    AgentSession,
    FunctionToolsExecutedEvent,
    RunContext,
    ToolError,
    llm,
)
from livekit.agents.voice import generation
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.tool_executor import _RunningTask, _RunningTasks, _ToolExecutor

from ...aio import waits
from ...call.call import Call
from ...call.tasks import claim_of
from ...patching import Patch, attached
from ...seams import upstream_is_at_least
from .activities import agent_of
from .steps import contained

UNKNOWN = "The call ended before this tool finished, so its outcome is unknown."
_FINAL = "_final"  # upstream's suffix for the result of a tool that has reported progress
_DROPS_INTERRUPTED_TOOLS = not upstream_is_at_least("1.6.6")


class RunningTool:
    def __init__(self, call: Call, running: _RunningTask) -> None:
        self._call, self._running = call, running
        self.task, self.cancellable = running.exe_task, running.allow_cancellation
        self._claim = claim_of(self.task)
        self._context: RunContext[Any] = running.ctx
        assert self._context._first_update_fut is not None
        self._answer: asyncio.Future[Any] = self._context._first_update_fut
        """What the reply is waiting for: the result, or the first report of progress."""
        self._answered_in_time = self._answer.done()
        self._agent = agent_of(self.task) or call.session._agent
        self._given_up = self._recording = False

    @property
    def in_background(self) -> bool:
        return self._answered_in_time

    def stop_waiting(self) -> None:
        """Let its reply go on with an error, and take it out of reach of upstream's close."""
        if not self.task.done():
            self._given_up = True
            self._answered_in_time = self._answer.done()
            waits.interrupt_waiters(self._answer, ToolError(UNKNOWN))
            self._running.executor._running_tasks.pop(self._context.function_call.call_id, None)

    def start_recording(self) -> None:
        """Call this once the replies have written what they will."""
        if not self._recording:
            self._recording = True
            self._record()
            for future in (self._answer, self.task):
                if not future.done():
                    future.add_done_callback(self._record)
            if self._given_up and not self._answered_in_time:
                self._answer.add_done_callback(self._announce)

    def _announce(self, _: object) -> None:
        """Handlers have had the error, and would otherwise never learn of the real result."""
        with contained(self._call, "announcing a tool's result"):
            call, session = self._context.function_call, self._call.session
            if (outputs := self._outputs()) and outputs[0].output != UNKNOWN:
                event = FunctionToolsExecutedEvent(
                    function_calls=[call], function_call_outputs=[outputs[0]]
                )
                session.emit("function_tools_executed", event)

    def _record(self, _: object = None) -> None:
        with contained(self._call, "recording a tool's result"):
            cancelled = self.task.cancelled() or bool(self._claim and self._claim.cancelled)
            if self._given_up or cancelled:
                self._record_answer(cancelled)
                self._record_final(cancelled)
            elif _DROPS_INTERRUPTED_TOOLS and self.task.done() and not self._outputs():
                self._record_answer(cancelled)

    def _outputs(self) -> list[llm.FunctionCallOutput]:
        wanted, items = self._context.function_call.call_id, self._call.session.history.items
        outputs = (item for item in items if isinstance(item, llm.FunctionCallOutput))
        return [output for output in outputs if output.call_id == wanted]

    def _record_answer(self, cancelled: bool) -> None:
        if self._answered_in_time:
            return
        result = error = None
        if self._answer.done() and not self._answer.cancelled():
            error = self._answer.exception()
            result = None if error else self._answer.result()
            # Upstream answers None for a tool that was cancelled.
            known = error is not None or result is not None or not cancelled
        else:
            known = False
        self._write(self._context.function_call, result, error if known else ToolError(UNKNOWN))

    def _record_final(self, cancelled: bool) -> None:
        """Upstream adds the result of a tool that has reported progress as a second call."""
        if not self._context._updates:
            return
        first = self._context.function_call
        final = first.model_copy(
            update={"call_id": first.call_id + _FINAL, "id": first.id + _FINAL}
        )
        reported = any(call.call_id == final.call_id for call, _ in self._context._updates)
        if not reported:
            unknown = cancelled or not self.task.done()
            self._write(final, None, ToolError(UNKNOWN) if unknown else None)
            return
        for history in self._all_histories():
            ours = (final.id, f"{final.id}_output")
            history.items[:] = [item for item in history.items if item.id not in ours]

    def _write(self, call: llm.FunctionCall, result: object, error: BaseException | None) -> None:
        made = generation.make_tool_output(fnc_call=call, output=result, exception=error)
        output = made.fnc_call_out or llm.FunctionCallOutput(  # older releases give none for None
            call_id=call.call_id, name=call.name, output="", is_error=False
        )
        output.id = f"{call.id}_output"
        for history in self._all_histories():
            found = {item.type: item for item in history.items if _call_id(item) == call.call_id}
            if "function_call" not in found:
                history.insert(call)
            if isinstance(old := found.get("function_call_output"), llm.FunctionCallOutput):
                # In place, since the session's recorded events hold the same item.
                old.output, old.is_error = output.output, output.is_error
            else:
                history.insert(output)

    def _all_histories(self) -> list[llm.ChatContext]:
        return [self._call.session.history, *([self._agent._chat_ctx] if self._agent else [])]


def _call_id(item: llm.ChatItem) -> str | None:
    return item.call_id if isinstance(item, (llm.FunctionCall, llm.FunctionCallOutput)) else None


_noted = attached("tools", lambda _: dict[asyncio.Task[Any], RunningTool]())


def note_running_tools(call: Call) -> list[RunningTool]:
    """Returns every tool that this close has seen running."""
    tools = _noted(call)
    for running in _RunningTasks.get(call.session, {}).values():
        claim = claim_of(running.exe_task)
        is_new = running.exe_task not in tools and not running.exe_task.done()
        if is_new and claim and claim.call is call:
            tools[running.exe_task] = RunningTool(call, running)
    return list(tools.values())


def note_close_begins(call: Call) -> None:
    if _DROPS_INTERRUPTED_TOOLS:  # even those that finish in time
        with contained(call, "listing the tools"):
            note_running_tools(call)


def record_tools(call: Call) -> None:
    with contained(call, "listing the tools"):
        for tool in note_running_tools(call):
            tool.start_recording()


def plan(patch: Patch) -> None:
    patch.require(_RunningTask, "ctx", "exe_task", "executor", "allow_cancellation")
    patch.require(_ToolExecutor, "_running_tasks")
    patch.uses(_ToolExecutor, "execute", _FINAL, "_attach_executor", "_updates")
    patch.require(RunContext, "_first_update_fut", "_updates", "function_call")
    patch.require(AgentSession, "_agent", "history")
    patch.require(Agent, "_chat_ctx")
    patch.require(AgentActivity, "_tool_executor")
    patch.calls(generation, "make_tool_output", fnc_call=..., output=..., exception=...)
    patch.require(generation.ToolExecutionOutput, "fnc_call_out")
