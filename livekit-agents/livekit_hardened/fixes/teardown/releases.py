"""Watches each resource being released, so that one cannot hold up or break the others."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any

from livekit.agents import llm

from ...aio import waiting
from ...aio.deadline import Share
from ...aio.ledger import Step
from ...aio.waiting import Task, wait_until
from ...patching import Original, attached, upstream_is_at_least
from ...patching.objects import Wrapper, can_intercept, intercept
from ...session.call import Call, current_claim
from ...session.tasks import Role

MAX_LEFT_OVER = 32  # a provider whose every close fails must not make a long call grow

_Release = Callable[[], Awaitable[object]]

_users = attached("users", lambda _: weakref.WeakSet[Call]())
_releasing: ContextVar[tuple[Call, object, set[Step]] | None] = ContextVar("pass", default=None)
"""The call and the holder whose resources are being released, and those met so far."""


class Resource(Step):
    """What `holder`, a session or an activity, releases by calling `method`. Others may use it too.

    A call to that method counts as this holder's release only inside `releasing`.
    """

    def __init__(self, call: Call, name: str, holder: object, target: object, method: str) -> None:
        super().__init__(call.ledger, name, target=target)
        self.call, self.holder, self.method = call, holder, method
        self.key = id(holder), id(target), method
        self._undo: list[Callable[[], None]] = []

    def watch(self, wrappers: dict[str, Wrapper]) -> None:
        self.call.part(Watched).all[self.key] = self
        self._undo = [intercept(self.target, name, wrapper) for name, wrapper in wrappers.items()]

    def stop_watching(self) -> None:
        if self._undo:
            del self.call.part(Watched).all[self.key]
        while self._undo:
            self._undo.pop()()

    def release_if_due(self, release: _Release | None = None) -> Task | None:
        """Start an attempt in a task of its own, if this round has not made one."""
        call = self.call
        is_due = self.round < call.ledger.round and not self.running and self.pending
        if not is_due or not (call.started or _was_opened_by(call, self.target)):
            return None

        async def attempt() -> None:
            await (release or self._release)()

        self.follow(task := waiting.start(attempt(), f"release {self.name}"))
        call.tasks.adopt(task, Role.BACKGROUND)
        return task

    async def release_apart(self, release: _Release) -> None:
        """In a way that the close can stop waiting for."""
        if attempt := self.release_if_due(release):
            with Share(self.call.deadline):
                await wait_until([attempt])

    async def _release(self) -> None:
        """On the close's own initiative, perhaps after an attempt was cut short."""
        # A task that an earlier attempt awaited and that ended badly would only raise again.
        server = getattr(self.target, "_mcp_server", None)
        for owner, field in ((self.target, "_metrics_task"), (server, "_client_task")):
            if isinstance(task := getattr(owner, field, None), asyncio.Future) and task.done():
                setattr(owner, field, asyncio.gather())
        with releasing(self.call, self.holder):
            if inspect.isawaitable(result := getattr(self.target, self.method)()):
                await result


class Owned(Resource):
    """A stream or connection that only this call uses, whichever task closes it."""

    def __init__(self, call: Call, name: str, target: object, *, inline: bool) -> None:
        """With `inline`, it is closed in the task that asks: it may have entered scopes there."""
        super().__init__(call, name, None, target, "aclose")
        self._inline = inline
        claim = current_claim() if inline else None
        self.opener = asyncio.current_task() if claim else None
        self._is_for_work = claim and claim.role in (Role.WORK, Role.TOOLSET, Role.NODE)

    @property
    def is_handed_on(self) -> bool:
        """The application's code has returned and left it open, for another task to use."""
        task = self.opener if self._is_for_work and not self.attempts else None
        return task is not None and task.done() and not task.cancelled()

    async def close(self, original: Original, _: object = None) -> None:
        call = self.call
        if not self._undo or self.task is asyncio.current_task():
            await original()
        elif call.closer and not self._inline:
            await self.release_apart(original)
        elif self.attempts and self.running:  # a plugin closing itself from its own task
            await original()
        elif not self.attempts or self.pending:  # else the close did it for a stuck task
            try:
                with self:
                    await original()
            except Exception:
                if call.closer is None:
                    raise
            finally:
                if not call.ledger.round:
                    self.stop_watching()
                    if self.pending:
                        call.part(Watched).left_over.append(self)

    async def begin_realtime_close(self, original: Original, _: object) -> asyncio.Future[Any]:
        """Upstream expects the future of the rest of the close, even if we gave up on its start."""
        rest: asyncio.Future[Any] = asyncio.gather()

        async def release() -> None:
            nonlocal rest
            rest = await original()

        await self.close(release)
        return rest


