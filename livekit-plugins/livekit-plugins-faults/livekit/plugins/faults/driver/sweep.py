"""Holds one scripted call again and again, and hangs up at each of its moments in turn."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from .aftermath import callers_words
from .problems import Problem

if TYPE_CHECKING:
    from .call import Call

Script = Callable[["Call"], Awaitable[object]]
Step = Callable[["Call"], object]

END = "the end of the script"


async def sweep(
    new_call: Callable[[], Call], script: Script, before: Step | None, check: Step | None
) -> dict[str, Call]:
    __tracebackhide__ = True
    whole = new_call()
    await _take(before, whole)
    await whole._hold(script, rehearsed=False)
    whole._raise_if_any("script")
    calls = {END: whole}
    found = {END: await _problems_of(whole, check)}
    for moment in whole.moments:
        call = calls[moment] = new_call()
        await _take(before, call)
        call.hang_up_at(moment)
        await call._hold(script, rehearsed=True)
        call._expect_in_history(callers_words(whole.history))
        found[moment] = await _problems_of(call, check)

    moments_of: dict[Problem, list[str]] = {}
    for moment in [*whole.moments, END]:
        for problem in found[moment]:
            moments_of.setdefault(problem, []).append(moment)
    if not moments_of:
        return calls
    lines = [f"hanging up went wrong at {sum(map(bool, found.values()))} of {len(found)} moments:"]
    for problem, moments in moments_of.items():
        where = "every moment" if len(moments) == len(found) else ", ".join(map(repr, moments))
        lines += [f"  {problem}", f"    at {where}"]
    raise AssertionError("\n".join(lines))


async def _take(step: Step | None, call: Call) -> None:
    if step is not None and inspect.isawaitable(result := step(call)):
        await result


async def _problems_of(call: Call, check: Step | None) -> list[Problem]:
    try:
        await _take(check, call)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        call._report(Problem("lost", f"the check failed: {type(error).__name__}: {first_line}"))
    return call._unallowed()
