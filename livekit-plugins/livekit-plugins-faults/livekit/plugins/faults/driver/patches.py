"""Changes to other people's objects that last for one call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock


class Patches(contextlib.ExitStack):
    def assign(self, owner: object, name: str, value: object) -> None:
        self.enter_context(mock.patch.object(owner, name, value))

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of `owner.name(...)` to `wrapper(original, ...)`."""
        original = getattr(owner, name)

        # Not async, even for a coroutine function: its frame would show in every location.
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.assign(owner, name, call)
