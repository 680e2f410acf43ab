"""Intercepts a method of one object for a while. Its class may be the application's."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

Wrapper = Callable[..., Any]
"""Gets the method with its arguments bound, and the object."""

_of_block: ContextVar[dict[_Detour, Wrapper] | None] = ContextVar("intercepting", default=None)
_lock = threading.RLock()  # jobs in threads share objects, and a finalizer may run at any point


class _Detour:
    """Stands in for an object's method. All who intercept that method share one."""

    def __init__(self, target: object, method: str) -> None:
        self._target, self._method, self._own = target, method, vars(target).get(method)
        self._wrappers: list[Wrapper | None] = []

    @classmethod
    def join(cls, target: object, method: str, wrapper: Wrapper | None) -> _Detour:
        with _lock:
            if not isinstance(detour := vars(target).get(method), cls):
                detour = vars(target)[method] = cls(target, method)
            detour._wrappers.append(wrapper)
        return detour

    def leave(self, wrapper: Wrapper | None) -> None:
        with _lock:
            self._wrappers.remove(wrapper)
            fields = vars(self._target)
            if not self._wrappers and fields.get(self._method) is self:
                del fields[self._method]
                if self._own is not None:
                    fields[self._method] = self._own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(self._own or self._of_class(), *args, **kwargs)
        for wrapper in (*dict.fromkeys(self._wrappers), (_of_block.get() or {}).get(self)):
            if wrapper is not None:
                call = functools.partial(wrapper, call, self._target)
        return call()

    def _of_class(self) -> Any:
        cls, name = type(self._target), self._method
        member = next(vars(base)[name] for base in cls.__mro__ if name in vars(base))
        return member.__get__(self._target, cls) if hasattr(member, "__get__") else member


def can_intercept(target: object, method: str) -> bool:
    return hasattr(type(target), method) and hasattr(target, "__dict__")


def intercept(target: object, method: str, wrapper: Wrapper) -> Callable[[], None]:
    """Send every call to `wrapper`, until the function that this returns is called."""
    return functools.partial(_Detour.join(target, method, wrapper).leave, wrapper)


@contextlib.contextmanager
def intercepting(targets: Iterable[object], method: str, wrapper: Wrapper) -> Iterator[None]:
    """Only for the calls that this block makes, which then meet `wrapper` before any other."""
    wrappers: dict[_Detour, Wrapper] = {}
    with contextlib.ExitStack() as undo:
        undo.callback(wrappers.clear)  # tasks that began in the block may outlive it
        undo.callback(_of_block.set, _of_block.get())
        _of_block.set(wrappers)
        for target in targets:
            detour = _Detour.join(target, method, None)
            undo.callback(detour.leave, None)
            wrappers[detour] = wrapper
        yield
