"""Intercepts one block's calls to an object that other sessions may be using meanwhile."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

Wrapper = Callable[..., Awaitable[object]]

_wrappers: ContextVar[dict[_Detour, Wrapper] | None] = ContextVar("intercepting", default=None)
_lock = threading.Lock()  # jobs in threads share objects too


class _Detour:
    """Stands in for an object's method. All the blocks that intercept it share one."""

    def __init__(self, target: object, method: str) -> None:
        self._target, self._method, self._own = target, method, vars(target).get(method)
        self._blocks = 0

    @classmethod
    def enter(cls, target: object, method: str) -> _Detour:
        with _lock:
            if not isinstance(detour := vars(target).get(method), cls):
                detour = vars(target)[method] = cls(target, method)
            detour._blocks += 1
        return detour

    def leave(self) -> None:
        with _lock:
            self._blocks -= 1
            fields = vars(self._target)
            if not self._blocks and fields.get(self._method) is self:
                del fields[self._method]
                if self._own is not None:
                    fields[self._method] = self._own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        original = self._own or self._of_class()
        wrapper = (_wrappers.get() or {}).get(self)
        if args or kwargs or wrapper is None:
            return original(*args, **kwargs)
        return wrapper(original, self._target)

    def _of_class(self) -> Any:
        cls = type(self._target)
        member = inspect.getattr_static(cls, self._method)
        return member.__get__(self._target, cls) if hasattr(member, "__get__") else member


@contextlib.contextmanager
def intercepting(targets: Iterable[object], method: str, wrapper: Wrapper) -> Iterator[None]:
    """Send plain calls of `method` to `wrapper(original, target)`, if this block makes them."""
    wrappers: dict[_Detour, Wrapper] = {}
    with contextlib.ExitStack() as undo:
        undo.callback(wrappers.clear)  # tasks that began in the block may outlive it
        undo.callback(_wrappers.set, _wrappers.get())
        _wrappers.set(wrappers)
        for target in targets:
            detour = _Detour.enter(target, method)
            undo.callback(detour.leave)
            wrappers[detour] = wrapper
        yield
