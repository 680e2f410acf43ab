"""The ways in which a provider goes down, as faults at its points."""

from __future__ import annotations

import asyncio
import re
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from .problems import Problem, choices

if TYPE_CHECKING:
    from .stage import Stage

How = Literal["fails", "stalls", "drops"]
HOWS: tuple[How, ...] = get_args(How)
START = "start"
EVERY = "every "


class _Points(NamedTuple):
    asked: tuple[str, ...]
    """Where the provider is given something to do."""
    answering: str
    """Where it has begun to deliver."""


POINTS = {
    "stt": _Points(("connect", "frame", "recognize"), "transcript"),
    "llm": _Points(("request",), "chunk"),
    "tts": _Points(("stream", "synthesize"), "frame"),
    "realtime": _Points(("reply",), "frame"),
}


class Fault(NamedTuple):
    """The arguments of `Call.break_at`."""

    moment: str
    provider: str
    how: How
    for_good: bool

    @property
    def kind(self) -> str:
        return kind_of(self.provider)

    def __str__(self) -> str:
        lasting = "for good" if self.for_good else "once"
        return f"{self.provider} {self.how} {lasting} at {self.moment!r}"


def kind_of(provider: str) -> str:
    match = re.fullmatch(rf"{EVERY}(\D+)|(\D+)\d*", provider)
    if match is None or (kind := match[1] or match[2]) not in POINTS:
        raise ValueError(f'a provider is such as "llm", "tts2" or "every stt", not {provider!r}')
    return kind


def check_how(how: str) -> None:
    if how not in HOWS:
        raise ValueError(f"a provider {', '.join(map(repr, HOWS))}, and not {how!r}")


class Breakage:
    def __init__(self, stage: Stage, fault: Fault) -> None:
        check_how(fault.how)
        self._stage, self._fault, self._points = stage, fault, POINTS[fault.kind]
        self._has_come = self._has_matched = False
        if fault.moment == START and not stage.has_begun:
            self._begin()
        else:
            stage.moments.cue(fault.moment, self._begin)

    def problem(self) -> Problem | None:
        stage, fault = self._stage, self._fault
        if not self._has_come:
            return Problem("script", stage.moments.missed(fault.moment))
        if not self._has_matched:
            advice = choices(fault.provider, stage.stand_ins.by_name)
            return Problem("script", f"the call had no provider {fault.provider!r}; {advice}")
        return None

    def _begin(self) -> None:
        self._has_come = True
        self._stage.stand_ins.for_each(self._break)

    def _break(self, provider: Any) -> None:
        fault, faults = self._fault, self._stage.faults
        if fault.provider not in (provider._label, EVERY + provider.kind):
            return
        self._has_matched = True
        if fault.how == "fails":
            self._fail(provider)
        elif fault.how == "stalls":
            faults._outage(self._asked(provider), "hang", None if fault.for_good else 1)
        elif fault.for_good:
            faults._outage([self._answering(provider)], "fail", 1, lambda: self._fail(provider))
        else:
            faults._outage([self._answering(provider)], "fail", 1)

    def _fail(self, provider: Any) -> None:
        """A provider that holds a connection need not be asked anything in order to fail."""
        stage, for_good = self._stage, self._fault.for_good
        if provider.kind == "realtime" and for_good:

            def disconnect() -> None:
                asyncio.get_running_loop().call_soon(provider.disconnect)

            stage.faults._outage(self._asked(provider), "fail", None, disconnect)
            return disconnect()
        stage.faults._outage(self._asked(provider), "fail", None if for_good else 1)
        for line in stage.lines if provider.kind == "stt" else ():
            line.microphone.tick()

    def _asked(self, provider: Any) -> list[str]:
        return [f"{provider.label}.{step}" for step in self._points.asked]

    def _answering(self, provider: Any) -> str:
        return f"{provider.label}.{self._points.answering}"
