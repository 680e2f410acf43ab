"""Holds one scripted call again and again, and hangs up at each of its moments in turn."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING

from .problems import CallIsOver, Problem
from .stage import Stage
from .work import Work

if TYPE_CHECKING:
    from .call import Call

Script = Callable[["Call"], Awaitable[object]]
Step = Callable[["Call"], object]

END = "the end of the script"


class Replay(Stage):
    """Its script has been seen to work."""

    fails_early = False


class _CutShort(Replay):
    """Its first cue is the sweep's."""

    def note_unused_script(self) -> None:
        self.problems.add(*self._missed(self.hang_up_cues[:1]))

    def _note_early_error(self, work: Work, error: BaseException) -> None:
        """The whole call has shown whether that error is expected."""


async def sweep(
    new_call: Callable[[type[Stage]], Call], script: Script, before: Step | None, check: Step | None
) -> dict[str, Call]:
    __tracebackhide__ = True
    whole = await hold_whole(new_call, script, before)
    await run_check(check, whole)

    calls = {}
    for moment in whole.moments:
        call = calls[moment] = new_call(_CutShort)
        call.hang_up_at(moment)
        await take(before, call)
        await hold(call, script)
        call._stage.problems.add(*_lost_words(call, whole))
        await run_check(check, call)
    calls[END] = whole
    if lines := list(_describe(calls)):
        raise AssertionError("\n".join(lines))
    return calls


async def hold_whole(
    new_call: Callable[[type[Stage]], Call], script: Script, before: Step | None
) -> Call:
    __tracebackhide__ = True
    whole = new_call(Stage)
    await take(before, whole)
    await hold(whole, script)
    if whole._stage.problems.unallowed("script"):
        whole._raise_if_any()
    return whole


async def hold(call: Call, script: Script) -> None:
    __tracebackhide__ = True
    stage = call._stage

    async def play() -> None:
        __tracebackhide__ = True
        await script(call)

    await call.__aenter__()
    task = asyncio.create_task(play())
    stage.add_own_task(task)
    try:
        if isinstance(stage, _CutShort):
            stage.on_hang_up.append(task.cancel)
            if stage.hanging_up:
                task.cancel()
        await asyncio.wait([task])
        if not task.cancelled() and (error := task.exception()) is not None:
            if not isinstance(stage, Replay):
                raise error
            if isinstance(stage, _CutShort) or not isinstance(error, CallIsOver):
                stage.problems.add(Problem("script", f"this time, the script raised {error!r}"))
    finally:
        task.cancel()
        await stage.stop()
    stage.note_unused_script()


async def take(step: Step | None, call: Call) -> None:
    if step is not None and inspect.isawaitable(result := step(call)):
        await result


async def run_check(check: Step | None, call: Call) -> None:
    try:
        await take(check, call)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        text = f"the check failed: {type(error).__name__}: {first_line}"
        call._stage.problems.add(Problem("lost", text))


def _lost_words(call: Call, whole: Call) -> Iterator[Problem]:
    """Words that the application drops from a whole call too are not lost."""
    line = call._stage.callers_line
    for words in line.transcribed if line else ():
        if words in _callers_words(whole) and words not in _callers_words(call):
            yield Problem(
                "lost", f"the caller's {words!r} was transcribed, but is not in the history"
            )


def _callers_words(call: Call) -> str:
    messages = [item for item in call.history.items if item.type == "message"]
    return " ".join(item.text_content or "" for item in messages if item.role == "user")


def _describe(calls: dict[str, Call]) -> Iterator[str]:
    moments_of: dict[Problem, list[str]] = {}
    for moment, call in calls.items():
        for problem in call._stage.problems.unallowed():
            moments_of.setdefault(problem, []).append(moment)
    if not (bad := {moment for moments in moments_of.values() for moment in moments}):
        return
    yield f"hanging up went wrong at {len(bad)} of {len(calls)} moments:"
    for problem, moments in moments_of.items():
        yield f"  {problem}"
        everywhere = len(moments) == len(calls)
        yield "    at " + ("every moment" if everywhere else ", ".join(map(repr, moments)))
    yield from dict.fromkeys(note for call in calls.values() for note in call._stage.notes())
