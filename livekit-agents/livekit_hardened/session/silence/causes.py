"""Names what a silent session is waiting for. It reads stacks, so it runs only for a stall."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from livekit.agents import AgentSession, RunContext, llm, tts
from livekit.agents.voice import SpeechHandle, agent, agent_activity, generation, io
from livekit.agents.voice.agent_activity import AgentActivity

from ...aio import internals, stacks
from ...aio.report import Location
from ...aio.stacks import Frame
from ...aio.waiting import Task
from ...patching import Patch
from ..call import Call, claim_of
from ..stall import Cause
from ..state import call_of
from ..tasks import Role
from . import owed

_Stack = Sequence[Frame]
_NODES: dict[Cause, str] = {"llm": "_llm_inference_task", "tts": "_tts_inference_task"}
_ADAPTERS = (llm.FallbackAdapter, tts.FallbackAdapter, tts.StreamAdapter)
_IN_BACKGROUND = "__livekit_agents_tool_non_blocking"


class Culprit(NamedTuple):
    cause: Cause
    name: str
    location: Location | None = None
    error: str | None = None


UNKNOWN = Culprit("unknown", "something unknown")
BLOCKED_LOOP = Culprit("event_loop", "a blocked event loop")


def find(session: AgentSession[Any], handoffs: Sequence[Task]) -> Culprit | None:
    return next(_suspects(session, handoffs), None)


def _suspects(session: AgentSession[Any], handoffs: Sequence[Task]) -> Iterator[Culprit]:
    """Each may be waiting for one before it: a hook for its `say()`, a handoff for a tool."""
    call = call_of(session)
    assert call is not None
    tools = [t for t in call.tasks.alive(Role.WORK) if _tool_call(t) and t not in handoffs]
    if activity := session._activity:
        if speech := activity._current_speech:
            yield from _in_speech(activity, speech)
        live = set(owed.speeches(activity))
        yield from (_tool(task) for task in tools if _holds_up(task, live))
        yield from _in_hooks(activity, handoffs)
        if detector := in_turn_detector(activity):
            yield detector
        for speech in live:
            yield from _in_speech(activity, speech)
    if handoffs:
        yield from _in_toolsets(call.tasks.alive(Role.TOOLSET, Role.RELAY))
        yield from _in_handoff(handoffs[0], tools)


def running_tools(call: Call) -> list[Task]:
    """Without those that wait for an `AgentTask`, whose conversation may be the one that fails."""
    waiting, parent = set[Task](), call.session._agent
    while isinstance(parent, agent.AgentTask) and (parent := parent._old_agent):
        waiting.update(parent._activity._drain_blocked_tasks if parent._activity else ())
    return [t for t in call.tasks.alive(Role.WORK) if _tool_call(t) and t not in waiting]


def in_turn_detector(activity: AgentActivity) -> Culprit | None:
    """None during the endpointing delay."""
    task = owed.turn_detection(activity)
    frames = stacks.component(stacks.of_task(task)) if task else []
    return _at("turn_detector", frames) if frames else None


def realtime_model(activity: AgentActivity, location: Location | None = None) -> Culprit:
    session = activity.realtime_llm_session
    session = getattr(session, "_active", session)  # behind a fallback adapter
    if not isinstance(session, llm.RealtimeSession):
        session = activity.realtime_llm_session
    return Culprit("realtime", session.realtime_model.label, location) if session else UNKNOWN


def model(activity: AgentActivity) -> Culprit:
    if isinstance(activity.llm, llm.LLM):
        return Culprit("llm", activity.llm.label)
    return realtime_model(activity)


def failure(activity: AgentActivity, cause: Cause, error: BaseException) -> Culprit:
    """A provider's error passes through its node, so the innermost of the two is to blame."""
    frames = stacks.of_error(error)
    if streams := [frame for frame in frames if _provider_of(frame)]:
        direct = [frame for frame in streams if not isinstance(_provider_of(frame), _ADAPTERS)]
        frame = (direct or streams)[-1]
        culprit = Culprit(cause, _label(frame), frame.location)
    elif cause == "realtime":
        culprit = realtime_model(activity, stacks.locate(frames))
    elif own := stacks.component(frames):
        culprit = _at("node", own)
    else:
        culprit = Culprit("node", f"{cause}_node", stacks.locate(frames))
    return culprit._replace(error=type(error).__name__)


# A reply


def _in_speech(activity: AgentActivity, speech: SpeechHandle) -> Iterator[Culprit]:
    everything: list[_Stack] = []
    owned: list[_Stack] = []
    for task in asyncio.all_tasks():
        context, claim = internals.context_of(task), claim_of(task)
        if context is None or context.get(agent_activity._SpeechHandleContextVar) is not speech:
            continue
        # Tools, what they start for themselves, and probes inherit the context too.
        if claim and (claim.role in (Role.WORK, Role.PROBE) or _tool_call(claim.serves)):
            continue
        everything.append(stacks.of_task(task))
        if claim:
            owned.append(everything[-1])

    # Forwarding waits inside the output only when that is slow to take a frame.
    yield from _in_output(s for s in owned if _runs(s, "_audio_forwarding_task"))
    for stack in owned:
        own = [frame for frame in stacks.component(stack) if not frame.is_framework]
        if own and not _waits_in_upstream(stack) and not any(map(_is_known, stack)):
            yield _at("node", own)
    for cause, function in _NODES.items():
        for stack in (stack for stack in owned if _runs(stack, function)):
            yield _in_node(cause, stack, everything)
    yield from _in_output(owned)
    queued = (queued for *_, queued in activity._speech_q)
    waits_elsewhere = speech in queued or speech in activity._background_speeches
    if activity.realtime_llm_session and owned and not waits_elsewhere:
        plugin = [f for s in everything for f in s if isinstance(f.owner, llm.RealtimeSession)]
        plugin = [frame for frame in plugin if not frame.is_framework]
        forwarding = next((s for s in owned if _runs(s, "_audio_forwarding_task")), None)
        waiting = forwarding or stacks.of_task(speech._tasks[-1])
        yield realtime_model(activity, plugin[-1].location if plugin else _in_voice(waiting))


