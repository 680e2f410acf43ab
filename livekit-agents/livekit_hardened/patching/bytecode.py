"""Reads code objects, which hold no comments and are there even where the source is not."""

from __future__ import annotations

import bisect
import dis
import functools
import hashlib
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

_PADDING = ("NOP", "EXTENDED_ARG", "NOT_TAKEN")


def upstream_function(owner: Any, name: str) -> Any:
    """Under its decorators, our wrappers and those of instrumentation."""
    function = inspect.unwrap(getattr(owner, name, lambda: None))
    if not is_upstreams(function):  # a wrapper that does not say what it wraps still holds it
        for cell in getattr(function, "__closure__", None) or ():
            if getattr(cell.cell_contents, "__name__", None) == name:
                return inspect.unwrap(cell.cell_contents)
    return function


def is_upstreams(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("livekit.")


@functools.cache
def methods(owner: Any) -> list[CodeType]:
    bases = getattr(owner, "__mro__", ())
    members = (
        (cls, name) for cls in bases for name, m in vars(cls).items() if inspect.isfunction(m)
    )
    return [f.__code__ for m in members if inspect.isfunction(f := upstream_function(*m))]


def nested(code: CodeType, path: str = "") -> Iterator[tuple[str, CodeType]]:
    """This code and all that is defined in it, each with its dotted name."""
    yield path, code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            # Which comprehensions have code of their own depends on the Python.
            name = "" if inner.co_name.startswith("<") else inner.co_name
            yield from nested(inner, f"{path}.{name}".strip("."))


@functools.cache
def words(code: CodeType) -> set[object]:
    """Its names and constants."""
    found: set[object] = set()
    for _, inner in nested(code):
        found.update(inner.co_names, inner.co_varnames, inner.co_cellvars, [inner.co_name])
        for constant in inner.co_consts:
            found.update(constant if isinstance(constant, (tuple, frozenset)) else [constant])
    return found


@functools.cache
def fields_set_by(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}


def lookups(code: CodeType, names: tuple[str, ...]) -> Iterator[tuple[object, str, object]]:
    """Each use of one of these names: the name before its dot, if any; itself; and its line."""
    if not set(names).isdisjoint(code.co_names):
        for before, step in itertools.pairwise(_steps(code)):
            if step.opcode in dis.hasname and step.argval in names:
                owner = before.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
                yield (
                    owner,
                    step.argval,
                    next(n for _, end, n in code.co_lines() if step.offset < end),
                )


def digest(code: CodeType) -> str:
    """Of what it does, whatever its comments, docstring and place. It differs between Pythons."""
    steps = _steps(code)
    place = functools.partial(bisect.bisect_left, [step.offset for step in steps])

    def argument(step: dis.Instruction) -> object:
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            return place(step.argval)
        if isinstance(step.argval, frozenset):
            return sorted(map(repr, step.argval))
        return digest(step.argval) if isinstance(step.argval, CodeType) else step.argval

    handlers = getattr(dis.Bytecode(code), "exception_entries", ())  # from Python 3.11
    outline = (
        code.co_varnames[: code.co_argcount + code.co_kwonlyargcount],
        [(step.opname, argument(step)) for step in steps],
        sorted({(place(h.start), place(h.end), place(h.target)) for h in handlers}),
    )
    return hashlib.sha256(repr(outline).encode()).hexdigest()[:10]


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
