"""Inside the job: hands each piece of the application's code in upstream's shutdown to ours."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from livekit import rtc
from livekit.agents import AgentSession, JobContext, get_job_context
from livekit.agents.ipc import job_proc_lazy_main as upstream
from livekit.agents.voice.remote_session import SessionHost

from ...patching import Original, Patch, Slot, upstream_is_at_least
from ...runtime.logs import logger
from ...session import lifecycle
from ...session.call import Call
from ...session.state import call_of
from . import exiting, supervisor
from .shutdown import Shutdown, Work, in_sequence

Stage = Callable[[Shutdown, Work], Awaitable[None]]

_shutdown = Slot[Shutdown]("shutdown")  # on the job's context


async def _run_as(stage: Stage, function: Original, /, *args: Any, **kwargs: Any) -> None:
    """When upstream's sequence calls `function`, it runs as that stage."""
    work = partial(function, *args, **kwargs)
    await (stage(shutdown, work) if (shutdown := in_sequence.get()) else work())


def _hand_to(stage: Stage, function: Original) -> Original:
    return functools.wraps(function)(partial(_run_as, stage, function))


async def _entrypoint(
    original: Original, self: upstream._JobProc, cch: AsyncIterator[Any], *args: Any, **kwargs: Any
) -> None:
    in_sequence.set(shutdown := Shutdown(self._session_end_timeout))
    self._job_entrypoint_fnc = _hand_to(Shutdown.run_entrypoint, self._job_entrypoint_fnc)
    if self._session_end_fnc is not None:
        self._session_end_fnc = _hand_to(Shutdown.run_session_end, self._session_end_fnc)

    async def watch_requests() -> AsyncIterator[Any]:
        async for message in cch:
            if terms := supervisor.terms_of(message):
                shutdown.note_request(terms.window, hurry=terms.hurry)
            yield message

    await original(self, watch_requests(), *args, **kwargs)


async def _run_job_task(original: Original, self: upstream._JobProc, *args: Any, **kw: Any) -> None:
    shutdown = in_sequence.get()
    assert shutdown is not None
    _shutdown.set(self._job_ctx, shutdown)

    def end_with_the_room(state: int) -> None:
        # Upstream waits for `disconnected`, which comes after a wait for a participant has raised,
        # and after the job's own disconnect() may not come at all.
        if state == rtc.ConnectionState.CONN_DISCONNECTED and not self._shutdown_fut.done():
            ended = upstream._ShutdownInfo(user_initiated=False, reason="room disconnected")
            self._shutdown_fut.set_result(ended)

    self._room.on("connection_state_changed", end_with_the_room)
    try:
        await original(self, *args, **kw)
    finally:
        await exiting.finish(self, shutdown)


def _note_call(call: Call) -> None:
    if isinstance(shutdown := _shutdown.get(get_job_context(required=False)), Shutdown):
        shutdown.note_session(call.session)


async def _aclose_impl(original: Original, self: AgentSession[Any], *args: Any, **kw: Any) -> None:
    if shutdown := in_sequence.get():
        await shutdown.close_session(self, upstream._SESSION_ACLOSE_TIMEOUT)
    else:
        await original(self, *args, **kw)


def _bound_last_callback(self: JobContext, callback: object, *_: Any, **__: Any) -> None:
    name = getattr(callback, "__qualname__", type(callback).__name__)
    closes_session = getattr(callback, "__module__", None) == AgentSession.__module__
    stage = partial(Shutdown.run_callback, name=name, closes_session=closes_session)
    self._shutdown_callbacks[-1] = _hand_to(stage, self._shutdown_callbacks[-1])


@contextlib.contextmanager
def _without_stuck_recorder(session: AgentSession[Any] | None) -> Iterator[None]:
    """A recorder that the close could not stop must not cost the report, only its audio."""
    call = call_of(session)
    recorder = call.session._recorder_io if call and call.close_event_sent else None
    if session is None or recorder is None or not recorder.recording:
        yield
        return
    session._recorder_io = None
    try:
        yield
    finally:
        session._recorder_io = session._recorder_io or recorder


def _make_session_report(
    original: Original,
    self: JobContext,
    session: AgentSession[Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with _without_stuck_recorder(session or self._primary_agent_session):
        return original(self, session, *args, **kwargs)


async def _on_session_end(original: Original, self: JobContext, *args: Any, **kwargs: Any) -> None:
    with _without_stuck_recorder(self._primary_agent_session):
        await original(self, *args, **kwargs)


def _name_the_job(record: logging.LogRecord) -> bool:
    """Upstream does this only for a job that has a process of its own."""
    if context := get_job_context(required=False):
        vars(record).setdefault("job_id", context.job.id)
    return True


def plan(patch: Patch) -> None:
    runner = upstream._JobProc
    patch.assign(logger, "filters", [*logger.filters, _name_the_job])
    patch.uses(runner, None, "_SESSION_ACLOSE_TIMEOUT", "wait_for", exiting.CRASHED)
    closer = "_aclose_impl" if upstream_is_at_least("1.9.0") else "aclose"
    patch.uses(runner, None, closer, "_on_session_end", "disconnect", "_shutdown_callbacks")
    patch.uses(runner, "_start_job", "_run_job_task")
    patch.uses(JobContext, "add_shutdown_callback", "_shutdown_callbacks", "append")
    patch.takes(AgentSession, "_aclose_impl", "reason")
    patch.wrap(runner, "entrypoint", _entrypoint)
    patch.wrap(runner, "_run_job_task", _run_job_task)
    lifecycle.on_start(patch, _note_call)
    lifecycle.around_close(patch, _aclose_impl, innermost=False)
    if upstream_is_at_least("1.9.0"):
        patch.wrap(SessionHost, "aclose", partial(_run_as, Shutdown.close_host))
    patch.wrap(rtc.Room, "disconnect", partial(_run_as, Shutdown.disconnect))
    patch.after(JobContext, "add_shutdown_callback", _bound_last_callback)
    patch.wrap(JobContext, "make_session_report", _make_session_report)
    patch.wrap(JobContext, "_on_session_end", _on_session_end)
