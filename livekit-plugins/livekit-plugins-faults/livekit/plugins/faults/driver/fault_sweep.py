"""Holds one scripted call again and again, and breaks each provider at each moment in turn."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .breakage import EVERY, POINTS, START, Fault, How, kind_of
from .problems import Problem, choices
from .stage import Stage
from .sweep import Replay, Script, Step, hold, hold_whole, run_check, take

if TYPE_CHECKING:
    from .call import Call

# When a connection that is only listening may be lost.
_STATES = re.compile(r"(caller speaks|thinking|speaking|listening|handoff|tool \w+)( #\d+)?")
_MOST_LISTED = 20


class Choice(NamedTuple):
    """See `Call.sweep_faults`."""

    providers: Sequence[str] | None
    hows: Sequence[How]
    for_good: Sequence[bool]
    moments: Sequence[str] | None


class FaultSweep(dict[Fault, "Call"]):
    """The call that each fault gave. Printed, it says what was heard, and after what wait."""

    def __str__(self) -> str:
        return "\n".join(_row(fault, call) for fault, call in self.items())


class _Broken(Replay):
    """Once a provider has broken, the conversation may leave the script."""

    def note_mistake(self, problem: Problem) -> None:
        """The whole call has shown that the script is sound."""

    def note_unused_script(self) -> None:
        self.note_unused_breakages()


async def sweep_faults(
    new_call: Callable[[type[Stage]], Call],
    script: Script,
    before: Step | None,
    check: Step | None,
    choice: Choice,
) -> FaultSweep:
    __tracebackhide__ = True
    whole = await hold_whole(new_call, script, before)
    whole._raise_if_any()
    calls = FaultSweep()
    for fault in list(_faults(whole, choice)):
        call = calls[fault] = new_call(_Broken)
        await take(before, call)
        call.break_at(fault.moment, fault.provider, fault.how, for_good=fault.for_good)
        await hold(call, script)
        await run_check(check, call)
    if not calls:
        raise ValueError("nothing to sweep: the call has no stand-in with such a fault")
    if lines := list(_describe(calls)):
        raise AssertionError("\n".join(lines))
    return calls


def _faults(whole: Call, choice: Choice) -> Iterator[Fault]:
    known = _providers(whole)
    for provider in known if choice.providers is None else choice.providers:
        if not _names(whole, provider):
            raise ValueError(f"the call uses no provider {provider!r}; {choices(provider, known)}")
        for how, for_good in itertools.product(choice.hows, choice.for_good):
            if choice.providers is None and provider.startswith(EVERY) and not for_good:
                continue
            fault = Fault(START, provider, how, for_good)
            for moment in _moments(whole, fault) if choice.moments is None else choice.moments:
                yield fault._replace(moment=moment)


def _providers(whole: Call) -> list[str]:
    """Those that a healthy call uses. A backup only matters when all of its kind are down."""
    stand_ins = whole._stage.stand_ins.by_name
    providers = []
    for kind in POINTS:
        used = _names(whole, EVERY + kind)
        has_several = sum(stand_in.kind == kind for stand_in in stand_ins.values()) > 1
        providers += [*used, EVERY + kind] if used and has_several else used
    return providers


def _names(whole: Call, provider: str) -> list[str]:
    kind, stand_ins = kind_of(provider), whole._stage.stand_ins.by_name
    return [
        name
        for name, stand_in in stand_ins.items()
        if stand_in.kind == kind and provider in (name, EVERY + kind)
        if any(whole.faults.visits(f"{name}.{step}") for step in POINTS[kind].asked)
    ]


def _moments(whole: Call, fault: Fault) -> list[str]:
    """One for each different call that the fault can give: most show only at the next request."""
    own = tuple(f"{name}." for name in _names(whole, fault.provider))
    requests = [moment for moment in whole.moments if moment.startswith(own)]
    states = [moment for moment in whole.moments if _STATES.fullmatch(moment)]
    if fault.kind == "stt" and fault.how == "stalls":
        return [START, *(moment for moment in states if moment.startswith("caller speaks"))]
    is_idle_too = fault.kind == "stt" or (fault.kind == "realtime" and fault.for_good)
    return [START, *states] if is_idle_too and fault.how == "fails" else requests


def _row(fault: Fault, call: Call) -> str:
    ending = "" if call.ending == "caller hung up" else f", then {call.ending}"
    return f"{fault}: waited {call.longest_dead_air:g} s, heard {call.heard}{ending}"


def _describe(calls: FaultSweep) -> Iterator[str]:
    bad = {fault: call for fault, call in calls.items() if call._stage.problems.unallowed()}
    if not bad:
        return
    yield f"the call went wrong with {len(bad)} of {len(calls)} faults:"
    for fault, call in itertools.islice(bad.items(), _MOST_LISTED):
        yield f"  {_row(fault, call)}"
        yield from (f"    {problem}" for problem in call._stage.problems.unallowed())
    if len(bad) > _MOST_LISTED:
        yield f"  and {len(bad) - _MOST_LISTED} more: allow the problems, and print the result"
    yield from dict.fromkeys(note for call in bad.values() for note in call._stage.notes())
