"""All-or-nothing changes to upstream's classes and modules, and our state on its objects."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any, Generic, NamedTuple, TypeVar

from .seams import Seams
from .settings import logger

Original = Callable[..., Any]
"""The function being wrapped, which a wrapper receives as its first argument."""

_T = TypeVar("_T")
_is_async = inspect.iscoroutinefunction


class _Layer(NamedTuple):
    wrapper: Callable[..., Any]
    bare: bool
    outermost: bool
    is_note: bool = False
    """The wrapper only looks at the arguments, before the original runs."""
    is_decorator: bool = False


class _Method:
    """One patched method. It comes out the same whichever fix is applied first."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._upstream = self._body = _own_or_inherited(owner, name)
        self.layers: list[_Layer] = []

    def replace_body(self, body: Callable[..., Any]) -> None:
        self._body = functools.wraps(self._upstream)(body)
        self._install()

    def add(self, layer: _Layer) -> None:
        self.layers.append(layer)
        self._install()

    def _install(self) -> None:
        """Only the outside has to look like upstream's method, so inner layers add no frames."""
        function, notes = self._body, list[Callable[..., object]]()
        for layer in sorted(self.layers, key=lambda layer: layer.outermost):
            if layer.is_note:
                notes.insert(0, layer.wrapper)
                continue
            if notes:
                function, notes = _noting(function, notes, self._name, is_async=False), []
            if layer.is_decorator:
                function = layer.wrapper(function)
            else:
                function = MethodType(layer.wrapper, function)  # a quicker `partial`
        if notes or isinstance(function, MethodType):
            is_async = _is_async(self._body) and not any(layer.bare for layer in self.layers)
            function = _noting(function, notes, self._name, is_async=is_async)
        if self.layers:
            function = functools.wraps(self._body)(function)
        setattr(self._owner, self._name, function)


_methods: dict[tuple[Any, str], _Method] = {}
_applied_parts: set[Callable[[Patch], None]] = set()


def _method(owner: Any, name: str) -> _Method:
    if (owner, name) not in _methods:
        _methods[owner, name] = _Method(owner, name)
    return _methods[owner, name]


