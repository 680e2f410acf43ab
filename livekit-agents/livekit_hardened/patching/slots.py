"""Our state on upstream's objects. A session's own is in `session.state`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class Slot(Generic[_T]):
    """A typed place for our state on one kind of object."""

    def __init__(self, name: str) -> None:
        self.field = f"__hardened_{name}__"  # a mock makes up any attribute but a dunder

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