class Watched:
    """A call's resources."""

    def __init__(self) -> None:
        self.all: dict[tuple[int, int, str], Resource] = {}
        self.left_over = deque[Owned](maxlen=MAX_LEFT_OVER)
        """Those that failed to close in mid-call, or before a restart."""

    def owned(self) -> list[Owned]:
        return [resource for resource in self.all.values() if isinstance(resource, Owned)]

    def opened_by(self, task: Task) -> list[Owned]:
        return [stream for stream in self.owned() if stream.opener is task]

    def held_by(self, holder: object) -> list[Resource]:
        return [resource for resource in self.all.values() if resource.holder is holder]

    def forget_shared(self) -> None:
        for resource in list(self.all.values()):
            if resource.holder is not None:
                resource.stop_watching()

    __del__ = forget_shared  # a close that left something for a retry may never get one


def watch_owned(call: Call, target: object, name: str, *, inline: bool) -> None:
    stream = Owned(call, name, target, inline=inline)
    if stream.key not in call.part(Watched).all and can_intercept(target, "aclose"):
        wrappers: dict[str, Wrapper] = {"aclose": stream.close}
        if upstream_is_at_least("1.9.0") and isinstance(target, llm.RealtimeSession):
            wrappers["_release_and_close"] = stream.begin_realtime_close  # in place of aclose()
        stream.watch(wrappers)


def watch_shared(call: Call, holder: object, target: object, method: str) -> Resource | None:
    resource = call.part(Watched).all.get((id(holder), id(target), method))
    if resource is None and can_intercept(target, method):
        name = f"{type(target).__name__}.{method}"
        if isinstance(target, llm.Toolset):
            name = f"toolset {target.id!r}"
        resource = Resource(call, name, holder, target, method)
        resource.watch({method: _SHARED[method]})
    return resource


def leave_to_application(call: Call, task: Task) -> None:
    """Give up a task, with the streams that it has open."""
    for each in call.tasks.disown(task):
        for stream in call.part(Watched).opened_by(each):
            stream.forget()
            stream.stop_watching()


def _was_opened_by(call: Call, target: object) -> bool:
    """A start that failed may not have got to a toolset, or another session may be using it."""
    if not isinstance(target, llm.Toolset):
        return True
    kind = type(target)
    if kind.setup is llm.Toolset.setup and kind.aclose is not llm.Toolset.aclose:
        return False  # what it would close, the application opened
    users = users_of(target)
    return call in users and all(other is call or other.close_event_sent for other in users)


def users_of(toolset: object) -> weakref.WeakSet[Call]:
    """The calls that have set up this toolset, or its MCP server, and not closed it since."""
    return _users(getattr(toolset, "_mcp_server", None) or toolset)


@contextlib.contextmanager
def releasing(call: Call, holder: object | None) -> Iterator[None]:
    """Count the releases in this block as those of `holder`, or with None as nobody's."""
    outer = _releasing.get()
    _releasing.set(None if holder is None else (call, holder, set()))
    try:
        yield
    finally:
        _releasing.set(outer)


def _being_released(target: object, method: str) -> Resource | None:
    if (found := _releasing.get()) is None:
        return None
    call, holder, seen = found
    resource = call.part(Watched).all.get((id(holder), id(target), method))
    if resource is None or call.tasks.is_releasing(asyncio.current_task(), target):
        return None
    if call.ledger.round and call.closer is None:  # a task that has outlived the close
        return None
    if resource in seen:  # as when two toolsets share a third and count its users
        resource = Resource(call, resource.name, holder, target, method)
    seen.add(resource)
    return resource


async def _close_shared(method: str, original: Original, self: object) -> None:
    if (resource := _being_released(self, method)) is None:
        await original()
        return

    async def release() -> None:
        await original()
        if isinstance(self, llm.Toolset):
            users_of(self).discard(resource.call)

    if resource.call.closer:
        await resource.release_apart(release)
    else:  # a handoff: only keep the record
        with resource:
            await release()


def _detach_shared(original: Original, self: object) -> None:
    resource = _being_released(self, "on_detached")
    if resource is None or asyncio.current_task() is not resource.call.closer:
        original()
        return
    with contextlib.suppress(Exception), resource:
        original()


# They hold no call, which a resource that outlives it would keep alive.
_SHARED: dict[str, Wrapper] = {
    "aclose": functools.partial(_close_shared, "aclose"),
    "close": functools.partial(_close_shared, "close"),
    "on_detached": _detach_shared,
}