class Patch(Seams):
    """Collects a fix's changes and checks their seams. Nothing changes before `commit`."""

    def __init__(self) -> None:
        super().__init__()
        self._changes: list[Callable[[], object]] = []

    def include(self, part: Callable[[Patch], None]) -> None:
        """Plan something that several fixes share. The first to commit applies it."""
        if part not in _applied_parts:
            part(self)
            self._changes.append(lambda: _applied_parts.add(part))

    def assign(self, owner: Any, name: str, value: object) -> None:
        self.require(owner, name)
        self._changes.append(lambda: setattr(owner, name, value))

    def replace(self, owner: Any, name: str, body: Callable[..., Any]) -> None:
        """The last resort: put `body` in the method's place, under any wrappers."""
        self.knows_body(owner, name)
        self._changes.append(lambda: _method(owner, name).replace_body(body))

    def wrap(
        self,
        owner: Any,
        name: str,
        wrapper: Callable[..., Any],
        *,
        bare: bool = False,
        outermost: bool = False,
    ) -> None:
        """Send calls of `owner.name(...)` to `wrapper(original, ...)`.

        A `bare` coroutine is returned, not awaited in a frame that every chunk would pass through.
        The method then no longer looks async to `inspect`, so this is for private ones.
        An `outermost` wrapper goes around those of other fixes.
        """
        self.fits(owner, name, wrapper, skip=1)
        self._add(owner, name, _Layer(wrapper, bare, outermost))

    def decorate(self, owner: Any, name: str, decorator: Callable[[Original], Original]) -> None:
        """Like `wrap`, with one frame less, for what runs on every audio frame or event.

        Unpacking costs about as much as a frame, so such wrappers avoid it in the usual call.
        """
        self.fits(owner, name, decorator(lambda: None), skip=0)
        self._add(owner, name, _Layer(decorator, False, False, is_decorator=True))

    def before(self, owner: Any, name: str, note: Callable[..., object]) -> None:
        """Call `note` with the method's arguments first. An error in it costs the call nothing."""
        self.fits(owner, name, note, skip=0)
        self._add(owner, name, _Layer(note, False, False, is_note=True))

    def after(self, owner: Any, name: str, note: Callable[..., object]) -> None:
        """Like `before`, once a plain method has returned."""

        def decorator(original: Original) -> Original:
            def call(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                try:
                    note(*args, **kwargs)
                except Exception:
                    log_own_error(name)
                return result

            return call

        self.fits(owner, name, note, skip=0)
        is_async = _is_async(getattr(owner, name, None))
        self.check(not is_async, f"{owner.__name__}.{name} is now async")
        self._add(owner, name, _Layer(decorator, False, False, is_decorator=True))

    def commit(self) -> None:
        for change in self._changes:
            change()

    def _add(self, owner: Any, name: str, layer: _Layer) -> None:
        self._changes.append(lambda: _method(owner, name).add(layer))


def log_own_error(place: str) -> None:
    """For an `except` block around our bookkeeping, which must never end a call."""
    logger.exception("internal error in livekit-agents-hardened, in %s; carrying on", place)


class guard:
    """A bug of ours in this block is logged, and costs the call nothing."""

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if is_ours := isinstance(error, Exception):
            log_own_error(self._place)
        return is_ours


class Slot(Generic[_T]):
    """A typed place for our state on upstream's objects, and on tasks."""

    def __init__(self, name: str) -> None:
        self.field = f"_hardened_{name}"

    def get(self, owner: object) -> _T | None:
        return getattr(owner, self.field, None)

    def set(self, owner: object, state: _T) -> _T:
        object.__setattr__(owner, self.field, state)  # past any __setattr__ of a user's subclass
        return state

    def clear(self, owner: object) -> None:
        object.__setattr__(owner, self.field, None)


def attached(name: str, create: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """The function that gives a fix's state for an upstream object, made on first use."""
    field = Slot(name).field

    def state_of(owner: Any) -> _T:
        state: _T | None = vars(owner).get(field)
        if state is None:
            state = vars(owner)[field] = create(owner)
        return state

    return state_of


_wrapped_for = Slot[type]("class")


def has_plain_method(target: object, name: str) -> bool:
    """Whether `wrap_subclass` would see every call and hide nothing, such as a mock's counts."""
    if name not in getattr(target, "__dict__", (name,)):
        for cls in type(target).__mro__:
            if (method := vars(cls).get(name)) is not None:
                return type(method) is FunctionType and not hasattr(method, "mock")
    return False


def wrap_subclass(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method of a class met at run time, once, and not for subclasses calling `super()`."""
    if _wrapped_for.get(getattr(cls, name)) is cls:
        return

    current = getattr(cls, name)
    original = current if name in vars(cls) else _inherited(cls, name)
    wrapped = MethodType(wrapper, original)

    def call(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return (wrapped if type(self) is cls else original)(self, *args, **kwargs)

    async def call_async(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return await (wrapped if type(self) is cls else original)(self, *args, **kwargs)

    function = functools.wraps(current)(call_async if _is_async(current) else call)
    _wrapped_for.set(function, cls)
    setattr(cls, name, function)


def _inherited(owner: Any, name: str) -> Original:
    """An inherited method is looked up at each call, since its class may be patched later."""

    def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(owner, self), name)(*args, **kwargs)

    return inherited


def _own_or_inherited(owner: Any, name: str) -> Any:
    """With the name, signature and async nature of the method that `owner` has now."""
    current = getattr(owner, name)
    if name in vars(owner):
        return current
    function = _inherited(owner, name)
    if _is_async(current):
        function = _noting(function, (), name, is_async=True)
    return functools.wraps(current)(function)


def _noting(
    function: Original, notes: Sequence[Callable[..., object]], name: str, *, is_async: bool
) -> Original:
    """A real function, which can be a method, that calls the notes and then `function`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        for note in notes:
            try:
                note(*args, **kwargs)
            except Exception:
                log_own_error(name)
        return function(*args, **kwargs)

    # The loop is repeated because these run for every frame and event.
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        for note in notes:
            try:
                note(*args, **kwargs)
            except Exception:
                log_own_error(name)
        return await function(*args, **kwargs)

    return call_async if is_async else call
