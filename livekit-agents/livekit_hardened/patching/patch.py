"""What a fix's `plan` is given, to say what it changes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .checks import Checks
from .methods import Kind, Layer, Method, Original
from .modules import asyncio_with

_methods: dict[tuple[Any, str], Method] = {}
_applied_parts: set[Callable[[Patch], None]] = set()


class Patch(Checks):
    """Collects a fix's changes, and checks that they fit. Nothing changes before `commit`."""

    def __init__(self, on_error: Callable[[str], object]) -> None:
        """`on_error` is called, with the method's name, in the `except` block around a note."""
        super().__init__()
        self._on_error = on_error
        self._changes: list[Callable[[], object]] = []
        self._parts: set[Callable[[Patch], None]] = set()

    def include(self, part: Callable[[Patch], None]) -> None:
        """Plan something that several fixes share. The first to commit applies it."""
        if part not in _applied_parts | self._parts:
            self._parts.add(part)
            part(self)

    def on_commit(self, change: Callable[[], object]) -> None:
        self._changes.append(change)

    def assign(self, owner: Any, name: str, value: object) -> None:
        self.require(owner, name)
        self.on_commit(lambda: setattr(owner, name, value))

    def stand_in_for_asyncio(self, module: ModuleType, ours: object) -> None:
        """The module creates its tasks with whichever of asyncio's functions `ours` has."""
        for way in self.task_makers(module):
            is_hidden = way == "asyncio.TaskGroup" or ("." not in way and hasattr(ours, way))
            self.check(not is_hidden, f"{module.__name__} creates a task in a new way, by {way}")
        self.assign(module, "asyncio", asyncio_with(ours))

    def replace(self, owner: Any, name: str, body: Callable[..., Any]) -> None:
        """The last resort: put `body` in the method's place, under any wrappers."""
        self.knows_body(owner, name)
        self.on_commit(lambda: self._method(owner, name).replace_body(body))

    def wrap(
        self, owner: Any, name: str, wrapper: Callable[..., Any], *, bare: bool = False
    ) -> None:
        """Send calls of `owner.name(...)` to `wrapper(original, ...)`.

        A `bare` coroutine is returned, not awaited in a frame that every chunk would pass through.
        The method then no longer looks async to `inspect`, so this is for private ones.
        """
        self.fits(owner, name, wrapper, skip=1)
        self._add(owner, name, Layer(Kind.BARE_WRAPPER if bare else Kind.WRAPPER, wrapper))

    def decorate(self, owner: Any, name: str, decorator: Callable[[Original], Original]) -> None:
        """Like `wrap`, with one frame less, for what runs on every audio frame or event.

        Unpacking costs about as much as a frame, so such wrappers avoid it in the usual call.
        """
        self.fits(owner, name, decorator(lambda: None), skip=0)
        self._add(owner, name, Layer(Kind.DECORATOR, decorator))

    def before(self, owner: Any, name: str, note: Callable[..., object]) -> None:
        """Call `note` with the method's arguments first. An error in it costs the call nothing."""
        self.fits(owner, name, note, skip=0)
        self._add(owner, name, Layer(Kind.NOTE, note))

    def after(self, owner: Any, name: str, note: Callable[..., object]) -> None:
        """Like `before`, once a plain method has returned."""
        on_error = self._on_error

        def decorator(original: Original) -> Original:
            def call(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                try:
                    note(*args, **kwargs)
                except Exception:
                    on_error(name)
                return result

            return call

        self.fits(owner, name, note, skip=0)
        is_async = inspect.iscoroutinefunction(getattr(owner, name, None))
        self.check(not is_async, f"{owner.__name__}.{name} is now async")
        self._add(owner, name, Layer(Kind.DECORATOR, decorator))

    def around(self, owner: Any, name: str, note: Callable[..., Iterator[None]]) -> None:
        """Like `before`, for an async method, which runs while `note` is at its one `yield`.

        If the method raises, only the note's `finally` and `with` blocks run.
        """
        self.fits(owner, name, note, skip=0)
        is_async = inspect.iscoroutinefunction(getattr(owner, name, None))
        self.check(is_async, f"{owner.__name__}.{name} is no longer async")
        self._add(owner, name, Layer(Kind.AROUND, note))

    def commit(self) -> None:
        for change in self._changes:
            change()
        _applied_parts.update(self._parts)

    def _add(self, owner: Any, name: str, layer: Layer) -> None:
        self.on_commit(lambda: self._method(owner, name).add(layer))

    def _method(self, owner: Any, name: str) -> Method:
        if (method := _methods.get((owner, name))) is None or not method.is_in_place:
            method = _methods[owner, name] = Method(owner, name, self._on_error)
        return method
