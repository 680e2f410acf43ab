"""Running upstream's code so that the close outlives whatever happens in it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

from opentelemetry import trace

from ...aio.deadline import Share
from ...aio.ledger import Step
from ...session.call import Call
from ...session.state import call_of
from .releases import releasing


class Tracing:
    span: trace.Span | None = None
    """That of upstream's close, which the degraded steps go under."""


def note_close_span(call: Call) -> None:
    """Call this from inside upstream's close."""
    tracing = call.part(Tracing)
    tracing.span = tracing.span or trace.get_current_span()


def closing_here(session: object) -> Call | None:
    """The session's call, if the running task is the one that closes it."""
    call = call_of(session)
    return call if call and call.closer and call.closer is asyncio.current_task() else None


@contextlib.contextmanager
def upstream_step(call: Call, name: str, holder: object, fraction: float = 0.5) -> Iterator[None]:
    """Run upstream's code as a step of the close, which goes on if that hangs or raises.

    What it releases is counted as `holder`'s.
    """
    step = Step(call.ledger, name, container=True)
    share = Share(call.deadline, fraction, step.note_cut)
    with releasing(call, holder), contextlib.suppress(Exception), share:
        try:
            with step:
                yield
        except asyncio.CancelledError as error:
            # Upstream awaits a hook's task directly, so cancelling the hook would end the close.
            if type(error) is not asyncio.CancelledError or call.abandoned:
                raise
