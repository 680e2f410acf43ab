"""Checks of what a fix assumes about upstream. Each mismatch is noted, in words, in `problems`."""

from __future__ import annotations

import dis
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable
from inspect import Parameter
from types import CodeType, ModuleType
from typing import Any

from .replaced_bodies import REVIEWED

_STORE_ATTR = dis.opmap["STORE_ATTR"]


class Checks:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.names: list[tuple[Any, str]] = []
        """Each class or module that was checked, with the name that was looked for."""

    def check(self, holds: object, problem: str) -> bool:
        if not holds:
            self.problems.append(problem)
        return bool(holds)

    def require(self, owner: Any, *names: str) -> bool:
        """Attributes of a class or module, or fields that the class's methods set."""
        self.names += [(owner, name) for name in names]
        missing = [name for name in names if not _has(owner, name)]
        self.problems += [f"{owner.__name__}.{name} not found" for name in missing]
        return not missing

    def uses(self, owner: Any, name: str | None, *words: str) -> None:
        """A method, or with None any method of the class, has these names or strings in it."""
        if name is None:
            codes, label = _methods(owner), owner.__name__
        elif self.require(owner, name):
            codes, label = [upstream_function(owner, name).__code__], f"{owner.__name__}.{name}"
        else:
            return
        found = set().union(*map(_words, codes))
        self.problems += [f"{label} no longer uses {word!r}" for word in words if word not in found]

    def knows_body(self, owner: Any, name: str) -> None:
        """We do this function's work in its place, so a change to it would be dropped."""
        if self.require(owner, name) and (digest := body_digest(upstream_function(owner, name))):
            label = f"{owner.__name__}.{name}"
            self.check(digest in REVIEWED.get(label, ()), f"{label} has a new body ({digest})")

    def fits(self, owner: Any, name: str, wrapper: Callable[..., Any], *, skip: int) -> None:
        """Upstream has each parameter that `wrapper` names after its first `skip`."""
        if not self.require(owner, name):
            return
        label, function = f"{owner.__name__}.{name}", upstream_function(owner, name)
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


@functools.lru_cache(maxsize=1)
def source_of(module: ModuleType) -> str:
    """Empty where only bytecode was installed, which leaves just the other checks."""
    return module.__loader__.get_source(module.__name__) or ""  # type: ignore[union-attr]


def body_digest(function: Any) -> str | None:
    """The same on every Python, and whatever the layout and the comment lines."""
    code = "".join(_text_of(function).split())
    return hashlib.sha256(code.encode()).hexdigest()[:10] if code else None


def _text_of(function: Any) -> str:
    lines = source_of(sys.modules[function.__module__]).splitlines(keepends=True)
    block = inspect.getblock(lines[function.__code__.co_firstlineno - 1 :]) if lines else []
    return "".join(line for line in block if not line.lstrip().startswith("#"))


def upstream_function(owner: Any, name: str) -> Any:
    """Upstream's own, under its decorators, our wrappers and those of instrumentation."""
    function = inspect.unwrap(getattr(owner, name, lambda: None))
    if not str(getattr(function, "__module__", "")).startswith("livekit."):
        # A wrapper that does not say what it wraps still holds it.
        for cell in getattr(function, "__closure__", None) or ():
            if getattr(cell.cell_contents, "__name__", None) == name:
                return inspect.unwrap(cell.cell_contents)
    return function


def code_of(owner: Any, name: str) -> CodeType:
    code: CodeType = upstream_function(owner, name).__code__
    return code


def _has(owner: Any, name: str) -> bool:
    if hasattr(owner, name) or name in getattr(owner, "__pydantic_fields__", ()):
        return True
    return any(name in code.co_names and name in _fields_set_by(code) for code in _methods(owner))


@functools.cache
def _methods(owner: Any) -> list[CodeType]:
    codes = []
    for cls in getattr(owner, "__mro__", ()):
        for name, member in vars(cls).items():
            if inspect.isfunction(member) and inspect.isfunction(
                own := upstream_function(cls, name)
            ):
                codes.append(own.__code__)
    return codes


@functools.cache
def _fields_set_by(code: CodeType) -> set[str]:
    """From the raw bytes: `dis.get_instructions` would add a twentieth to upstream's import."""
    fields, high, raw = set(), 0, code.co_code
    for operation, argument in zip(raw[::2], raw[1::2], strict=True):
        if operation == _STORE_ATTR:
            fields.add(code.co_names[high | argument])
        high = (high | argument) << 8 if operation == dis.EXTENDED_ARG else 0
    return fields


@functools.cache
def _words(code: CodeType) -> set[object]:
    words: set[object] = {*code.co_names, *code.co_varnames, *code.co_cellvars}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            words |= _words(constant)
        else:
            words.update(constant if isinstance(constant, (tuple, frozenset)) else [constant])
    return words
