"""How long a provider may be silent before the next one is asked too."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..patching import Slot
from ..runtime.settings import default_hedge_delay

if TYPE_CHECKING:
    from livekit.agents import llm, stt, tts

_delay = Slot[float]("hedge_delay")


def set_hedge_delay(
    adapter: llm.FallbackAdapter | stt.FallbackAdapter | tts.FallbackAdapter, seconds: float | None
) -> None:
    """Ask this adapter's next provider too, once one has been silent for `seconds`.

    This also vouches that a request may be sent to several of the adapter's LLMs, so do not call it
    for one that runs tools or keeps a conversation itself, as a LangGraph agent does.

    It takes the place of `LIVEKIT_HARDENED_HEDGE_DELAY` from the next request on. With `math.inf`
    only a failure, or twelve silent timeouts, brings the next in. None undoes an earlier call.
    """
    from livekit.agents import llm, stt, tts

    if not isinstance(adapter, (llm.FallbackAdapter, stt.FallbackAdapter, tts.FallbackAdapter)):
        raise TypeError(f"adapter must be an LLM, STT or TTS FallbackAdapter, not {adapter!r}")
    if seconds is None:
        _delay.clear(adapter)
    elif isinstance(seconds, bool) or not isinstance(seconds, (int, float)):
        raise TypeError(f"seconds must be a number, not {seconds!r}")
    elif not seconds >= 0:
        raise ValueError(f"seconds must be 0 or more, or inf, not {seconds!r}")
    else:
        _delay.set(adapter, float(seconds))


def own_hedge_delay(adapter: object) -> float | None:
    return _delay.get(adapter)


def hedge_delay(adapter: object) -> float | None:
    """The adapter's own delay, or else the environment's. None if neither is set."""
    seconds = _delay.get(adapter)
    return default_hedge_delay() if seconds is None else seconds
