"""All-or-nothing changes to upstream's classes and modules."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Original = Callable[..., Any]
"""The function being wrapped, which a wrapper receives as its first argument."""

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")


class MissingSeam(Exception):
    """Upstream lacks something that a fix relies on."""


class Patch:
    """Collects a fix's changes and checks their seams. Nothing changes before `commit`."""

    def __init__(self) -> None:
        self._changes: list[Callable[[], None]] = []

    def require(self, owner: Any, *names: str) -> None:
        """Check for attributes of a class or module, or ones that the class's `__init__` sets."""
        fields = {
            name
            for cls in getattr(owner, "__mro__", ())
            if inspect.isfunction(init := inspect.unwrap(cls.__init__))
            for name in init.__code__.co_names
        }
        for name in names:
            if name not in fields and not hasattr(owner, name):
                raise MissingSeam(f"{owner.__name__}.{name} not found")

    def replace(self, owner: Any, name: str, value: object) -> None:
        self.require(owner, name)
        self._changes.append(lambda: setattr(owner, name, value))

    def wrap(self, owner: Any, name: str, *, bare: bool = False) -> Callable[[_F], _F]:
        """Decorator: calls to `owner.name(...)` go to `wrapper(original, ...)`.

        A `bare` coroutine is returned, not awaited in a frame that every chunk would pass through.
        The method then no longer looks async to `inspect`, so this is for private ones.
        """
        if not callable(getattr(owner, name, None)):
            raise MissingSeam(f"{owner.__name__}.{name} not found")

        def add(wrapper: _F) -> _F:
            self._changes.append(lambda: wrap(owner, name, wrapper, bare=bare))
            return wrapper

        return add

    def commit(self) -> None:
        for change in self._changes:
            change()


def attached(field: str, create: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """The function that gives a fix's state for an upstream object, made on first use."""

    def state_of(owner: Any) -> _T:
        state: _T | None = vars(owner).get(field)
        if state is None:
            state = vars(owner)[field] = create(owner)
        return state

    return state_of


def wrap_outermost(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method of a class met at run time, once, and not for subclasses calling `super()`."""
    if getattr(getattr(cls, name), "_hardened_class", None) is cls:
        return

    def outermost(original: Original, self: object, *args: Any, **kwargs: Any) -> Any:
        if type(self) is cls:
            return wrapper(original, self, *args, **kwargs)
        return original(self, *args, **kwargs)

    wrap(cls, name, outermost)
    getattr(cls, name)._hardened_class = cls


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], *, bare: bool = False) -> None:
    """Route `owner.name` through `wrapper` now, keeping its name, signature and async nature."""
    current = getattr(owner, name)

    def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(owner, self), name)(*args, **kwargs)

    original = current if name in vars(owner) else inherited

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(original, *args, **kwargs)

    chosen = call_async if inspect.iscoroutinefunction(current) and not bare else call
    setattr(owner, name, functools.wraps(current)(chosen))
