"""Defect: some tool calls are dropped, and the model is never told: two handoffs in one reply, a
call under `tool_choice="none"`, and the calls of a realtime reply that is interrupted. Before 1.7.0
so is an invalid result, and before 1.8.3 a handoff if another tool finishes after it.

Guarantee: each gets a true output, and a caller who is owed a reply gets one. No tool runs in a
reply that stock would not have asked for. Affects: every supported release.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any

from livekit.agents import AgentSession, ToolError, llm
from livekit.agents.voice import SpeechHandle, generation
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.generation import ToolExecutionOutput, _ToolOutput

from ..patching import Original, Patch, Slot, upstream_is_at_least
from ..runtime.logs import guard, log_own_error, logger
from ..session import lifecycle
from ..session.call import Call

NOT_ALLOWED = "This tool did not run: no tool may be called in this reply. Answer without tools."
TWO_HANDOFFS = "No handoff happened: more than one was asked for at once. Ask the user which."
INVALID = "This tool ran, but its result could not be used."
INTERRUPTED = "This tool did not run: the reply was interrupted."
HANDOFF_INTERRUPTED = "No handoff happened: the reply was interrupted."

# All on a speech.
_words_only = Slot[bool]("words_only")
"""Only we asked for its next reply, in which the model might call again a tool that has run."""
_asked_again = Slot[bool]("asked_again")
_ran = Slot[list[ToolExecutionOutput]]("ran")
"""The results of a realtime reply's tools, until that reply has ended."""


def _error(call: llm.FunctionCall, text: str) -> ToolExecutionOutput:
    return generation.make_tool_output(fnc_call=call, output=None, exception=ToolError(text))


def _reply_flag(result: ToolExecutionOutput) -> Any:
    return result.fnc_call_out if upstream_is_at_least("1.7.0") else result


def _ask_for_reply(result: ToolExecutionOutput, wanted: bool) -> None:
    _reply_flag(result).reply_required = wanted


def _wants_reply(results: list[ToolExecutionOutput]) -> bool:
    return any(result.fnc_call_out and _reply_flag(result).reply_required for result in results)


def _turn_into_error(result: ToolExecutionOutput, text: str) -> None:
    result.agent_task = None
    if not result.fnc_call_out:  # before 1.7.0
        result.fnc_call_out = _error(result.fnc_call, text).fnc_call_out
        return
    # In place, since the speech holds the same item. What else the tool did is still true.
    own = result.fnc_call_out.output
    result.fnc_call_out.output = f"{text} The tool had returned: {own}" if own else text
    result.fnc_call_out.is_error = True


def _stock_follows_last(results: list[ToolExecutionOutput]) -> bool:
    """Before 1.8.3 it sees a clash only between neighbours."""
    hands_off = [result.agent_task is not None for result in results]
    clash = any(map(all, itertools.pairwise(hands_off)))
    return hands_off[-1] and not clash and not upstream_is_at_least("1.8.3")


def _amend(results: list[ToolExecutionOutput], *, may_reply: bool) -> None:
    for result in results:
        has_spoken = isinstance(result.raw_output, SpeechHandle)  # `return session.say(...)`
        if not (result.fnc_call_out or result.raw_exception or result.agent_task or has_spoken):
            _turn_into_error(result, INVALID)
            _ask_for_reply(result, may_reply)

    if _stock_follows_last(results):
        return
    handoffs = [result for result in results if result.agent_task is not None]
    if len({id(result.agent_task) for result in handoffs}) > 1:
        names = ", ".join(result.fnc_call.name for result in handoffs)
        logger.warning("one reply asked for several handoffs (%s); telling the model", names)
        for result in handoffs:
            _turn_into_error(result, TWO_HANDOFFS)
            _ask_for_reply(result, may_reply)
    elif handoffs:
        for repeat in handoffs[:-1]:
            repeat.agent_task = None
        if not upstream_is_at_least("1.8.3"):  # only the last result's handoff counts
            results.sort(key=lambda result: result.agent_task is not None)


def _refuse(
    session: AgentSession[Any],
    speech: SpeechHandle,
    asked: llm.FunctionCall,
    results: list[ToolExecutionOutput],
) -> None:
    """Only the model is told: the call is no item of the speech, nor of a `session.run()`."""
    activity = session._activity
    if activity is None or activity.scheduling_paused or activity._new_turns_blocked:
        return  # an agent that is leaving owes no reply
    items = (*activity.agent._chat_ctx.items, *speech.chat_items)
    answered = {item.call_id for item in items if item.type == "function_call_output"}
    if asked.call_id in answered | {result.fnc_call.call_id for result in results}:
        return  # providers reject a second output
    asked.created_at = time.time()
    if activity._rt_session is not None:  # upstream records a realtime call as it starts
        for context in (activity.agent._chat_ctx, session.history):
            context._upsert_item(asked)
    _ask_for_reply(refusal := _not_run(asked, NOT_ALLOWED), False)
    results.append(refusal)


def _unless_refused(emit: Callable[[], object], _: Call, event: Any) -> None:
    """In a reply that may call no tool every output is a refusal, and nothing was executed."""
    outputs = getattr(event, "function_call_outputs", None)
    if not (outputs and all(output and output.output == NOT_ALLOWED for output in outputs)):
        emit()


