"""Defect: a handoff that fails leaves the caller with an agent that neither hears nor speaks. There
is no error event, and every later handoff fails too.

Guarantee: it is reported, and the caller has a working agent or else the session closes.
Affects: every supported release.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from livekit.agents import Agent, AgentSession, CloseReason
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.run_result import RunResult

from ...call import failures
from ...patching import Original, Patch, attached
from ...settings import logger

MOST_RETURNS = 3
"""For one class of agent, until the caller speaks. `on_enter` may ask for the handoff again."""
RESCUE_SECONDS = 1.0
"""For the application to hand off again, when no agent is left."""


@dataclass
class _State:
    leaving: AgentActivity | None = None
    """The last working activity, while a handoff from it is under way."""
    returns: Counter[type[Agent]] = field(default_factory=Counter)
    last_heard: str | None = None


_state = attached("handoff", lambda _: _State())


def _is_failure(session: AgentSession[Any], error: BaseException) -> bool:
    """False in a close, and when the running task is itself being cancelled."""
    if session._closing:
        return False
    if type(error) is asyncio.CancelledError:  # perhaps that of a task which a hook awaited
        cancelling = getattr(asyncio.current_task(), "cancelling", None)  # from Python 3.11
        return cancelling is not None and not cancelling()
    return isinstance(error, Exception)


def _is_working(activity: AgentActivity) -> bool:
    return activity._started and not activity._closed and not activity.scheduling_paused


def _carry_on(activity: AgentActivity, error: BaseException, step: str) -> None:
    logger.error("%s failed to %s; carrying on", activity.agent.label, step, exc_info=error)
    failures.report(activity.session, "handoff_error", activity.agent, error)


async def _leave(original: Original, self: AgentActivity, *args: Any, **kwargs: Any) -> Any:
    """Drain or pause. An agent that cannot leave cleanly must not keep the next one out."""
    if kwargs.get("new_activity") is None:  # no handoff
        return await original(self, *args, **kwargs)
    if not self._started:  # it never entered, so it is owed no on_exit
        return None
    _state(self.session).leaving = self
    try:
        return await original(self, *args, **kwargs)
    except BaseException as error:
        if not _is_failure(self.session, error):
            raise
        _carry_on(self, error, "leave")
    async with self._lock:
        await self._pause_scheduling_task(blocked_tasks=kwargs.get("blocked_tasks"))
        if "blocked_tasks" in kwargs:  # a pause; after a drain, aclose() does this
            await self._close_session()
    return None


async def _close_session(original: Original, self: AgentActivity, *args: Any, **kw: Any) -> Any:
    """Upstream stops at the first part that fails to close, so go again without that part."""
    while True:
        try:
            return await original(self, *args, **kw)
        except BaseException as error:
            if not _is_failure(self.session, error):
                raise
            if self._rt_session is not None:
                self._rt_session = None
            elif self._audio_recognition is not None:
                self._audio_recognition = None
            else:
                raise
            _carry_on(self, error, "close a connection")


async def _resume(original: Original, self: AgentActivity, *args: Any, **kwargs: Any) -> Any:
    """The `AgentTask` has closed by now, so there is nobody to go back to."""
    try:
        return await original(self, *args, **kwargs)
    except BaseException as error:
        if not _is_failure(self.session, error):
            raise
        _carry_on(self, error, "resume")
    async with self._lock:
        await self._close_session()
    return await original(self, *args, **kwargs)


def _returns(session: AgentSession[Any]) -> Counter[type[Agent]]:
    """How often the handoff to each class of agent was undone since the caller last spoke."""
    state = _state(session)
    messages = (item for item in reversed(session.history.items) if item.type == "message")
    heard = next((message.id for message in messages if message.role == "user"), None)
    if heard != state.last_heard:
        state.last_heard = heard
        state.returns.clear()
    return state.returns


async def _update_activity(
    original: Original, self: AgentSession[Any], agent: Agent, *args: Any, **kwargs: Any
) -> Any:
    if self._activity is None:  # start(), which raises to its caller
        return await original(self, agent, *args, **kwargs)
    state = _state(self)
    is_start = agent._activity is None
    try:
        if is_start and state.returns and _returns(self)[type(agent)] >= MOST_RETURNS:
            raise RuntimeError(f"{agent.label} has failed to start {MOST_RETURNS} times in a row")
        return await original(self, agent, *args, **kwargs)
    except BaseException as error:
        if _is_failure(self, error):
            await _recover(original, self, agent, error)
        raise
    finally:
        if not self._activity_lock.locked():
            state.leaving = None


async def _recover(
    update: Original, session: AgentSession[Any], agent: Agent, error: BaseException
) -> None:
    failed, previous = session._activity, _state(session).leaving
    if failed is None:
        return
    if failed.agent is agent and failed._on_enter_task and failed._on_enter_task.done():
        # Before 1.6.7 the handoff also awaits on_enter, whose failure is not the handoff's.
        hook = failed._on_enter_task
        if hook.cancelled() or hook.exception() is error:
            return
    async with session._activity_lock:  # let a handoff that was waiting go first
        superseded = session._activity is not failed
        session._next_activity = None
    if session._closing:
        return
    if not superseded and _is_working(failed):
        _stay(session, failed)
    elif not superseded and not failed._started and previous is not None:
        await _go_back(update, failed.agent, previous)

    stranded = session._activity is not None and not _is_working(session._activity)
    stranded = stranded and not superseded and not session._closing
    failures.report(session, "handoff_error", agent, error, recoverable=not stranded)
    if stranded:
        _close_unless_rescued(session)


def _handoff_is_queued(session: AgentSession[Any]) -> bool:
    last = session._update_activity_atask
    return last is not None and not last.done() and last is not asyncio.current_task()


def _stay(session: AgentSession[Any], activity: AgentActivity) -> None:
    """It failed before the agent had begun to leave."""
    if not _handoff_is_queued(session):
        session._agent = activity.agent
        activity._new_turns_blocked = False


async def _go_back(update: Original, failed: Agent, previous: AgentActivity) -> None:
    """Hand off from the agent that failed to start to the one before it."""
    session = previous.session
    how = "start" if previous._closed else "resume"
    if previous._closed:
        _returns(session)[type(failed)] += 1
    logger.warning("%s failed to start; going back to %s", failed.label, previous.agent.label)
    try:
        await update(session, previous.agent, new_activity=how, wait_on_enter=False)
    except Exception:
        logger.exception("could not go back to %s", previous.agent.label)
        return
    entering = session._activity._on_enter_task if session._activity else None
    if previous._closed and entering and (run := session._global_run_state):
        run._watch_handle(entering)  # so that `session.run()` includes its greeting


def _close_unless_rescued(session: AgentSession[Any]) -> None:
    stranded, task = session._activity, asyncio.current_task()
    assert stranded is not None and task is not None

    def close() -> None:
        rescued = session._activity is not stranded or _is_working(stranded)
        if not (rescued or session._closing or _handoff_is_queued(session)):
            logger.error("no agent is left after a failed handoff; closing the session")
            session._close_soon(reason=CloseReason.ERROR)

    # The task may be a tool that catches the error of its `AgentTask`, and returns another agent.
    task.add_done_callback(lambda _: task.get_loop().call_later(RESCUE_SECONDS, close))


def plan(patch: Patch) -> None:
    patch.require(AgentSession, "_activity", "_next_activity", "_agent", "_activity_lock")
    patch.require(AgentSession, "_closing", "_update_activity_atask", "_global_run_state")
    patch.require(Agent, "_activity")
    patch.require(AgentActivity, "_started", "_closed", "_lock", "_new_turns_blocked")
    patch.require(AgentActivity, "_rt_session", "_audio_recognition", "_on_enter_task")
    patch.require(AgentActivity, "scheduling_paused", "session", "agent")
    patch.calls(RunResult, "_watch_handle", ...)
    patch.calls(AgentSession, "_close_soon", reason=...)
    patch.awaits(AgentSession, "_update_activity", ..., new_activity=..., wait_on_enter=...)
    patch.uses(AgentSession, "_update_activity", "start", "resume", "blocked_tasks")
    patch.awaits(AgentActivity, "pause", blocked_tasks=..., new_activity=...)
    patch.awaits(AgentActivity, "drain", new_activity=...)
    patch.awaits(AgentActivity, "_pause_scheduling_task", blocked_tasks=...)
    patch.awaits(AgentActivity, "_close_session")
    patch.wrap(AgentSession, "_update_activity_task", failures.after_any_outcome, bare=True)
    patch.wrap(AgentSession, "_update_activity", _update_activity)
    patch.wrap(AgentActivity, "drain", _leave)
    patch.wrap(AgentActivity, "pause", _leave)
    patch.wrap(AgentActivity, "_close_session", _close_session)
    patch.wrap(AgentActivity, "resume", _resume)
