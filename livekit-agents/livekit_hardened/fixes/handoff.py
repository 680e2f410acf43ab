"""Defect: a handoff that fails leaves the caller with an agent that neither hears nor speaks. There
is no error event, and every later handoff fails too.

Guarantee: it is reported, and the session closes unless the application names another agent. An
`AgentTask` that cannot start raises in its parent, which goes on unless that ends a hook. No hook
runs twice. Affects: every supported release.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from livekit.agents import Agent, AgentSession, AgentTask, CloseReason
from livekit.agents.voice.agent import _get_activity_task_info
from livekit.agents.voice.agent_activity import AgentActivity

from ..patching import Original, Patch, Slot
from ..runtime.logs import logger
from ..session import failures
from ..session.state import state_of

RESCUE_SECONDS = 1.0
"""For the application to name another agent."""
MOST_RESCUES = 2
"""In one call. The agent that a handler names may fail every time."""


class _Failure(NamedTuple):
    session: AgentSession[Any]
    agent: Agent
    error: BaseException

    def report(self, *, recoverable: bool) -> None:
        failures.report(
            self.session, "handoff_error", self.agent, self.error, recoverable=recoverable
        )


@dataclass
class _Handoffs:
    """Of a session."""

    rescues: int = 0
    hold: _Hold | None = None


def _handoffs(session: AgentSession[Any]) -> _Handoffs:
    return state_of(session).part(_Handoffs)


_has_begun = Slot[bool]("handoff_has_begun")  # on the task of a handoff
_failed_start = Slot[_Failure]("failed_start")
"""On an `AgentTask` that could not start, and on the agents that its error has reached."""
_hold = Slot["_Hold"]("hold")  # on its hook's task


def _is_closing(session: AgentSession[Any]) -> bool:
    return session._closing or session._closing_task is not None


def _is_handing_off(session: AgentSession[Any]) -> bool:
    last = session._update_activity_atask  # before 1.6.7 it lasts until `on_enter` has ended
    is_queued = last is not None and not last.done() and not _has_begun.get(last)
    return is_queued or session._activity_lock.locked()


def _is_failure(agent: Agent, error: BaseException) -> bool:
    """False if the running task is itself being cancelled, and for an error of `on_enter`."""
    hook = agent._activity._on_enter_task if agent._activity else None
    if hook and hook.done() and not hook.cancelled() and hook.exception() is error:
        return False
    if type(error) is asyncio.CancelledError:  # perhaps that of a task which `on_exit` awaited
        cancelling = getattr(asyncio.current_task(), "cancelling", None)  # from Python 3.11
        return cancelling is not None and not cancelling() and not (hook and hook.cancelled())
    return isinstance(error, Exception)


async def _update_activity(
    original: Original, self: AgentSession[Any], agent: Agent, *args: Any, **kwargs: Any
) -> Any:
    is_handoff = self._activity is not None  # else it is start(), which raises to its caller
    if is_handoff:
        _has_begun.set(asyncio.current_task(), True)
    try:
        return await original(self, agent, *args, **kwargs)
    except BaseException as error:
        if self._activity is not None and not self._activity._started:
            _leave_without_on_exit(self._activity)
        if is_handoff and not _is_closing(self) and _is_failure(agent, error):
            is_task = kwargs.get("previous_activity") == "pause"
            await _handle(_Failure(self, agent, error), original, is_task=is_task)
        raise


async def _handle(failure: _Failure, update: Original, *, is_task: bool) -> None:
    session, activity = failure.session, failure.session._activity
    if activity is None:
        return
    _keep_on_exit_from_repeating(activity)
    if isinstance(activity.agent, AgentTask) and activity.agent.done():
        activity.agent._AgentTask__inactive_ev.set()  # type: ignore[attr-defined]  # a close waits
    async with session._activity_lock:  # let a handoff that was waiting go first
        session._next_activity = None

    was_refused = not activity.scheduling_paused and activity._on_exit_task is None
    if session._activity is not activity or _is_handing_off(session):
        failure.report(recoverable=True)
    elif is_task and was_refused:
        session._agent = activity.agent
        _failed_start.set(failure.agent, failure)
    elif is_task and await _resume_parent(failure, activity, update):
        _failed_start.set(failure.agent, failure)
    elif was_refused and not (session.input.audio and session.input.audio_enabled):
        failure.report(recoverable=True)  # on stock too, the agent still answers typed text
    else:
        _close_unless_rescued(failure, after=asyncio.current_task(), drain=was_refused)


def _keep_on_exit_from_repeating(activity: AgentActivity) -> None:
    """The next handoff or the close awaits the hook's task, or runs it again if there is none."""
    if activity._closed or (activity._on_exit_task and activity._on_exit_task.done()):
        activity._on_exit_task = asyncio.create_task(asyncio.sleep(0))


def _leave_without_on_exit(activity: AgentActivity) -> None:
    """Its agent never entered, so a handoff from it has nothing to drain."""
    drain = activity.drain

    async def drain_unless_handing_off(**kwargs: Any) -> object:
        return None if kwargs.get("new_activity") else await drain(**kwargs)

    vars(activity)["drain"] = drain_unless_handing_off


