"""Which of an adapter's providers are available, and the probes that find out."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

from livekit.agents.voice.agent_activity import _SpeechHandleContextVar

from ..call.tasks import Role, Task, claim_of, current_claim
from ..patching import Original, Patch, attached, log_own_error
from ..settings import logger
from .chores import Chores, spawn
from .silence import Attempt

_T = TypeVar("_T")

# On a request's stream: the ids of the providers that it has probed.
probed_by = attached("probed", lambda _: set[int]())


class Adapters:
    """One class of fallback adapter: where it keeps its providers, and how it announces them."""

    def __init__(
        self, adapter: type, providers_field: str, status: type, event_name: str, event: type
    ) -> None:
        self._adapter, self._status = adapter, status
        self.providers_field, self.event_name, self.event = providers_field, event_name, event
        self.health = attached("health", lambda adapter: Health(adapter, self))

    def require(self, patch: Patch, *probe_fields: str) -> None:
        patch.require(self._adapter, self.providers_field, "_status")
        patch.require(self._status, "available", *probe_fields)
        patch.calls(self.event, "__init__", ..., ...)


class Health:
    """Works on upstream's own status records, so its code and ours always agree."""

    def __init__(self, adapter: Any, kind: Adapters) -> None:
        self.providers: list[Any] = getattr(adapter, kind.providers_field)
        self.chores = Chores()
        self.closed = False
        self._adapter, self._kind = adapter, kind
        self._failures = [0] * len(self.providers)
        self._recoveries = [0] * len(self.providers)
        self._overlooked: set[int] = set()
        self._probe_fields: set[str] = set()

    def available(self, provider: Any) -> bool:
        index = self.providers.index(provider)
        return bool(self._adapter._status[index].available) or index in self._overlooked

    def unavailable(self) -> list[Any]:
        return [provider for provider in self.providers if not self.available(provider)]

    def behind_first_available(self) -> list[Any]:
        """Upstream probes only the providers that a request passed on its way to a working one."""
        return list(itertools.dropwhile(lambda p: not self.available(p), self.providers))

    def announce(self, provider: Any, available: bool) -> None:
        if self.available(provider) != available:
            self.status(provider).available = available
            if available:
                self._recoveries[self.providers.index(provider)] += 1
                logger.info("%s is available again", provider.label)
            self._adapter.emit(self._kind.event_name, self._kind.event(provider, available))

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
            elif not probe and self.status(provider).available:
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

    def may_probe(self, provider: Any, field: str) -> bool:
        """Not if a probe is running in this field, or if the adapter or the session is closing."""
        running, claim = getattr(self.status(provider), field, None), current_claim()
        if self.closed or self.available(provider) or (running and not running.done()):
            return False
        return not (claim and claim.call.closing)

    def probe(
        self, provider: Any, field: str, work: Callable[[], Awaitable[object]]
    ) -> Task | None:
        """Start a probe if it may, and keep it in this field of the provider's status."""

        async def run() -> None:
            _SpeechHandleContextVar.set(None)  # type: ignore[arg-type]  # it serves no turn
            try:
                await work()
            except Exception as error:  # upstream has logged the provider's own errors
                logger.debug("the probe of %s failed: %r", provider.label, error)

        if not self.may_probe(provider, field):
            return None
        task = spawn(run(), f"probe of {provider.label}", Role.PROBE)
        setattr(self.status(provider), field, task)
        self.adopt_probe(provider, field)
        return task

    def adopt_probe(self, provider: Any, field: str) -> None:
        """See that the probe in this field ends with the adapter, and with the session."""
        task, name = getattr(self.status(provider), field), f"probe of {provider.label}"
        self._probe_fields.add(field)
        self.chores.keep_probe(task, name)
        if (claim := current_claim()) and claim_of(task) is None:
            claim.call.tasks.adopt(task, Role.PROBE, name)

    async def aclose(self) -> None:
        self.closed = True
        for status in self._adapter._status:
            for field in self._probe_fields:
                if probe := getattr(status, field, None):
                    probe.cancel()
                setattr(status, field, None)  # upstream would wait for it without limit
        await self.chores.end()

    def status(self, provider: Any) -> Any:
        return self._adapter._status[self.providers.index(provider)]


async def close_adapter(
    kind: Adapters, original: Original, self: Any, *args: Any, **kwargs: Any
) -> Any:
    await kind.health(self).aclose()
    return await original(self, *args, **kwargs)


async def run_and_probe(
    kind: Adapters, original: Original, self: Any, *args: Any, **kwargs: Any
) -> None:
    """Upstream probes only the providers that a request passed on its way to a working one."""
    probed_by(self).clear()
    try:
        await original(self, *args, **kwargs)
    except Exception:
        _probe_the_rest(kind, self)
        raise
    _probe_the_rest(kind, self)


def _probe_the_rest(kind: Adapters, stream: Any) -> None:
    try:
        for provider in kind.health(stream._fallback_adapter).unavailable():
            if id(provider) not in probed_by(stream):
                stream._try_recovery(provider)
    except Exception:
        log_own_error("starting probes")


async def discard_output(outputs: Any) -> None:
    async with contextlib.aclosing(outputs):
        async for _ in outputs:
            pass
