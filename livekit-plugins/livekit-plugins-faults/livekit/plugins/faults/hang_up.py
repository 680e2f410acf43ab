"""Hangs up on an application's own agent. Behind the `hang_up` pytest fixture."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from livekit.agents import NOT_GIVEN, Agent, AgentSession

from livekit_hardened import CloseReport, close_report
from livekit_hardened.aio import stacks

from .llm import ToolCall
from .script import Faults
from .session import offline_session
from .virtual_time import run

AgentSource = Agent | Callable[[], Agent]
_Approach = Callable[[AgentSession[Any], Agent, asyncio.Event], Awaitable[None]]

_HOOKS = ("on_enter", "on_user_turn_completed", "on_exit")
_LONG_REPLY = " ".join(["word"] * 100)
_PATIENCE = 120.0  # for each stage; longer than any close at the default budgets


class HangUp:
    """Each `during_*` method holds one call, and returns its report or raises `AssertionError`.

    Further keyword arguments, such as `userdata`, go to `AgentSession`.
    """

    def __init__(self) -> None:
        self.faults = Faults()
        """The script of the call's providers. Your own code can visit its points too."""
        self.allow_forced = False
        """Accept a close that ran out of `drain`, provided that it left nothing behind."""
        self.grace = 5.0
        """Seconds after the close within which the application's own tasks must have ended."""
        self.virtual_time = True
        """Turn this off if the agent uses sockets or child processes."""

    def during_tool(
        self,
        agent: AgentSource,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> CloseReport:
        """The model calls the tool, and the caller hangs up at the tool's first wait."""
        __tracebackhide__ = True
        replies: list[str | ToolCall] = []

        async def approach(session: AgentSession[Any], agent: Agent, there: asyncio.Event) -> None:
            def on_item(item: Any) -> None:
                if item.type == "function_call" and item.name == name:
                    there.set()

            await _start_and_greet(session, agent)
            replies.append(ToolCall(name, arguments or {}))
            session.generate_reply(user_input="Go ahead.")._add_item_added_callback(on_item)

        return self._call(agent, f"tool {name!r}", approach, replies, options)

    def during_hook(self, agent: AgentSource, name: str, **options: Any) -> CloseReport:
        """The caller hangs up at the hook's first wait. For `on_exit`, the hang-up runs it."""
        __tracebackhide__ = True
        if name not in _HOOKS:
            raise ValueError(f"unknown hook {name!r}: choose from {', '.join(_HOOKS)}")

        async def approach(session: AgentSession[Any], agent: Agent, there: asyncio.Event) -> None:
            hook = getattr(agent, name)

            async def announced(*args: Any, **kwargs: Any) -> None:
                there.set()
                await hook(*args, **kwargs)

            setattr(agent, name, announced)
            if name == "on_enter":
                await session.start(agent)
                return
            await _start_and_greet(session, agent)
            if name == "on_exit":
                there.set()
            else:
                session.input.audio.say("Hello.")  # type: ignore[union-attr]

        return self._call(agent, f"hook {name}", approach, [], options)

    def during_reply(self, agent: AgentSource, **options: Any) -> CloseReport:
        """The caller hangs up as a long reply starts to play."""
        __tracebackhide__ = True
        replies: list[str | ToolCall] = []

        async def approach(session: AgentSession[Any], agent: Agent, there: asyncio.Event) -> None:
            await _start_and_greet(session, agent)
            session.on(
                "agent_state_changed", lambda e: there.set() if e.new_state == "speaking" else None
            )
            replies.append(_LONG_REPLY)
            session.generate_reply(user_input="Tell me more.")

        return self._call(agent, "a reply", approach, replies, options)

    def _is_bad(self, report: CloseReport) -> bool:
        failed = any(step.outcome == "failed" for step in report.steps)
        return failed or (report.degraded and not self.allow_forced)

    def _call(
        self,
        source: AgentSource,
        moment: str,
        approach: _Approach,
        replies: list[str | ToolCall],
        options: dict[str, Any],
    ) -> CloseReport:
        __tracebackhide__ = True

        async def call() -> tuple[CloseReport | None, list[str]]:
            tasks_before = asyncio.all_tasks()
            script = iter(lambda: replies.pop() if replies else "Hello.", None)
            session = offline_session(self.faults, script, **options)
            _keep_offline(session)
            there = asyncio.Event()
            await approach(session, source if isinstance(source, Agent) else source(), there)
            problems = [] if await _ends(there.wait()) else [f"the call never reached {moment}"]
            await asyncio.sleep(0.001)  # the tool or hook runs up to its first wait
            if not await _ends(session.aclose()):
                problems.append(f"aclose() did not return within {_PATIENCE:g} s")
            await _ends(_late_work(session))
            if left := asyncio.all_tasks() - tasks_before:
                await asyncio.wait(left, timeout=self.grace)
            problems += sorted(map(_describe, asyncio.all_tasks() - tasks_before))
            problems += [f"left open: {name}" for name in self.faults.still_open]
            self.faults.recover()
            return close_report(session), problems

        report, problems = run(call(), virtual_time=self.virtual_time)
        if report is None:
            problems.insert(0, "no close report: is the teardown fix active?")
        elif not report.complete or self._is_bad(report):
            problems.insert(0, "the close was degraded")
        if report is None or problems:
            lines = "\n  ".join(problems)
            raise AssertionError(f"hanging up during {moment}:\n  {lines}\n{report or ''}")
        return report


def _keep_offline(session: Any) -> None:
    """An agent's own models, and those of the agents it hands off to, would dial out."""
    start_agent = session._update_activity

    def without_own_models(agent: Any, **kwargs: Any) -> Any:
        for model in ("stt", "vad", "llm", "tts", "turn_detection", "interruption_detection"):
            setattr(agent, f"_{model}", NOT_GIVEN)
        return start_agent(agent, **kwargs)

    session._update_activity = without_own_models


async def _start_and_greet(session: AgentSession[Any], agent: Agent) -> None:
    await session.start(agent)
    await asyncio.sleep(0.01)  # on_enter begins its greeting, if it has one
    if speech := session.current_speech:
        await _ends(speech.wait_for_playout())


async def _late_work(session: AgentSession[Any]) -> None:
    while (report := close_report(session)) and any(s.outcome == "running" for s in report.steps):
        await asyncio.sleep(0.1)


async def _ends(work: Awaitable[object]) -> bool:
    task = asyncio.ensure_future(work)
    await asyncio.wait([task], timeout=_PATIENCE)
    if task.cancel():
        await asyncio.wait([task], timeout=0.01)
        return False
    task.result()
    return True


def _describe(task: asyncio.Task[Any]) -> str:
    name = getattr(task.get_coro(), "__qualname__", task.get_name())
    return f"leaked task {name}, waiting at {stacks.waiting_at(task)}"