async def _resume_parent(failure: _Failure, activity: AgentActivity, update: Original) -> bool:
    """As upstream does when a task has started and then fails. That runs no hook."""
    task = activity.agent
    if task is not failure.agent or not isinstance(task, AgentTask) or _is_closing(failure.session):
        return False
    if task._old_agent and (parent := task._old_agent._activity):
        _stop_listening(parent)  # until it has resumed, and the error has reached its hook
    try:
        await update(failure.session, task._old_agent, new_activity="resume", wait_on_enter=False)
    except Exception:
        logger.exception("could not resume the agent that awaits %s", task.label)
        return False
    return True


def _stop_listening(activity: AgentActivity) -> None:
    """The caller may be giving a secret to the agent that failed, and a close stores each turn."""
    vars(activity)["push_audio"] = lambda *_, **__: None


def _listen_again(activity: AgentActivity) -> None:
    vars(activity).pop("push_audio", None)


def _resuming(self: AgentActivity, *_: Any, **__: Any) -> Iterator[None]:
    yield
    _listen_again(self)


def _close_unless_rescued(
    failure: _Failure, *, after: asyncio.Task[Any] | None, drain: bool = False
) -> None:
    """`after` may be a tool that catches the error, and returns another agent when it ends."""
    session, stranded = failure.session, failure.session._activity
    if stranded is None or _is_closing(session):
        return
    _stop_listening(stranded)
    last_handoff, handoffs = session._update_activity_atask, _handoffs(session)
    handoffs.rescues += 1

    def close() -> None:
        is_rescued = session._update_activity_atask is not last_handoff or _is_handing_off(session)
        is_deaf = session._activity is stranded and "push_audio" in vars(stranded)
        if is_deaf and not is_rescued and not _is_closing(session):
            logger.error("no agent is left after a failed handoff; closing the session")
            handoffs.rescues = 0
            session._close_soon(reason=CloseReason.ERROR, drain=drain)

    if handoffs.rescues > MOST_RESCUES:
        close()
    failure.report(recoverable=False)
    if after is None:
        close()
    else:
        after.add_done_callback(lambda task: task.get_loop().call_later(RESCUE_SECONDS, close))


async def _await_task(original: Original, self: AgentTask[Any], *args: Any, **kwargs: Any) -> Any:
    waiter = asyncio.current_task()
    if hold := _hold.get(waiter):  # it has caught the error, and tries another task
        hold.lift()
    try:
        result = await original(self, *args, **kwargs)
    except BaseException:
        failure, parent = _failed_start.get(self), self._old_agent
        if failure and parent and waiter:
            _failed_start.set(parent, failure)
            info = _get_activity_task_info(waiter)
            if info and info.function_call is None and parent._activity:
                _Hold(failure, parent._activity, waiter)
            elif failure.agent is self and not _is_closing(failure.session):
                failure.report(recoverable=True)
        raise
    if self._old_agent is not None:
        _failed_start.clear(self._old_agent)
    return result


class _Hold:
    """The task may be a gate, such as a PIN. No turn or tool runs until the hook is past it."""

    def __init__(self, failure: _Failure, parent: AgentActivity, hook: asyncio.Task[Any]) -> None:
        self._failure, self.parent, self.hook = failure, parent, hook
        _stop_listening(parent)
        parent._new_turns_blocked = True
        _handoffs(failure.session).hold = _hold.set(hook, self)
        hook.add_done_callback(self._on_end)

    def lift(self) -> None:
        session = self._failure.session
        _hold.clear(self.hook)
        _handoffs(session).hold = None
        self.hook.remove_done_callback(self._on_end)
        if not _is_handing_off(session):
            self.parent._new_turns_blocked = False
            _listen_again(self.parent)
        self._failure.report(recoverable=True)

    def _on_end(self, hook: asyncio.Task[Any]) -> None:
        session = self._failure.session
        has_raised = hook.cancelled() or hook.exception() is not None
        if _is_closing(session) or (has_raised and not _is_handing_off(session)):
            _close_unless_rescued(self._failure, after=None)
        else:
            self.lift()


def _generate_reply(original: Original, self: AgentSession[Any], *args: Any, **kwargs: Any) -> Any:
    """On stock this raises, since the parent is still paused. Here it may speak, but not act."""
    if (hold := _handoffs(self).hold) and hold.parent is self._activity:
        if kwargs.get("user_input") and hold.hook is not asyncio.current_task():
            raise RuntimeError("the agent takes no turns: a task that it awaits could not start")
        kwargs["tool_choice"] = "none"
    return original(self, *args, **kwargs)


def plan(patch: Patch) -> None:
    patch.uses(AgentSession, "_update_activity", "resume", "drain")
    patch.takes(AgentSession, "_update_activity", "new_activity", "wait_on_enter")
    patch.takes(AgentActivity, "drain", "new_activity")
    patch.uses(AgentSession, "_forward_audio_task", "push_audio")
    patch.uses(AgentTask, "_AgentTask__await_impl", "previous_activity", "pause")
    patch.wrap(AgentSession, "_update_activity_task", failures.after_any_outcome, bare=True)
    patch.wrap(AgentSession, "_update_activity", _update_activity)
    patch.around(AgentActivity, "resume", _resuming)
    patch.wrap(AgentTask, "_AgentTask__await_impl", _await_task)
    patch.wrap(AgentSession, "generate_reply", _generate_reply)
