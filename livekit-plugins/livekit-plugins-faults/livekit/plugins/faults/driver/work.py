"""Follows the application's own code: its tools, hooks, entrypoint, callbacks and tasks."""

from __future__ import annotations

import asyncio
import os
import traceback
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal, TypeVar

from livekit.agents import Agent, AgentSession, RunContext, StopResponse, ToolError, llm
from livekit.agents.llm.tool_context import ToolFlag
from livekit.agents.voice import run_result, tool_executor
from livekit.agents.voice.agent_activity import AgentActivity

from livekit_hardened import Location

from .. import script
from .api import Refusal
from .moments import Moments
from .patches import Patches
from .problems import Problem
from .tasks import Trace, future_of

HOOKS = ("on_enter", "on_user_turn_completed", "on_exit")

_T = TypeVar("_T")
Kind = Literal["tool", "hook", "entrypoint", "callback"]


class Work:
    """One run of one of the application's functions, in the current task."""

    def __init__(self, watch: Watch, kind: Kind, name: str, moments: tuple[str, ...]) -> None:
        task = asyncio.current_task()
        assert task is not None
        self.kind, self.name, self.task = kind, name, task
        self.moments = moments
        """The names of the moment at which it began, the full one first."""
        self.agent: Agent | None = None
        self.session: AgentSession[Any] | None = None
        self.call_id: str | None = None
        self.cancellable = False
        self.state: Literal["running", "returned", "raised", "cancelled"] = "running"
        self.error: BaseException | None = None
        self.result: object = None
        self.overlapped_the_end = False
        self._watch = watch
        self._places: list[Location] = []
        self._place: Location | None = None
        task.get_loop().call_soon(self._look)

    @property
    def is_running(self) -> bool:
        return self.state == "running"

    @property
    def at(self) -> str:
        return f" at {self._place}" if self._place else ""

    @property
    def failure(self) -> BaseException | None:
        """Like `error`, but known before the task's callbacks have run."""
        if self.is_running and self.task.done() and not self.task.cancelled():
            return self.task.exception()
        return self.error

    @property
    def holds_the_turn(self) -> bool:
        """One that awaits an `AgentTask` does not: it is the caller's turn to speak."""
        if not self.is_running or self.session is None:
            return False
        return self.session._activity is None or self.session._activity.agent is self.agent

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.around(function(*args, **kwargs))
        except Exception as error:  # such as a wrong signature
            self._end(error)
            raise

    async def around(self, work: Awaitable[_T]) -> _T:
        try:
            result = await work
        except BaseException as error:
            self._end(error)
            raise
        self.result = result
        self._end(None)
        return result

    def follow_task(self) -> None:
        """For a hook that has a task to itself. `around` would be named as where it raised."""
        self.task.add_done_callback(
            lambda task: self._end(
                asyncio.CancelledError() if task.cancelled() else task.exception()
            )
        )

    def _end(self, error: BaseException | None) -> None:
        self.overlapped_the_end = self._watch.is_ending()
        if isinstance(error, asyncio.CancelledError):
            self.state = "cancelled"
        elif error is None or isinstance(error, StopResponse):
            self.state = "returned"
        else:
            self.state, self.error, self._place = "raised", error, raised_at(error)
        self._watch.note_end(self)

    def _look(self, _: object = None) -> None:
        """Runs after each step of the task. Each new line of the application's is a moment."""
        if not self.is_running or self.task.done():
            return
        trace = Trace.of_task(self.task)
        own = trace.without("livekit.").own
        self._place = own[-1].place if own else trace.place
        if own and (place := own[-1].place) not in self._places:
            self._places.append(place)
            if self.moments and len(self._places) > 1:
                line = f"{os.path.basename(place.file)}:{place.line}"
                self._watch.moments.reach(f"{self.moments[0]} at {line}")
        if (awaited := future_of(self.task)) is None:
            self.task.get_loop().call_soon(self._look)
        else:
            awaited.add_done_callback(self._look)


