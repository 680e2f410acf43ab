"""Gives one of upstream's modules an `asyncio` of its own."""

import asyncio

TASK_MAKERS = ("create_task", "ensure_future", "gather")

_displaced: dict[str, object] = {}
"""asyncio's own functions, from before a test replaced them through a stand-in."""


def asyncio_with(ours: object) -> object:
    """Whichever of `TASK_MAKERS` this object has take the place of asyncio's own.

    It shares asyncio's namespace: upstream reads it dozens of times a turn, and a class with
    `__getattr__` makes every read slow.
    """
    names = [name for name in TASK_MAKERS if hasattr(ours, name)]

    class StandIn:
        __slots__ = ("__dict__", *names)

        # For `mock.patch("livekit.agents.voice.agent_activity.asyncio.create_task")` and its like.

        def __setattr__(self, name: str, value: object) -> None:
            if name in names:
                displaced = _displaced.setdefault(name, getattr(asyncio, name, value))
                if value is getattr(self, name):  # pytest puts back ours, which would call itself
                    value = displaced
            setattr(asyncio, name, value)

        def __delattr__(self, name: str) -> None:
            delattr(asyncio, name)

    stand_in = StandIn()
    object.__setattr__(stand_in, "__dict__", vars(asyncio))
    for name in names:
        object.__setattr__(stand_in, name, getattr(ours, name))
    return stand_in
