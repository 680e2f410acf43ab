"""Checks of what a fix assumes about upstream. Each mismatch is noted, in words, in `problems`.

Upstream's files as they were in a tested release need none. Any others are judged by their code.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from inspect import Parameter
from types import CodeType, ModuleType
from typing import Any

from . import bytecode, facts, record

PACKAGES = ("livekit.rtc", "livekit.agents")


class Checks:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.names: list[tuple[Any, str]] = []
        """Each class or module that the plan has named, with the name in it, for `make record`."""
        self.bodies: dict[str, CodeType] = {}
        self._is_known = all(record.is_recorded(name) for name in PACKAGES if name in sys.modules)

    def check(self, holds: object, problem: str) -> bool:
        if not holds:
            self.problems.append(problem)
        return bool(holds)

    def as_recorded(self, fix: str) -> None:
        """Upstream still has each attribute that this fix uses, and takes each call it makes."""
        release = getattr(sys.modules.get("livekit.agents"), "__version__", None)
        for fact in () if self._is_known else record.facts_for(fix, release):
            self.check(facts.holds(fact), f"this has changed: {fact}")

    def require(self, owner: Any, name: str) -> bool:
        self.names.append((owner, name))
        return hasattr(owner, name) or self.check(False, f"{owner.__name__}.{name} not found")

    def uses(self, owner: Any, name: str | None, *words: str) -> None:
        """A method, or with None any method of the class, has these names or strings in it."""
        if (name and not self.require(owner, name)) or self._is_known:
            return
        codes = [bytecode.upstream_function(owner, name).__code__] if name else None
        found = set().union(*map(bytecode.words, codes or bytecode.methods(owner)))
        label = f"{owner.__name__}.{name}" if name else owner.__name__
        self.problems += [f"{label} no longer uses {word!r}" for word in words if word not in found]

    def takes(self, owner: Any, name: str, *parameters: str) -> None:
        """For parameters that we pass or read by name, where types do not show it."""
        if self.require(owner, name) and not self._is_known:
            found = inspect.signature(bytecode.upstream_function(owner, name)).parameters
            label = f"{owner.__name__}.{name}"
            self.problems += [
                f"{label} no longer takes {p!r}" for p in parameters if p not in found
            ]

    def knows_body(self, owner: Any, name: str) -> None:
        """We do this function's work in its place, so a change to it would be dropped."""
        if not self.require(owner, name):
            return
        label, function = f"{owner.__name__}.{name}", bytecode.upstream_function(owner, name)
        if self.check(bytecode.is_upstreams(function), f"another library has replaced {label}"):
            self.bodies[label] = function.__code__
            known = record.RECORD["bodies"].get(label, ())
            is_same = self._is_known or bytecode.digest(function.__code__) in known
            self.check(is_same, f"{label} has a new body, or this Python compiles it differently")

    def task_makers(self, module: ModuleType) -> list[str]:
        """Each use of a way to create a task, such as `asyncio.gather`, if there is any doubt."""
        found = () if self._is_known else facts.task_makers(module.__name__).elements()
        return [way for _, way in found]

    def fits(self, owner: Any, name: str, wrapper: Callable[..., Any], *, skip: int) -> None:
        """Upstream has each parameter that `wrapper` names after its first `skip`."""
        if not self.require(owner, name) or self._is_known:
            return
        label, function = f"{owner.__name__}.{name}", bytecode.upstream_function(owner, name)
        if not self.check(callable(function), f"{label} is no longer a function"):
            return
        if inspect.iscoroutinefunction(wrapper):
            self.check(inspect.iscoroutinefunction(function), f"{label} is no longer async")
        theirs = list(inspect.signature(function).parameters.values())
        for index, ours in enumerate(list(inspect.signature(wrapper).parameters.values())[skip:]):
            if ours.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                continue
            candidates = theirs if ours.kind is Parameter.KEYWORD_ONLY else theirs[index:][:1]
            self.check(
                any((p.name, p.kind) == (ours.name, ours.kind) for p in candidates),
                f"{label} no longer has the {ours.kind.description} parameter {ours.name!r}",
            )
