"""Inside the job: hands each piece of the application's code in upstream's shutdown to ours."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Iterator
from typing import Any

from livekit import rtc
from livekit.agents import AgentSession, JobContext, get_job_context
from livekit.agents.ipc import job_proc_lazy_main as upstream

from ...patching import Original, Patch
from ...settings import logger
from ..session.call import call_of
from . import exiting, supervisor
from .shutdown import Shutdown, in_sequence


async def _entrypoint(original: Original, self: Any, messages: Any) -> None:
    shutdown = self._hardened_shutdown = Shutdown(self._session_end_timeout)
    entrypoint, session_end = self._job_entrypoint_fnc, self._session_end_fnc

    @functools.wraps(entrypoint)
    async def run_entrypoint(context: Any) -> None:
        try:
            await shutdown.run_entrypoint(functools.partial(entrypoint, context))
        except Exception:
            # As in 1.9.0, an error while unwinding does not fail a job that had ended already.
            shutdown.crashed = not self._shutdown_fut.done()
            raise

    self._job_entrypoint_fnc = run_entrypoint
    if session_end is not None:

        @functools.wraps(session_end)
        async def run_session_end(context: Any) -> None:
            await shutdown.run_session_end(functools.partial(session_end, context))

        self._session_end_fnc = run_session_end

    async def watch_requests() -> AsyncIterator[Any]:
        async for message in messages:
            if terms := supervisor.terms_of(message):
                shutdown.note_request(terms.window, hurry=terms.hurry)
            yield message

    await original(self, watch_requests())


async def _run_job_task(original: Original, self: Any) -> None:
    shutdown = self._job_ctx._hardened_shutdown = self._hardened_shutdown
    in_sequence.set(shutdown)
    try:
        await original(self)
    finally:
        await exiting.finish(self, shutdown)


async def _start(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    shutdown = getattr(get_job_context(required=False), "_hardened_shutdown", None)
    if not isinstance(shutdown, Shutdown):
        return await original(self, *args, **kwargs)
    shutdown.note_session(self)
    try:
        return await original(self, *args, **kwargs)
    finally:
        shutdown.note_session(self)  # the deadlines apply to the call that start() has begun


async def _aclose(original: Original, self: Any) -> None:
    if shutdown := in_sequence.get():
        await shutdown.close_sessions(upstream._SESSION_ACLOSE_TIMEOUT)
    else:
        await original(self)


async def _disconnect(original: Original, self: Any, **kwargs: Any) -> None:
    if shutdown := in_sequence.get():
        await shutdown.disconnect(functools.partial(original, self, **kwargs))
    else:
        await original(self, **kwargs)


def _add_shutdown_callback(original: Original, self: Any, callback: Any) -> None:
    original(self, callback)
    registered = self._shutdown_callbacks[-1]
    name = getattr(callback, "__qualname__", type(callback).__name__)

    @functools.wraps(registered)
    async def run(reason: str) -> None:
        if shutdown := in_sequence.get():
            await shutdown.run_callback(name, functools.partial(registered, reason))
        else:
            await registered(reason)

    self._shutdown_callbacks[-1] = run


@contextlib.contextmanager
def _without_stuck_recorder(session: Any) -> Iterator[None]:
    """A recorder that the close could not stop must not cost the report, only its audio."""
    call, recorder = call_of(session), getattr(session, "_recorder_io", None)
    if not (call and call.announced and recorder and recorder.recording):
        yield
        return
    session._recorder_io = None
    try:
        yield
    finally:
        session._recorder_io = session._recorder_io or recorder


def _make_session_report(original: Original, self: Any, session: Any = None) -> Any:
    with _without_stuck_recorder(session or self._primary_agent_session):
        return original(self, session)


async def _on_session_end(original: Original, self: Any) -> None:
    try:
        with _without_stuck_recorder(self._primary_agent_session):
            await original(self)
    finally:
        if shutdown := in_sequence.get():
            shutdown.note_callbacks_begin()


def _name_the_job(record: logging.LogRecord) -> bool:
    """Upstream does this only for a job that has a process of its own."""
    if context := get_job_context(required=False):
        vars(record).setdefault("job_id", context.job.id)
    return True


def plan(patch: Patch) -> None:
    patch.replace(logger, "filters", [*logger.filters, _name_the_job])
    patch.require(upstream, "_SESSION_ACLOSE_TIMEOUT")
    patch.require(upstream._JobProc, "_job_entrypoint_fnc", "_session_end_fnc", "_executor_type")
    patch.require(upstream._JobProc, "_session_end_timeout")
    patch.require(JobContext, "_shutdown_callbacks", "_primary_agent_session")
    patch.require(AgentSession, "_aclose_impl", "_recorder_io")
    patch.wrap(upstream._JobProc, "entrypoint")(_entrypoint)
    patch.wrap(upstream._JobProc, "_run_job_task")(_run_job_task)
    patch.wrap(AgentSession, "start")(_start)
    patch.wrap(AgentSession, "aclose")(_aclose)
    patch.wrap(rtc.Room, "disconnect")(_disconnect)
    patch.wrap(JobContext, "add_shutdown_callback")(_add_shutdown_callback)
    patch.wrap(JobContext, "make_session_report")(_make_session_report)
    patch.wrap(JobContext, "_on_session_end")(_on_session_end)
