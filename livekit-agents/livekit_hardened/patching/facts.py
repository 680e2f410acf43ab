"""One thing that a fix relies on in upstream, written as a line of text.

livekit.agents.job:JobContext._room        the class has this attribute, or sets this field
livekit.agents.job:JobContext.f(_, a=)     this plain method takes such arguments
async livekit.agents.job:JobContext.f()    this async one does
livekit.agents.job:f uses asyncio.gather*2 this function has at least two such calls
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import re
import sys
from collections import Counter
from types import CodeType
from typing import Any

from . import bytecode
from .modules import TASK_MAKERS

_FACT = re.compile(r"(async )?([\w.]+):([\w.]+)(?:\((.*)\))?(?: uses (\S+)\*(\d+))?")


@functools.cache
def holds(fact: str) -> bool:
    match: Any = _FACT.fullmatch(fact)
    is_async, module, path, arguments, maker, times = match.groups()
    if maker:
        return task_makers(module)[path, maker] >= int(times)
    *outer, name = path.split(".")
    if module not in sys.modules:  # importing it may need an extra, and be slow
        return name in bytecode.words(_code_of(module))
    owner: Any = sys.modules[module]
    for part in outer:
        owner = getattr(owner, part, None)
    if arguments is None or not has(owner, name):
        return has(owner, name)
    function = bytecode.upstream_function(owner, name)
    given = arguments.split(", ") if arguments else []
    try:
        keywords = {argument[:-1]: None for argument in given if argument != "_"}
        inspect.signature(function).bind(*[None] * given.count("_"), **keywords)
    except (TypeError, ValueError):
        return False
    return inspect.iscoroutinefunction(function) == bool(is_async)


def has(owner: Any, name: str) -> bool:
    if hasattr(owner, name) or name in getattr(owner, "__pydantic_fields__", ()):
        return True
    mentions = (code for code in bytecode.methods(owner) if name in code.co_names)
    return any(name in bytecode.fields_set_by(code) for code in mentions)


@functools.cache
def task_makers(module: str) -> Counter[tuple[str, str]]:
    """How often each function of the module uses each way to create a task."""
    return Counter(
        (function, f"{owner}.{name}" if owner == "asyncio" else name)
        for function, code in bytecode.nested(_code_of(module))
        # Once a line, since a `finally` block is compiled more than once.
        for owner, name, _ in set(bytecode.lookups(code, (*TASK_MAKERS, "TaskGroup")))
    )


def _code_of(module: str) -> CodeType:
    spec: Any = importlib.util.find_spec(module)
    code: CodeType = spec.loader.get_code(module) if spec else compile("", module, "exec")
    return code
