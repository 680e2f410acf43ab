"""Runs an entrypoint through upstream's own job code, in this process and on this loop."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, cast

from livekit.agents import AgentServer, JobContext, JobExecutorType, WorkerOptions, job, utils
from livekit.agents.ipc import proto
from livekit.agents.ipc.job_proc_lazy_main import _JobProc
from livekit.agents.utils import http_context
from livekit.protocol import agent, models

from .patches import Patches
from .server import ROOM, URL
from .work import Watch

Entrypoint = Callable[[JobContext], Awaitable[None]]

_JOB_VARIABLES: tuple[contextvars.ContextVar[Any], ...]
_JOB_VARIABLES = (job._JobContextVar, http_context._ContextVar)


def server_of(app: object) -> AgentServer | None:
    """None if `app` is an agent, or makes one."""
    if isinstance(app, AgentServer):
        return app
    if isinstance(app, WorkerOptions):
        return AgentServer.from_server_options(app)
    function = app.func if isinstance(app, functools.partial) else app
    if not inspect.iscoroutinefunction(function):
        return None
    # Its server has the `on_session_end` and `setup_fnc` that go with it.
    for value in inspect.unwrap(function).__globals__.values():
        if isinstance(value, AgentServer) and value._entrypoint_fnc is app:
            return value
    server = AgentServer()
    server.rtc_session(cast(Entrypoint, app))
    return server


class _Worker:
    def __init__(self, on_shutting_down: Callable[[], None]) -> None:
        self._on_shutting_down = on_shutting_down

    async def send(self, message: object) -> None:
        """The job's messages to its worker need no answer."""
        if isinstance(message, proto.ShuttingDown):
            self._on_shutting_down()


class Job:
    def __init__(self, server: AgentServer, watch: Watch) -> None:
        if server._entrypoint_fnc is None:
            raise ValueError("this AgentServer has no entrypoint: add @server.rtc_session()")
        self.context: JobContext | None = None
        self._server, self._entrypoint, self._watch = server, server._entrypoint_fnc, watch
        self._messages = utils.aio.Chan[Any]()
        self._variables: dict[contextvars.ContextVar[Any], object] = {}

    def start(
        self, patches: Patches, token: str, metadata: str, room_metadata: str
    ) -> asyncio.Task[None]:
        """The task ends where a job's process would exit."""
        server = self._server
        patches.wrap(JobContext, "add_shutdown_callback", self._add_shutdown_callback)
        runner = _JobProc(
            server.setup_fnc or (lambda process: None),
            self._run_entrypoint,
            server._session_end_fnc and self._run_session_end,
            session_end_timeout=server._session_end_timeout,
            executor_type=JobExecutorType.THREAD,
        )
        runner.initialize(
            proto.InitializeRequest(), cast(Any, _Worker(lambda: self._time_callbacks(patches)))
        )
        info = job.RunningJobInfo(
            accept_arguments=job.JobAcceptArguments(name="", identity="agent", metadata=""),
            job=agent.Job(
                id=utils.shortuuid("AJ_"),
                room=models.Room(name=ROOM, sid=f"RM_{ROOM}", metadata=room_metadata),
                agent_name=server._agent_name,
                metadata=metadata,
            ),
            url=URL,
            token=token,
            worker_id="offline",
            fake_job=False,
        )
        request = proto.StartJobRequest()
        request.running_job = info
        self._messages.send_nowait(request)
        return asyncio.create_task(runner.entrypoint(self._messages))

    @property
    def has_left_the_room(self) -> bool:
        context = self.context
        return context is not None and context._connected and not context.room.isconnected()

    def lend_context(self, patches: Patches) -> None:
        """So that a tool that the test starts, with `session.run()`, finds the job too."""
        for variable, value in self._variables.items():
            patches.callback(variable.set, variable.get(None))
            variable.set(value)

    def terminate(self) -> None:
        self._messages.send_nowait(proto.ShutdownRequest(reason="room closed"))

    def _time_callbacks(self, patches: Patches) -> None:
        """A server ends the job of an agent that has left its room, and the worker's limit runs."""
        seconds = self._server._shutdown_process_timeout
        loop = asyncio.get_running_loop()
        patches.callback(loop.call_later(seconds, self._watch.note_overdue, seconds).cancel)

    def _run_entrypoint(self, context: JobContext) -> Awaitable[None]:
        self.context = context
        self._variables = {variable: variable.get() for variable in _JOB_VARIABLES}
        work = self._watch.begin("entrypoint", "the entrypoint", "entrypoint")
        return work.around(self._entrypoint(context))

    def _run_session_end(self, context: JobContext) -> Awaitable[None]:
        assert self._server._session_end_fnc is not None
        ending = self._server._session_end_fnc(context)
        return self._watch.begin("callback", "on_session_end").around(ending)

    def _add_shutdown_callback(
        self, original: Callable[..., None], context: JobContext, callback: Any
    ) -> None:
        if callback.__module__.startswith("livekit.agents."):
            return original(context, callback)
        takes_reason = callback.__code__.co_argcount > inspect.ismethod(callback)

        @functools.wraps(callback)
        def run(reason: str) -> Awaitable[None]:
            work = self._watch.begin("callback", f"shutdown callback {callback.__name__}")
            return work.around(callback(reason) if takes_reason else callback())

        original(context, run)
