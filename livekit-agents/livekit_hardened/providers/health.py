"""Which of an adapter's providers are available, and the probes that find out."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from livekit.agents.voice.agent_activity import _SpeechHandleContextVar

from ..aio.waiting import Task
from ..patching import Original, attached
from ..runtime import metrics
from ..runtime.logs import logger
from ..session.call import claim_of, current_claim
from ..session.tasks import Role
from . import limits
from .background import BackgroundTasks, spawn


class Adapters:
    """One class of fallback adapter: where it keeps its providers, and how it announces them."""

    def __init__(self, providers_field: str, event_name: str, event: type) -> None:
        self.providers_field, self.event_name, self.event = providers_field, event_name, event
        self.health = attached("health", lambda adapter: Health(adapter, self))


@dataclass
class _Record:
    failures: int = 0
    failed_at: float = -math.inf
    breaks_off: bool = False
    """Its latest failure came after its output had begun."""
    recoveries: int = 0
    losses: int = 0
    """Races in a row in which it was overtaken."""
    silence: float = 0.0
    """Seconds for which interrupted requests have waited for it, since it last answered."""
    chain_silence: float = 0.0
    """The same for the steps that follow its tool calls, since it last answered one of those."""
    trailed_off: float = 0.0
    """The same in mid-output, in timeouts, since it last finished an answer."""


class HealthReporter:
    """Tells `Health` how one request to one provider went.

    A success older than the latest failure proves nothing, nor does a failure older than the latest
    recovery.
    """

    def __init__(
        self, health: Health, provider: Any, record: _Record, *, probe: bool, chain_step: bool
    ) -> None:
        self.provider, self._health, self._record, self._probe = provider, health, record, probe
        self._failures, self._recoveries = record.failures, record.recoveries
        self._is_chain_step = chain_step

    def served(self) -> None:
        if self._record.failures == self._failures and not (self._probe and self._health.closed):
            self._health.announce(self.provider, True)
        self._failures = self._record.failures

    def failed(self, *, in_mid_output: bool = False) -> None:
        if not (self.has_recovered or self._probe):
            self._record.breaks_off = in_mid_output
            self._record.failures += 1
            self._record.failed_at = asyncio.get_running_loop().time()
            self._health.announce(self.provider, False)

    @property
    def has_recovered(self) -> bool:
        """Since this request began."""
        return self._record.recoveries != self._recoveries

    def won(self) -> None:
        self._record.losses, self._record.trailed_off = 0, 0.0

    def lost(self) -> None:
        self._record.losses += 1
        if self._record.losses >= limits.LOSSES:
            self.failed()

    @property
    def earlier_silence(self) -> float:
        return self._record.chain_silence if self._is_chain_step else self._record.silence

    def end_silence(self) -> None:
        self._record.silence = 0.0
        if self._is_chain_step:
            self._record.chain_silence = 0.0

    def interrupted(self, silence: float) -> None:
        if self._is_chain_step:
            self._record.chain_silence += silence
        else:
            self._record.silence += silence

    def trailed_off(self, timeouts: float) -> None:
        """It was interrupted in a silence in mid-output. Its first word would win every race."""
        record = self._record
        is_again, record.trailed_off = record.trailed_off > 0, record.trailed_off + timeouts
        if is_again and record.trailed_off >= 1 and len(self._health.providers) > 1:
            self.failed(in_mid_output=True)


class Health:
    """Works on upstream's own status records, so its code and ours always agree."""

    def __init__(self, adapter: Any, kind: Adapters) -> None:
        self.providers: list[Any] = getattr(adapter, kind.providers_field)
        self.background = BackgroundTasks()
        self.closed = False
        self.adapter, self._kind = adapter, kind
        self.kind = kind.event_name.partition("_")[0]
        self._records = [_Record() for _ in self.providers]
        self._probe_fields: set[str] = set()
        self._set_aside: dict[tuple[int, str], Task] = {}

    def available(self, provider: Any) -> bool:
        return bool(self.status(provider).available)

    def breaks_off(self, provider: Any) -> bool:
        return self._record(provider).breaks_off and not self.available(provider)

    def failed_at(self, provider: Any) -> float:
        return self._record(provider).failed_at

    def has_backup_for(self, provider: Any) -> bool:
        return any(self.available(other) for other in self.providers if other is not provider)

    def announce(self, provider: Any, available: bool) -> None:
        if self.available(provider) != available:
            self.status(provider).available = available
            if available:
                self._record(provider).recoveries += 1
                logger.info("%s is available again", provider.label)
            self.adapter.emit(self._kind.event_name, self._kind.event(provider, available))

    def reporter(self, provider: Any, *, probe: bool, chain_step: bool = False) -> HealthReporter:
        return HealthReporter(
            self, provider, self._record(provider), probe=probe, chain_step=chain_step
        )

    def count_race(self, winner: Any, losers: Sequence[Any]) -> None:
        for result, providers in (("won", [winner]), ("lost", losers)):
            for provider in providers:
                labels = metrics.naming(self.kind, provider, self.providers)
                metrics.RACES.record(**labels, result=result)

    def may_probe(self, provider: Any, field: str) -> bool:
        """Not if a probe is running in this field, or if the adapter or the session is closing."""
        if self.closed or self.available(provider) or self.is_probing(provider, field):
            return False
        return not ((claim := current_claim()) and claim.call.closing)

    def is_probing(self, provider: Any, field: str) -> bool:
        probe = getattr(self.status(provider), field, None)
        return probe is not None and not probe.done()

    def probe(
        self, provider: Any, field: str, work: Callable[[], Awaitable[object]]
    ) -> Task | None:
        """Start a probe if it may, and keep it in this field of the provider's status."""

        async def run() -> None:
            _SpeechHandleContextVar.set(None)  # type: ignore[arg-type]  # it serves no turn
            try:
                await work()
            except Exception:  # upstream has logged the provider's own errors
                logger.debug("the probe of %s failed", provider.label, exc_info=True)

        if not self.may_probe(provider, field):
            return None
        task = spawn(run(), f"probe of {provider.label}", Role.PROBE)
        setattr(self.status(provider), field, task)
        self.adopt_probe(provider, field)
        return task

    def make_way(self, provider: Any, field: str) -> None:
        """Free this field for a new probe. The oldest goes on, since it may be only slow."""
        status, key = self.status(provider), (id(provider), field)
        probe = getattr(status, field)
        setattr(status, field, None)
        if key in self._set_aside:
            probe.cancel()
            self.background.finish_in_background(probe, f"probe of {provider.label}")
        else:
            self._set_aside[key] = probe
            probe.add_done_callback(lambda _: self._set_aside.pop(key))

    def probe_as_stock(self, provider: Any, field: str, start: Callable[[], object]) -> None:
        """Let upstream `start` its own probe, which it keeps in this field."""
        if self.may_probe(provider, field):
            start()
            self.adopt_probe(provider, field)

    def adopt_probe(self, provider: Any, field: str) -> None:
        """See that the probe in this field ends with the adapter, and with the session."""
        task, name = getattr(self.status(provider), field), f"probe of {provider.label}"
        self._probe_fields.add(field)
        self.background.keep_probe(task, name)
        if (claim := current_claim()) and claim_of(task) is None:
            claim.call.tasks.adopt(task, Role.PROBE, name)

    async def aclose(self) -> None:
        self.closed = True
        for task in self._set_aside.values():
            task.cancel()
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