def _not_run(asked: llm.FunctionCall, text: str) -> ToolExecutionOutput:
    """Its arguments go: no event lets the application mask them, and broken ones fail requests."""
    asked.arguments = "{}"
    return _error(asked, text)


async def _execute_tools(
    original: Original,
    *args: Any,
    session: AgentSession[Any],
    speech_handle: SpeechHandle,
    tool_choice: object,
    function_stream: AsyncIterable[llm.FunctionCall],
    tool_output: _ToolOutput,
    **kwargs: Any,
) -> None:
    results, said_before = tool_output.output, len(speech_handle.chat_items)
    if _words_only.get(speech_handle):
        tool_choice = "none"

    async def refusing() -> AsyncIterator[llm.FunctionCall]:
        async for call in function_stream:
            yield call  # upstream logs it, and runs nothing
            with guard("refusing a tool call"):
                _refuse(session, speech_handle, call, results)

    await original(
        *args,
        session=session,
        speech_handle=speech_handle,
        tool_choice=tool_choice,
        function_stream=refusing() if tool_choice == "none" else function_stream,
        tool_output=tool_output,
        **kwargs,
    )
    if (ran := _ran.get(speech_handle)) is not None:
        ran += results
    if results and tool_choice == "none":
        await _reply_if_silent(session, speech_handle, results[-1], said_before)
    elif results:
        with guard("amending tool outputs"):
            stock_replies = _wants_reply(results)
            # Before 1.8.6 nothing else limits a realtime model's steps.
            _amend(results, may_reply=speech_handle.num_steps <= session.options.max_tool_steps + 1)
            _words_only.set(speech_handle, _wants_reply(results) and not stock_replies)


async def _reply_if_silent(
    session: AgentSession[Any], speech: SpeechHandle, refusal: ToolExecutionOutput, said_before: int
) -> None:
    """Ask once more, unless the model spoke as well. It may call the tool every time."""
    if _asked_again.get(speech) or speech.interrupted:
        return
    _asked_again.set(speech, True)
    await speech._wait_for_generation()
    spoke = any(item.type == "message" for item in speech.chat_items[said_before:])
    _ask_for_reply(refusal, not spoke and not session._closing)


async def _realtime_generation(
    original: Original,
    self: AgentActivity,
    *args: Any,
    speech_handle: SpeechHandle,
    generation_ev: llm.GenerationCreatedEvent,
    **kwargs: Any,
) -> None:
    calls: list[llm.FunctionCall] = []

    async def noting() -> AsyncIterator[llm.FunctionCall]:
        async for call in generation_ev.function_stream:
            calls.append(call)
            yield call

    watched = copy.copy(generation_ev)
    watched.function_stream = noting()
    ran = _ran.set(speech_handle, [])
    try:
        await original(self, *args, speech_handle=speech_handle, generation_ev=watched, **kwargs)
    finally:
        _ran.clear(speech_handle)
    if calls and speech_handle.interrupted and not self.session._closing:
        try:
            await _answer_interrupted(self, calls, ran)
        except llm.RealtimeError:
            logger.warning("could not send the outputs of interrupted tool calls", exc_info=True)
        except Exception:
            log_own_error("answering interrupted tool calls")


def _output_after_interruption(
    call: llm.FunctionCall, ran: list[ToolExecutionOutput]
) -> llm.FunctionCallOutput | None:
    own = (result for result in ran if result.fnc_call.call_id == call.call_id)
    result = next(own, None) or _not_run(call, INTERRUPTED)
    if result.agent_task is not None:
        _turn_into_error(result, HANDOFF_INTERRUPTED)
    _ask_for_reply(result, False)
    return result.fnc_call_out


async def _answer_interrupted(
    activity: AgentActivity, calls: list[llm.FunctionCall], ran: list[ToolExecutionOutput]
) -> None:
    if (model := activity._rt_session) is None:
        return
    if model.realtime_model.capabilities.auto_tool_reply_generation:
        return  # an output could make it speak over the caller
    history = activity.agent._chat_ctx
    answered = {item.call_id for item in history.items if item.type == "function_call_output"}
    # A provider rejects the output of a call that it has itself discarded.
    known = {item.call_id for item in model.chat_ctx.items if item.type == "function_call"}
    outputs = []
    for call in calls:
        is_open = call.call_id in known and call.call_id not in answered
        if is_open and (output := _output_after_interruption(call, ran)):
            outputs.append(output)
            for context in (history, activity.session.history):
                context._upsert_item(call)
                context._upsert_item(output)
    if outputs:
        async with _context_lock(activity):
            updated = model.chat_ctx.copy()
            updated.items.extend(outputs)
            await model.update_chat_ctx(updated)


def _context_lock(activity: AgentActivity) -> contextlib.AbstractAsyncContextManager[None]:
    return activity._rt_chat_ctx_lock if upstream_is_at_least("1.8.9") else contextlib.nullcontext()


def plan(patch: Patch) -> None:
    patch.uses(generation, "perform_tool_executions", "_execute_tools_task")
    ignoring = "received a tool call with tool_choice set to 'none', ignoring"
    patch.uses(generation, "_execute_tools_task", ignoring)
    patch.uses(AgentActivity, None, "function_tools_executed")
    lifecycle.gate_event(patch, "function_tools_executed", _unless_refused)
    patch.wrap(generation, "_execute_tools_task", _execute_tools, bare=True)
    patch.wrap(AgentActivity, "_realtime_generation_task", _realtime_generation, bare=True)
