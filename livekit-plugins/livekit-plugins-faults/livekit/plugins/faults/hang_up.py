"""Hangs up on an application's own agent. Behind the `hang_up` pytest fixture."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from livekit.agents import NOT_GIVEN, Agent, AgentSession, llm

from livekit_hardened import CloseReport

from .driver.aftermath import unvisited_points
from .driver.call import Call
from .driver.patches import Patches
from .driver.stage import Options, Stage
from .driver.stand_ins import StandIns
from .driver.work import HOOKS, Work
from .llm import ToolCall
from .script import Faults
from .session import session_options
from .virtual_time import run

AgentSource = Agent | Callable[[], Agent]
_Approach = Callable[[Call], Awaitable[object]]

_LONG_REPLY = " ".join(["word"] * 100)


class _Stage(Stage):
    """Its session has exactly the options given, and nothing else in the process is replaced."""

    stock_reply = "Hello."
    fails_early = False

    def _build_session(
        self, stand_ins: StandIns, patches: Patches
    ) -> tuple[AgentSession[Any], Agent]:
        options = {"llm": stand_ins.make(llm.LLM), **self.options.session_options}
        session: AgentSession[Any] = AgentSession(**session_options(self.faults, (), options))
        _keep_offline(session)
        return session, self._make_agent()

    def _hang_up_soon(self, moment: str) -> None:
        # All that takes no time happens first.
        asyncio.get_running_loop().call_later(0.001, self._cut_short, moment)

    def busy_work(self) -> list[Work]:
        """An `on_enter` that is still at work does not hold up the test's one turn."""
        return super().busy_work() if self.hang_up_cues else []


class HangUp:
    """Each `during_*` method holds one call, and returns its report or raises `AssertionError`.

    Further keyword arguments, such as `userdata`, go to `AgentSession`.
    """

    def __init__(self) -> None:
        self.faults = Faults()
        """The script of the call's providers. Your own code can visit its points too."""
        self.allow_forced = False
        """Accept a close that outlasted `drain`, provided that it left nothing behind."""
        self.grace = 5.0
        """Seconds after the close within which the application's own tasks must have ended."""
        self.virtual_time = True
        """Skip ahead whenever only a timer can end a wait."""

    def during_tool(
        self,
        agent: AgentSource,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> CloseReport:
        """The model calls the tool, and the caller hangs up at the tool's first wait."""
        __tracebackhide__ = True

        async def approach(call: Call) -> None:
            call.hang_up_at(f"tool {name}")
            call.script(ToolCall(name, arguments or {}))
            call.session.generate_reply(user_input="Go ahead.")

        return self._call(agent, f"tool {name!r}", approach, options)

    def during_hook(self, agent: AgentSource, name: str, **options: Any) -> CloseReport:
        """The caller hangs up at the hook's first wait. For `on_exit`, the hang-up runs it."""
        __tracebackhide__ = True
        if name not in HOOKS:
            raise ValueError(f"unknown hook {name!r}: choose from {', '.join(HOOKS)}")

        async def approach(call: Call) -> None:
            if name == "on_exit":
                await call.hang_up()
            else:
                call.hang_up_at(name)
                await call.say("Hello.")

        return self._call(agent, f"hook {name}", None if name == "on_enter" else approach, options)

    def during_reply(self, agent: AgentSource, **options: Any) -> CloseReport:
        """The caller hangs up as a long reply starts to play."""
        __tracebackhide__ = True

        async def approach(call: Call) -> None:
            call.hang_up_at("speaking")
            call.script(_LONG_REPLY)
            call.session.generate_reply(user_input="Tell me more.")

        return self._call(agent, "a reply", approach, options)

    def _call(
        self, agent: AgentSource, moment: str, approach: _Approach | None, options: dict[str, Any]
    ) -> CloseReport:
        """With no `approach`, the moment is the first agent's `on_enter`."""
        __tracebackhide__ = True
        if _loop_is_running():
            raise RuntimeError(
                "hang_up runs its own event loop, so it needs a plain `def` test. In an async "
                "test, use `async with livekit.plugins.faults.Call(agent) as call` and "
                "`call.hang_up_at(moment)`."
            )
        settings = Options(self.grace, self.virtual_time, network=True, session_options=options)
        stage = _Stage(agent, settings, self.faults)
        call = Call._on(stage)
        if approach is None:
            call.hang_up_at("on_enter")

        async def hold() -> None:
            await call.__aenter__()
            try:
                if approach is not None and not any(stage.start_failure()):
                    await approach(call)
                    await stage.settle()
            finally:
                await stage.stop()

        run(hold(), virtual_time=False)  # the stage has its own clock
        report = call.close_report
        problems = dict.fromkeys(self._problems(stage, moment, report))
        if report is None or problems:
            lines = "\n  ".join([*problems, *stage.notes()])
            message = f"hanging up during {moment}:\n  {lines}\n{report or ''}"
            raise AssertionError(message) from stage.problems.cause
        return report

    def _problems(self, stage: Stage, moment: str, report: CloseReport | None) -> Iterator[str]:
        """The close report judges the tools and hooks, so their errors only explain a miss."""
        if report is None:
            yield "no close report: is the teardown fix active?"
        elif not report.complete or self._is_bad(report):
            yield "the close was degraded"
        came = all(cue.came for cue in stage.hang_up_cues)
        if moment == "hook on_exit":
            came = any("on_exit" in work.moments for work in stage.watch.works)
        if not came:
            yield f"the call never reached {moment}"
        for problem in (*stage.problems.found, *unvisited_points(self.faults)):
            if problem.kind == "leaked":
                yield problem.text if problem.text.startswith("left") else f"leaked {problem.text}"
            elif problem.kind == "script" or not came or problem.text.startswith("aclose()"):
                yield problem.text
        yield from (problem.text for problem in stage.start_failure())

    def _is_bad(self, report: CloseReport) -> bool:
        failed = any(step.outcome == "failed" for step in report.steps)
        return failed or ((report.degraded or report.slow) and not self.allow_forced)


def _keep_offline(session: Any) -> None:
    """An agent's own models, and those of the agents it hands off to, would dial out."""
    start_agent = session._update_activity

    def without_own_models(agent: Any, **kwargs: Any) -> Any:
        for model in ("stt", "vad", "llm", "tts", "turn_detection", "interruption_detection"):
            setattr(agent, f"_{model}", NOT_GIVEN)
        return start_agent(agent, **kwargs)

    session._update_activity = without_own_models


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
