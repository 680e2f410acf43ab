"""One function in a method's place, made of what each fix has asked for."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple

from .bytecode import upstream_function

Original = Callable[..., Any]
"""The function being wrapped, which a wrapper receives as its first argument."""

_is_async = inspect.iscoroutinefunction


class Kind(enum.Enum):
    WRAPPER = enum.auto()
    BARE_WRAPPER = enum.auto()
    DECORATOR = enum.auto()
    NOTE = enum.auto()
    AROUND = enum.auto()


class Layer(NamedTuple):
    kind: Kind
    function: Callable[..., Any]


class Method:
    def __init__(self, owner: Any, name: str, on_error: Callable[[str], object]) -> None:
        self._owner, self._name, self._on_error = owner, name, on_error
        self._body = self._installed = self._own_or_inherited()
        self.layers: list[Layer] = []

    @property
    def is_in_place(self) -> bool:
        """False if another library has since wrapped it. Further layers then go around that."""
        return vars(self._owner).get(self._name) is self._installed

    def replace_body(self, body: Callable[..., Any]) -> None:
        theirs = upstream_function(self._owner, self._name)
        if theirs is self._body or self._name not in vars(self._owner):
            self._body = functools.wraps(self._body)(body)
            self._install()
        else:
            _redirect(theirs, body)

    def add(self, layer: Layer) -> None:
        self.layers.append(layer)
        self._install()

    def _install(self) -> None:
        """Only the outside has to look like upstream's method, so inner layers add no frames."""
        function, notes = self._body, list[Callable[..., object]]()
        for kind, ours in self.layers:
            if kind is Kind.NOTE:
                notes.insert(0, ours)
                continue
            if notes:
                function, notes = self._noting(function, notes, is_async=False), []
            if kind is Kind.AROUND:
                function = self._around(function, ours)
            elif kind is Kind.DECORATOR:
                function = ours(function)
            else:
                function = MethodType(ours, function)  # a quicker `partial`
        if notes or isinstance(function, MethodType):
            is_bare = any(layer.kind is Kind.BARE_WRAPPER for layer in self.layers)
            function = self._noting(function, notes, is_async=_is_async(self._body) and not is_bare)
        self._installed = functools.wraps(self._body)(function) if self.layers else function
        setattr(self._owner, self._name, self._installed)

    def _own_or_inherited(self) -> Any:
        """An inherited method is looked up at each call, since its class may be patched later."""
        owner, name = self._owner, self._name

        def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(super(owner, self), name)(*args, **kwargs)

        current = getattr(owner, name)
        if name in vars(owner):
            return current
        function = self._noting(inherited, (), is_async=True) if _is_async(current) else inherited
        return functools.wraps(current)(function)

    def _around(self, function: Original, note: Callable[..., Any]) -> Original:
        def advance(steps: Iterator[None]) -> None:
            try:
                next(steps, None)
            except Exception:
                self._on_error(self._name)

        async def call(*args: Any, **kwargs: Any) -> Any:
            with contextlib.closing(note(*args, **kwargs)) as steps:
                advance(steps)
                result = await function(*args, **kwargs)
                advance(steps)
                return result

        return call

    def _noting(
        self, function: Original, notes: Sequence[Callable[..., object]], *, is_async: bool
    ) -> Original:
        """A real function, which can be a method, that calls the notes and then `function`."""
        name, on_error = self._name, self._on_error

        def call(*args: Any, **kwargs: Any) -> Any:
            for note in notes:
                try:
                    note(*args, **kwargs)
                except Exception:
                    on_error(name)
            return function(*args, **kwargs)

        # The loop is repeated because these run for every frame and event.
        async def call_async(*args: Any, **kwargs: Any) -> Any:
            for note in notes:
                try:
                    note(*args, **kwargs)
                except Exception:
                    on_error(name)
            return await function(*args, **kwargs)

        return call_async if is_async else call


def _redirect(theirs: Any, body: Callable[..., Any]) -> None:
    """Change upstream's function itself, since a wrapper that must stay is holding it."""

    def call(*args: Any, _hardened_body: Any, **kwargs: Any) -> Any:
        return _hardened_body(*args, **kwargs)

    async def call_async(*args: Any, _hardened_body: Any, **kwargs: Any) -> Any:
        return await _hardened_body(*args, **kwargs)

    theirs.__signature__ = inspect.signature(theirs)
    code = (call_async if _is_async(theirs) else call).__code__
    theirs.__code__, theirs.__kwdefaults__ = code, {"_hardened_body": body}
