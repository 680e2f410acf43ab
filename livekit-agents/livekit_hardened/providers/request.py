"""What the race needs to know about one kind of request."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Any, Generic, TypeVar

from livekit.agents import DEFAULT_API_CONNECT_OPTIONS

from . import limits, repeatable
from .attempt import Attempt, OutputDue
from .health import Health
from .hedging import hedge_delay

Output = TypeVar("Output")


class Request(ABC, Generic[Output]):
    probe_field: str
    """Where upstream's record of a provider keeps a probe of this kind."""
    default_timeout = DEFAULT_API_CONNECT_OPTIONS.timeout
    empty_answer_waits = 1.0
    """For how many timeouts a provider may be silent before a later one's empty answer is used."""
    in_tool_chain = False
    """The request goes on from a tool call of the first provider in `order`."""
    has_called_tool = False
    """The consumer has been given a tool call, which a provider that took over would repeat."""
    has_resumed = False
    """A sentence has been begun again. The race and a provider's watch share that one repeat."""
    plays_until = 0.0
    """When the output so far will have been used up. Until then a provider may be pacing itself."""

    def __init__(self, health: Health, timeout: float) -> None:
        self.health, self.delay = health, hedge_delay(health.adapter)
        self.timeout = timeout if timeout and timeout > 0 else float("inf")
        self.look_every = min(self.timeout / limits.LOOKS_PER_TIMEOUT, limits.LONGEST_LOOK)

    @abstractmethod
    def ask(self, attempt: Attempt) -> AsyncGenerator[Output, None]:
        """Make the request of the attempt's provider."""

    @abstractmethod
    def is_content(self, attempt: Attempt, output: Output) -> bool:
        """Whether this output is an answer, and so wins the race."""

    @abstractmethod
    async def begin_output(self, attempt: Attempt) -> None:
        """What is delivered from now on is this attempt's."""

    @abstractmethod
    def deliver(self, output: Output) -> None:
        """Hand this to the consumer."""

    @abstractmethod
    def usage_of(self, loser: Attempt, **fields: Any) -> object | None:
        """Metrics with these fields, for an attempt that was cancelled before it reported any."""

    @abstractmethod
    def probe(self, provider: Any) -> None:
        """Find out in the background whether this provider, which is down, has recovered."""

    def order(self) -> list[Any]:
        """The providers, best first."""
        return self.health.providers

    def may_race(self, provider: Any) -> bool:
        return repeatable.may_race(self.health.adapter, provider)

    def is_all_repeatable(self) -> bool:
        """If not, a timeout of ours could send this request, or the next, to an unknown model."""
        return all(map(self.may_race, self.health.providers))

    def may_ask_twice(self, provider: Any) -> bool:
        return repeatable.may_ask_twice(provider)

    def is_up_once_served(self, provider: Any) -> bool:
        return True

    def may_start_over(self) -> bool:
        """Whether another provider may take over from one whose output has begun."""
        return False

    def may_pause(self, provider: Any) -> bool:
        """Whether a timeout of silence in mid-output says nothing about its health."""
        return False

    def output_due(self, attempt: Attempt) -> OutputDue:
        return OutputDue.CERTAINLY
