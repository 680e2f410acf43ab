"""What happens at each named point, and the record of what was opened and closed."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from livekit.agents import APIConnectionError, APITimeoutError


@dataclass
class _Fault:
    kind: Literal["hang", "swallow", "silent", "fail", "call"]
    times: int | None
    error: BaseException | None = None
    action: Callable[[], Awaitable[object]] | None = None
    on_strike: Callable[[], None] | None = None
    lifted: asyncio.Event = field(default_factory=asyncio.Event)


class Faults:
    """A script shared by a test and its providers.

    A fault applies to the next `times` visits of its point, or to all of them. Scripting a point
    again replaces its fault for later visits.
    """

    def __init__(self) -> None:
        self.opened: Counter[str] = Counter()
        """How many streams, sessions or toolsets each provider has opened, by its name."""
        self.closed: Counter[str] = Counter()
        """How many of those have finished closing."""
        self._script: dict[str, list[_Fault]] = {}
        self._visits: Counter[str] = Counter()
        self._visited = asyncio.Event()
        self._unvisited: set[str] = set()
        self._on_visit: Callable[[str], None] | None = None

    def hang(self, point: str, *, times: int | None = None) -> None:
        """Wait at `point` until cancelled or recovered."""
        self._add(point, _Fault("hang", times))

    def swallow_cancellation(self, point: str, *, times: int | None = None) -> None:
        """Wait at `point` until recovered, however often cancelled."""
        self._add(point, _Fault("swallow", times))

    def go_silent(self, point: str, *, times: int | None = None) -> None:
        """Produce nothing at `point`, and no error, until recovered."""
        self._add(point, _Fault("silent", times))

    def fail(
        self, point: str, error: BaseException | None = None, *, times: int | None = None
    ) -> None:
        """Raise `error` at `point`; by default an `APIConnectionError`."""
        self._add(point, _Fault("fail", times, error=error))

    def delay(self, point: str, seconds: float, *, times: int | None = None) -> None:
        """Be slow but healthy at `point`."""
        self.call(point, lambda: asyncio.sleep(seconds), times=times)

    def call(
        self, point: str, action: Callable[[], Awaitable[object]], *, times: int | None = None
    ) -> None:
        """Await `action()` at `point`."""
        self._add(point, _Fault("call", times, action=action))

    def recover(self, point: str | None = None) -> None:
        """Lift the faults at `point`, or everywhere. Whatever waits there carries on."""
        for name in list(self._script) if point is None else [point]:
            for fault in self._script.pop(name, ()):
                fault.lifted.set()

    async def at(self, point: str, *, timeout: float | None = None) -> None:
        """Visit `point`. Await this in your own tools and hooks to make them scriptable.

        A wait there of more than `timeout` seconds raises `APITimeoutError`.
        """
        fault = self._visit(point)
        if fault is None:
            return
        if timeout is not None and fault.kind != "swallow":
            try:
                return await asyncio.wait_for(self._endure(fault), timeout)
            except asyncio.TimeoutError:
                raise APITimeoutError(f"scripted wait at {point} timed out") from None
        await self._endure(fault)

    async def _endure(self, fault: _Fault) -> None:
        if fault.action is not None:
            await fault.action()
            return
        swallowed = (asyncio.CancelledError,) if fault.kind == "swallow" else ()
        while not fault.lifted.is_set():
            with contextlib.suppress(*swallowed):
                await fault.lifted.wait()

    def passes(self, point: str) -> bool:
        """Visit `point` from code that cannot wait: raise if it fails, False if it is silent."""
        fault = self._visit(point)
        if fault is not None and fault.kind != "silent":
            raise ValueError(f"{point!r} cannot wait: script it with fail() or go_silent()")
        return fault is None

    def visits(self, point: str) -> int:
        return self._visits[point]

    async def reached(self, point: str, *, times: int = 1) -> None:
        """Wait until `point` has been visited `times` times in all."""
        while self._visits[point] < times:
            self._visited.clear()
            await self._visited.wait()

    @property
    def still_open(self) -> list[str]:
        """A provider's name for each of its streams, sessions or toolsets that is open now."""
        return sorted((self.opened - self.closed).elements())

    @property
    def unvisited(self) -> list[str]:
        """The points that were scripted and have not been visited since."""
        return sorted(self._unvisited)

    def _add(self, point: str, fault: _Fault) -> None:
        if fault.times != 0:
            self._unvisited.add(point)
        self._script.setdefault(point, []).append(fault)

    def _outage(
        self,
        points: Iterable[str],
        kind: Literal["hang", "fail"],
        times: int | None,
        on_strike: Callable[[], None] | None = None,
    ) -> None:
        """One fault for all of `points`, which need not be visited. `times` is their total."""
        fault = _Fault(kind, times, on_strike=on_strike)
        for point in points:
            self._script.setdefault(point, []).append(fault)

    def _visit(self, point: str) -> _Fault | None:
        self._visits[point] += 1
        self._visited.set()
        self._unvisited.discard(point)
        if self._on_visit is not None:
            self._on_visit(point)
        if point not in self._script or (fault := self._script[point][-1]).times == 0:
            return None
        if fault.times is not None:
            fault.times -= 1
        if fault.on_strike is not None:
            fault.on_strike()
        if fault.kind == "fail":
            raise fault.error or APIConnectionError(f"scripted failure at {point}")
        return fault


class Handle:
    """One opened thing in the record. Closing it twice counts once."""

    def __init__(self, faults: Faults, name: str) -> None:
        self._faults, self._name, self._open = faults, name, True
        faults.opened[name] += 1

    async def at(self, point: str) -> None:
        await self._faults.at(f"{self._name}.{point}")

    def passes(self, point: str) -> bool:
        return self._faults.passes(f"{self._name}.{point}")

    async def close(self, release: Callable[[], Awaitable[None]]) -> None:
        await self.at("close")
        await release()
        if self._open:
            self._open = False
            self._faults.closed[self._name] += 1
