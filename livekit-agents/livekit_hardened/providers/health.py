"""Which of an adapter's providers are available, and the probes that find out."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from livekit.agents.voice.agent_activity import _SpeechHandleContextVar

from .. import metrics
from ..call.tasks import Role, Task, claim_of, current_claim
from ..patching import Original, Patch, attached, log_own_error
from ..settings import logger
from . import limits
from .background import BackgroundTasks, spawn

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


@dataclass
class _Record:
    failures: int = 0
    recoveries: int = 0
    losses: int = 0
    """Races in a row in which it was overtaken."""
    in_reserve: bool = False
    """It is down on suspicion: we stopped waiting for it."""


class HealthReporter:
    """Tells `Health` how one request to one provider went.

    A success older than the latest failure proves nothing, nor does a failure older than the latest
    recovery.
    """

    def __init__(self, health: Health, provider: Any, record: _Record, *, probe: bool) -> None:
        self.provider, self._health, self._record, self._probe = provider, health, record, probe
        self._failures, self._recoveries = record.failures, record.recoveries

    def served(self) -> None:
        if self._record.failures == self._failures and not (self._probe and self._health.closed):
            self._health.announce(self.provider, True)
        self._failures = self._record.failures

    def failed(self, *, for_certain: bool = True) -> None:
        record = self._record
        if record.recoveries != self._recoveries:
            return
        if self._probe:  # one that we cut off might have succeeded on stock
            record.in_reserve = record.in_reserve or not for_certain
        else:
            record.failures, record.in_reserve = record.failures + 1, not for_certain
            self._health.announce(self.provider, False)

    def won(self) -> None:
        self._record.losses = 0

    def lost(self) -> None:
        self._record.losses += 1
        if self._record.losses >= limits.LOSSES:
            self.failed(for_certain=False)


class Health:
    """Works on upstream's own status records, so its code and ours always agree."""

    def __init__(self, adapter: Any, kind: Adapters) -> None:
        self.providers: list[Any] = getattr(adapter, kind.providers_field)
        self.background = BackgroundTasks()
        self.closed = False
        self.adapter, self._kind = adapter, kind
        self._records = [_Record() for _ in self.providers]
        self._truth: dict[int, bool] = {}
        self._probe_fields: set[str] = set()

    def available(self, provider: Any) -> bool:
        index = self.providers.index(provider)
        return self._truth.get(index, bool(self.adapter._status[index].available))

    def reserves(self) -> list[Any]:
        """Down, but perhaps only slow. Stock would use them, so they are asked if no other does."""
        suspects = [p for p, r in zip(self.providers, self._records, strict=False) if r.in_reserve]
        return [provider for provider in suspects if not self.available(provider)]

    def unavailable(self) -> list[Any]:
        return [provider for provider in self.providers if not self.available(provider)]

    def behind_first_available(self) -> list[Any]:
        """Upstream probes only the providers that a request passed on its way to a working one."""
        return list(itertools.dropwhile(lambda p: not self.available(p), self.providers))

    def announce(self, provider: Any, available: bool) -> None:
        self.stop_pretending()
        if self.available(provider) != available:
            self.status(provider).available = available
            if available:
                record = self._record(provider)
                record.recoveries, record.in_reserve = record.recoveries + 1, False
                logger.info("%s is available again", provider.label)
            self.adapter.emit(self._kind.event_name, self._kind.event(provider, available))

    def pretend(self, *, up: Sequence[Any], down: Sequence[Any] = ()) -> None:
        """Steer upstream's loop, for the rest of this step of the event loop.

        It gives a turn to each provider that it finds up. After a turn that fails, it marks the
        provider down and announces that, unless it finds it down already.
        """
        for providers, available in ((up, True), (down, False)):
            for provider in providers:
                self._truth.setdefault(self.providers.index(provider), self.available(provider))
                self.status(provider).available = available
        if self._truth:
            asyncio.get_running_loop().call_soon(self.stop_pretending)

    def stop_pretending(self) -> None:
        while self._truth:
            index, available = self._truth.popitem()
            self.adapter._status[index].available = available

    def reporter(self, provider: Any, *, probe: bool) -> HealthReporter:
        return HealthReporter(self, provider, self._record(provider), probe=probe)

    def count_race(self, winner: Any, losers: Sequence[Any]) -> None:
        kind = self._kind.event_name.partition("_")[0]
        for result, providers in (("won", [winner]), ("lost", losers)):
            for provider in providers:
                labels = metrics.naming(kind, provider, self.providers)
                metrics.RACES.record(**labels, result=result)

    @contextlib.contextmanager
    def evidence(
        self, provider: Any, *, probe: bool, lasting: bool = False
    ) -> Iterator[Callable[[], None]]:
        """Around a request that is not raced. Call the result whenever it is really served.

        The caller marks the provider down. A `lasting` request is a stream, whose failure is always
        news.
        """
        record = self._record(provider)
        recoveries = record.recoveries
        try:
            yield self.reporter(provider, probe=probe).served
        except Exception:
            if not probe and (lasting or record.recoveries == recoveries):
                record.failures += 1
            raise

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
        self.background.keep_probe(task, name)
        if (claim := current_claim()) and claim_of(task) is None:
            claim.call.tasks.adopt(task, Role.PROBE, name)

    async def aclose(self) -> None:
        self.closed = True
        for status in self.adapter._status:
            for field in self._probe_fields:
                if probe := getattr(status, field, None):
                    probe.cancel()
                setattr(status, field, None)  # upstream would wait for it without limit
        await self.background.end()

    def status(self, provider: Any) -> Any:
        return self.adapter._status[self.providers.index(provider)]

    def _record(self, provider: Any) -> _Record:
        return self._records[self.providers.index(provider)]


async def close_adapter(
    kind: Adapters, original: Original, self: Any, *args: Any, **kwargs: Any
) -> Any:
    await kind.health(self).aclose()
    return await original(self, *args, **kwargs)


@contextlib.contextmanager
def probing_the_rest(health: Health, stream: Any) -> Iterator[None]:
    """Upstream probes only the providers that a request passed on its way to a working one."""
    probed_by(stream).clear()
    try:
        yield
    except Exception:
        _probe_the_rest(health, stream)
        raise
    _probe_the_rest(health, stream)


def _probe_the_rest(health: Health, stream: Any) -> None:
    try:
        for provider in health.unavailable():
            if id(provider) not in probed_by(stream):
                stream._try_recovery(provider)
    except Exception:
        log_own_error("starting probes")


async def discard_output(outputs: Any) -> None:
    async with contextlib.aclosing(outputs):
        async for _ in outputs:
            pass
