"""Which of an adapter's providers are available, and the probes that find out."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

from livekit.agents.voice.agent_activity import _SpeechHandleContextVar

from ...patching import Original, attached
from ...settings import logger
from ..session.ownership import current_claim
from .chores import Chores, Task, spawn
from .silence import Attempt

_T = TypeVar("_T")


class Health:
    """Works on upstream's own status records, so its code and ours always agree."""

    def __init__(self, adapter: Any, kind: str, event: type) -> None:
        self.providers: list[Any] = getattr(adapter, f"_{kind}_instances")
        self.chores = Chores()
        self.closed = False
        self._adapter, self._kind, self._event = adapter, kind, event
        self._failures = [0] * len(self.providers)
        self._recoveries = [0] * len(self.providers)
        self._overlooked: set[int] = set()
        self._slots: set[str] = set()

    def available(self, provider: Any) -> bool:
        index = self.providers.index(provider)
        return bool(self._adapter._status[index].available) or index in self._overlooked

    def unavailable(self) -> list[Any]:
        return [provider for provider in self.providers if not self.available(provider)]

    def announce(self, provider: Any, available: bool) -> None:
        if self.available(provider) != available:
            self._status(provider).available = available
            if available:
                self._recoveries[self.providers.index(provider)] += 1
                logger.info("%s is available again", provider.label)
            self._adapter.emit(
                f"{self._kind}_availability_changed", self._event(provider, available)
            )

    @contextlib.contextmanager
    def evidence(
        self, provider: Any, *, probe: bool, lasting: bool = False
    ) -> Iterator[Callable[[], None]]:
        """Around one request. Call the result whenever the provider has really served it.

        A success older than the latest failure proves nothing, nor does a failure older than the
        latest recovery. A `lasting` request is a stream, whose failure is always news.
        """
        index = self.providers.index(provider)
        failures, recoveries = self._failures[index], self._recoveries[index]

        def served() -> None:
            nonlocal failures
            if self._failures[index] == failures and not (probe and self.closed):
                self.announce(provider, True)
            failures = self._failures[index]

        try:
            yield served
        except Exception:
            if not probe and (lasting or self._recoveries[index] == recoveries):
                self._failures[index] += 1
            elif not probe and self._status(provider).available:
                self._overlook_failure(index)
            raise

    def _overlook_failure(self, index: int) -> None:
        """Upstream is about to mark the provider down, unless it finds it down already."""
        status, failures = self._adapter._status[index], self._failures[index]

        def restore() -> None:
            self._overlooked.discard(index)
            status.available = True
            if self._failures[index] != failures:
                self.announce(self.providers[index], False)

        status.available = False
        self._overlooked.add(index)
        asyncio.get_running_loop().call_soon(restore)

    async def attempt(
        self, provider: Any, outputs: AsyncGenerator[_T, None], timeout: float, *, probe: bool
    ) -> AsyncGenerator[_T, None]:
        """Pass on one provider's answer, enforcing `timeout` and learning from how it ends."""
        attempt = Attempt(timeout, self.chores, probe)
        with self.evidence(provider, probe=probe) as served:
            try:
                with attempt.opening():
                    first = await anext(outputs, None)
                if first is None:
                    return
                attempt.note(first)
                yield first
                async for output in outputs:
                    attempt.note(output)
                    yield output
            finally:
                await outputs.aclose()
        served()

    def probe(self, provider: Any, slot: str, work: Callable[[], Awaitable[object]]) -> Task | None:
        """Start a probe, unless one holds this slot, or its adapter or session is closing."""
        status, claim = self._status(provider), current_claim()
        running = getattr(status, slot, None)
        if self.closed or self.available(provider) or (running and not running.done()):
            return None
        if claim and claim.call.ledger.round:
            return None

        async def run() -> None:
            _SpeechHandleContextVar.set(None)  # type: ignore[arg-type]  # it serves no turn
            try:
                await work()
            except Exception as error:  # upstream has logged the provider's own errors
                logger.debug("the probe of %s failed: %r", provider.label, error)

        task = self.chores.keep(spawn(run(), f"probe of {provider.label}"))
        self._slots.add(slot)
        setattr(status, slot, task)
        return task

    async def aclose(self) -> None:
        self.closed = True
        probes = []
        for status in self._adapter._status:
            for slot in self._slots:
                probes.append(getattr(status, slot, None))
                setattr(status, slot, None)  # upstream would wait for it without limit
        await self.chores.end(cancel=filter(None, probes))

    def _status(self, provider: Any) -> Any:
        return self._adapter._status[self.providers.index(provider)]


def tracker(kind: str, event: type) -> Callable[[Any], Health]:
    """The function that gives the `Health` of an adapter of this kind."""
    return attached("_hardened_health", lambda adapter: Health(adapter, kind, event))


async def close_adapter(health_of: Callable[[Any], Health], original: Original, self: Any) -> None:
    await health_of(self).aclose()
    await original(self)


async def run_and_probe(
    health_of: Callable[[Any], Health], original: Original, self: Any, *args: Any
) -> None:
    """Upstream probes only the providers that a request passed on its way to a working one."""
    probed = self._hardened_probed = set()
    try:
        await original(self, *args)
    except Exception:
        _probe_the_rest(health_of, self, probed)
        raise
    _probe_the_rest(health_of, self, probed)


def _probe_the_rest(health_of: Callable[[Any], Health], stream: Any, probed: set[int]) -> None:
    for provider in health_of(stream._fallback_adapter).unavailable():
        if id(provider) not in probed:
            stream._try_recovery(provider)


async def drain(outputs: AsyncGenerator[Any, None]) -> None:
    async with contextlib.aclosing(outputs):
        async for _ in outputs:
            pass