class Watch:
    def __init__(
        self, moments: Moments, report: Callable[[Problem], None], is_ending: Callable[[], bool]
    ) -> None:
        self.works: list[Work] = []
        self.callbacks: list[str] = []
        self.moments, self.is_ending, self._report = moments, is_ending, report
        self._prepared: Work | None = None
        self._agents: list[Agent] = []
        self._failed_tasks: list[asyncio.Task[Any]] = []

    def install(self, patches: Patches) -> None:
        self._patches = patches
        patches.wrap(AgentActivity, "__init__", self._new_activity)
        patches.wrap(tool_executor, "prepare_function_arguments", self._prepare_tool)
        patches.wrap(llm.FunctionTool, "__call__", self._run_tool)
        patches.wrap(llm.RawFunctionTool, "__call__", self._run_tool)
        patches.wrap(run_result, "_run_mock", self._run_tool)
        patches.wrap(asyncio.get_running_loop(), "create_task", self._create_task)

    def begin(self, kind: Kind, name: str, *moments: str) -> Work:
        self.works.append(work := Work(self, kind, name, moments))
        if moments:
            self.moments.reach(*moments)
        return work

    def note_end(self, work: Work) -> None:
        if work.state == "returned" and work.kind == "tool":
            self.moments.reach(f"{work.moments[0]} returned")
        elif work.state == "returned" and work.kind == "callback":
            self.callbacks.append(work.name.rpartition(" ")[2])

    def note_overdue(self, seconds: float) -> None:
        for work in self.works:
            if work.kind == "callback" and work.is_running:
                limit = f"shutdown_process_timeout ({seconds:g} s)"
                self._report(Problem("lost", f"{work.name} would be cut off by {limit}{work.at}"))

    def is_work(self, task: asyncio.Task[Any]) -> bool:
        return any(work.task is task and work.is_running for work in self.works)

    def problems(self, *, so_far: bool = False) -> Iterator[Problem]:
        """With `so_far`, only the errors, since the call is still up."""
        for work in self.works:
            if so_far and work.state != "raised":
                continue
            if work.is_running:
                yield Problem("lost", f"{work.name} never finished, and was waiting{work.at}")
            elif work.state == "cancelled" and work.overlapped_the_end and not work.cancellable:
                yield Problem("lost", f"{work.name} was cancelled{work.at}")
            elif work.error is not None and not _is_expected(work, work.error):
                text = f"{work.name} raised {work.error!r}{work.at}"
                yield Problem("lost" if work.overlapped_the_end else "error", text, work.error)
            elif _result_is_missing(work):
                yield Problem("lost", f"{work.name} finished, but the history lacks its result")
        seen = [work.error for work in self.works]
        for task in self._failed_tasks:
            if not _is_unretrieved(task) or (error := task.exception()) is None or error in seen:
                continue
            if (own := _trace_of(error).own) and not _is_scripted(error):
                text = f"task {own[0].place.function} raised {error!r} at {own[-1].place}"
                yield Problem("error", f"{text}, and nothing awaited it", error)

    def _new_activity(
        self, original: Callable[..., None], activity: Any, agent: Agent, *args: Any, **kwargs: Any
    ) -> None:
        original(activity, agent, *args, **kwargs)
        if any(agent is known for known in self._agents):
            return
        self._agents.append(agent)
        for hook in HOOKS:
            self._patches.wrap(agent, hook, self._hook_runner(agent, hook))

    def _hook_runner(self, agent: Agent, hook: str) -> Callable[..., Any]:
        name = f"{type(agent).__name__}.{hook}"

        def run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self.is_work(asyncio.current_task()):  # type: ignore[arg-type]
                return original(*args, **kwargs)  # the application has called it itself
            work = self.begin("hook", name, name, hook)
            work.agent, work.session = agent, agent._activity.session if agent._activity else None
            if hook == "on_user_turn_completed":
                return work.call(original, *args, **kwargs)
            work.follow_task()
            return original(*args, **kwargs)

        return run

    def _prepare_tool(self, original: Callable[..., Any], *, fnc: Any, **kwargs: Any) -> Any:
        name = fnc.info.name
        try:
            arguments = original(fnc=fnc, **kwargs)
        except Exception as error:
            reason = " ".join(str(error).split())
            self._report(Problem("script", f"tool {name!r} refused its arguments: {reason}", error))
            raise
        context: RunContext[Any] = kwargs["call_ctx"]
        work = self._prepared = self.begin("tool", f"tool {name!r}", f"tool {name}")
        work.session, work.agent = context.session, context.session.current_agent
        work.call_id = context.function_call.call_id
        work.cancellable = ToolFlag.CANCELLABLE in fnc.info.flags
        return arguments

    def _run_tool(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Upstream calls a tool, or its mock, straight after it has prepared the arguments."""
        work, self._prepared = self._prepared, None
        if work is None:
            return original(*args, **kwargs)
        return work.call(original, *args, **kwargs)

    def _create_task(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        task = original(*args, **kwargs)
        task.add_done_callback(self._keep_if_failed)
        return task

    def _keep_if_failed(self, task: asyncio.Task[Any]) -> None:
        if _is_unretrieved(task):
            self._failed_tasks.append(task)


def raised_at(error: BaseException) -> Location | None:
    return _trace_of(error).place


def _trace_of(error: BaseException) -> Trace:
    return Trace.of_error(error).without("livekit.plugins.faults.")


def _is_unretrieved(task: asyncio.Task[Any]) -> bool:
    return task._log_traceback


def _is_scripted(error: BaseException | None) -> bool:
    """It is, or follows from, a failure that the test asked for."""
    while error is not None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, Refusal) or (frames and frames[-1].f_globals is vars(script)):
            return True
        error = error.__cause__ or error.__context__
    return False


def _is_expected(work: Work, error: BaseException) -> bool:
    if isinstance(error, ToolError) and (work.kind == "tool" or work.overlapped_the_end):
        return True  # an answer to the model, or how an AgentTask says that the caller has gone
    nobody_came = "room disconnected while waiting for participant" in str(error)
    return _is_scripted(error) or (nobody_came and work.overlapped_the_end)


def _result_is_missing(work: Work) -> bool:
    if work.call_id is None or work.session is None or work.result is None:
        return False
    parts = work.result if isinstance(work.result, (tuple, list)) else [work.result]
    if any(isinstance(part, Agent) for part in parts):
        return False  # a handoff that was interrupted is meant to leave no result
    outputs = [item for item in work.session.history.items if item.type == "function_call_output"]
    return not any(item.call_id.startswith(work.call_id) and not item.is_error for item in outputs)