def _in_node(cause: Cause, node: _Stack, everything: Iterable[_Stack]) -> Culprit:
    """The providers that the node is reading from, behind any adapters, or else the node."""
    if not (read := [frame for frame in node if _provider_of(frame)]):
        own = stacks.component(node)
        return _at("node", own) if own else Culprit("node", f"{cause}_node", stacks.locate(node))
    kind = llm.LLM if isinstance(_provider_of(read[0]), llm.LLM) else tts.TTS
    requests = [
        frame
        for stack in everything
        for frame in reversed(stack)
        if isinstance(provider := _provider_of(frame), kind) and not isinstance(provider, _ADAPTERS)
    ] or read
    # A plugin's own line says more than that of whoever reads its stream.
    best = min(requests, key=lambda f: (f.is_framework, f.function != "_run", _label(f)))
    labels = " and ".join(sorted({_label(frame) for frame in requests}))
    return Culprit("llm" if kind is llm.LLM else "tts", labels, best.location)


def _in_output(candidates: Iterable[_Stack]) -> Iterator[Culprit]:
    for stack in candidates:
        if frames := [frame for frame in stack if isinstance(frame.owner, io.AudioOutput)]:
            yield Culprit("audio_output", frames[-1].name, frames[-1].location)


def _provider_of(frame: Frame) -> llm.LLM[Any] | tts.TTS[Any] | None:
    """Set in a method of a provider's stream."""
    stream = frame.owner
    if isinstance(stream, llm.LLMStream):
        return stream._llm
    return stream._tts if isinstance(stream, (tts.ChunkedStream, tts.SynthesizeStream)) else None


def _label(frame: Frame) -> str:
    provider = _provider_of(frame)
    return provider.label if provider else frame.name


def _is_known(frame: Frame) -> bool:
    """A provider or the audio output, which have causes of their own."""
    return bool(_provider_of(frame)) or isinstance(
        frame.owner, (io.AudioOutput, llm.RealtimeSession)
    )


def _waits_in_upstream(stack: _Stack) -> bool:
    """As a custom node does while it waits for its input, or for the default node."""
    frames = [f for f in stack if not f.is_framework or f.module.startswith("livekit.agents.")]
    return frames[-1].is_framework


def _in_voice(stack: _Stack) -> Location | None:
    """The step of upstream's reply that is waiting, without the helpers that it waits in."""
    modules = (f"{agent_activity.__name__}.", f"{generation.__name__}.")
    return next((frame.location for frame in reversed(stack) if frame.module in modules), None)


# Tools, hooks and handoffs


def _tool_call(task: Task | None) -> llm.FunctionCall | None:
    info = agent._get_activity_task_info(task) if task else None
    return info.function_call if info else None


def _holds_up(tool: Task, live: set[SpeechHandle]) -> bool:
    info = agent._get_activity_task_info(tool)
    assert info is not None and info.function_call is not None
    return info.speech_handle in live and not info.function_call.extra.get(_IN_BACKGROUND)


def _tool(task: Task) -> Culprit:
    claim = claim_of(task)
    return Culprit("tool", (claim and claim.name) or stacks.name_of(task), stacks.waiting_at(task))


def _in_hooks(activity: AgentActivity, handoffs: Sequence[Task]) -> Iterator[Culprit]:
    for task in activity._speech_tasks:
        if task is activity._on_enter_task and not (handoffs or owed.greeting_hook(activity)):
            continue
        claim = claim_of(task)
        is_hook = claim and claim.role is Role.WORK and task not in handoffs
        if is_hook and (frames := stacks.component(stacks.of_task(task))):
            yield _at("hook", frames)


def _in_toolsets(tasks: Iterable[Task]) -> Iterator[Culprit]:
    for stack in map(stacks.of_task, tasks):
        if _runs(stack, "_do_setup"):
            toolsets = (frame.owner for frame in stack if isinstance(frame.owner, llm.Toolset))
            for toolset in toolsets:
                yield Culprit("toolset", f"toolset {toolset.id!r}", stacks.locate(stack))


def _in_handoff(task: Task, tools: Sequence[Task]) -> Iterator[Culprit]:
    stack = stacks.of_task(task)
    # Any frames before these are those of the tool or hook that awaits an AgentTask.
    stack = stack[next((n for n, f in enumerate(stack) if f.function == "_update_activity"), 0) :]
    if frames := stacks.component(stack):
        yield _at("handoff", frames)
    if _runs(stack, "drain"):  # it waits even for tools in the background
        yield from map(_tool, tools)
    yield Culprit("handoff", "the next agent to start", _in_voice(stack) or stacks.locate(stack))


def _runs(stack: _Stack, function: str) -> bool:
    return any(frame.function == function and frame.is_framework for frame in stack)


def _at(cause: Cause, component: _Stack) -> Culprit:
    return Culprit(cause, component[0].name, component[-1].location)


def plan(patch: Patch) -> None:
    patch.uses(agent, "_set_activity_task_info", "function_call", "speech_handle")
    patch.uses(AgentActivity, "_setup_toolsets", "_do_setup")
    patch.uses(RunContext, "update", _IN_BACKGROUND)
