"""Defect: handlers run in hash order, a `TypeError` skips the rest, and `once` differs from `on`.

Guarantee: every handler runs, in registration order. `once` trims arguments as `on` does, and
`off` accepts the function that `once` was given.
Affects: the order, `livekit` before 1.1.20 (livekit-agents before 1.8.4); the rest, every release.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from livekit.rtc import EventEmitter
from livekit.rtc.log import logger

from ..patching import Original, Patch

_Handler = Callable[..., Any]


class _Handlers(dict[_Handler, int]):
    """One event's handlers in order, each with the number of arguments it takes.

    Also offers the two set methods that older releases of `on` and `off` call.
    """

    __slots__ = ("once",)

    def __init__(self) -> None:
        self.once: dict[_Handler, _Handler] = {}  # what is registered -> what the user passed

    def add(self, handler: _Handler) -> None:
        self[handler] = 0

    def discard(self, handler: _Handler) -> None:
        self.pop(handler, None)

    def __setitem__(self, handler: _Handler, _: object) -> None:
        super().__setitem__(handler, _arity(handler))


def _arity(handler: _Handler) -> int:
    # Upstream adds one for each reply, and `inspect.signature` is slow.
    is_bound = type(handler) is MethodType
    function = getattr(handler, "__func__", None) if is_bound else handler
    if type(function) is FunctionType and not vars(function):
        code = function.__code__
        return sys.maxsize if code.co_flags & inspect.CO_VARARGS else code.co_argcount - is_bound
    try:
        kinds = [parameter.kind for parameter in inspect.signature(handler).parameters.values()]
    except ValueError:  # some built-ins publish no signature
        return sys.maxsize
    except TypeError:  # not callable: as upstream does, fail when the event is emitted
        return 0
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return sys.maxsize
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)


def _handlers(emitter: EventEmitter[Any], event: object) -> _Handlers:
    events: dict[object, Any] = emitter._events
    if (found := events.get(event)) is None:
        found = events.setdefault(event, _Handlers())  # another thread may be doing the same
    if isinstance(found, _Handlers):
        return found
    adopted = events[event] = _Handlers()
    for handler in found:  # registered before install() ran
        adopted.add(handler)
    return adopted


def _emit(self: EventEmitter[Any], event: object, *args: Any) -> None:
    handlers: Any = self._events.get(event)
    if not handlers:
        return
    if handlers.__class__ is not _Handlers:
        handlers = _handlers(self, event)

    count = len(args)
    type_error = None
    for handler, arity in handlers.copy().items():
        try:
            if arity >= count:
                handler(*args)
            else:
                handler(*args[:arity])
        except Exception as error:
            if type_error is None and isinstance(error, TypeError):
                type_error = error  # upstream's callers rely on this one being raised
            else:
                logger.exception("failed to emit event %s", event)
    if type_error is not None:
        raise type_error


def _on(original: Original, self: EventEmitter[Any], event: object, *args: Any, **kw: Any) -> Any:
    _handlers(self, event)
    return original(self, event, *args, **kw)


def _once(
    original: Original,
    self: EventEmitter[Any],
    event: object,
    callback: _Handler | None = None,
    *more: Any,
    **options: Any,
) -> Any:
    if callback is None:
        return original(self, event, None, *more, **options)
    if inspect.iscoroutinefunction(callback):
        logger.error(
            "once(%r) was given the async function %s, which will never be awaited; "
            "call asyncio.create_task from a plain function instead",
            event,
            getattr(callback, "__qualname__", type(callback).__name__),
        )
    arity, fired = _arity(callback), False

    def fire(*args: Any, **kwargs: Any) -> None:
        nonlocal fired
        if not fired:  # a nested emit may have run it since the outer one took its copy
            fired = True
            callback(*args[:arity], **kwargs)

    registered = original(self, event, fire, *more, **options)
    _handlers(self, event).once[registered] = callback
    return registered


def _off(
    original: Original,
    self: EventEmitter[Any],
    event: object,
    callback: _Handler,
    *args: Any,
    **kwargs: Any,
) -> Any:
    handlers: object = self._events.get(event)
    if isinstance(handlers, _Handlers) and handlers.once:
        for registered, given in handlers.once.copy().items():
            if callback in (registered, given):
                handlers.once.pop(registered, None)
                original(self, event, registered, *args, **kwargs)
    return original(self, event, callback, *args, **kwargs)


def plan(patch: Patch) -> None:
    patch.replace(EventEmitter, "emit", _emit)
    patch.wrap(EventEmitter, "on", _on)
    patch.wrap(EventEmitter, "once", _once)
    patch.wrap(EventEmitter, "off", _off)
