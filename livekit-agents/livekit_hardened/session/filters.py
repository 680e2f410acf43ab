"""Where the application, or its STT, may hold words back or act on them."""

from __future__ import annotations

from typing import Any

from livekit import rtc
from livekit.agents import Agent, stt
from livekit.agents.voice.agent_activity import AgentActivity

_PLUGINS = ("livekit.plugins.", "livekit.agents.inference.")
_MASKS = ("redact", "pii", "suppress")


def providers_of(provider: stt.STT[Any] | None) -> list[stt.STT[Any]]:
    """It, and each STT that it holds."""
    found = [provider] if provider else []
    for holder in found:
        for value in vars(holder).values():
            held = value if isinstance(value, (list, tuple)) else [value]
            found += [each for each in held if isinstance(each, stt.STT) and each not in found]
    return found


def overrides(agent: Agent, hook: str) -> bool:
    method = getattr(getattr(agent, hook), "__func__", None)
    return method is not getattr(Agent, hook) or method.__module__ != Agent.__module__


def application_handles(emitter: rtc.EventEmitter[Any], event: str) -> bool:
    modules = (str(getattr(each, "__module__", "")) for each in emitter._events.get(event, ()))
    return not all(module.startswith(("livekit.agents.", "livekit.plugins.")) for module in modules)


def may_filter(activity: AgentActivity) -> bool:
    """A mask or a gate often deals only with final transcripts."""
    if overrides(activity.agent, "stt_node"):
        return True
    return any(_is_altered(each) or _masks(each) for each in providers_of(activity.stt))


def _is_altered(provider: stt.STT[Any]) -> bool:
    """The application has wrapped an STT, or subclassed a provider's."""
    own, *bases = (cls.__module__ for cls in type(provider).__mro__)
    is_subclass = any(base.startswith(_PLUGINS) and ".faults." not in base for base in bases)
    return not own.startswith("livekit.") and (is_subclass or len(providers_of(provider)) > 1)


def _masks(provider: stt.STT[Any]) -> bool:
    options = {**vars(provider), **getattr(getattr(provider, "_opts", None), "__dict__", {})}
    if isinstance(extra := options.get("extra_kwargs"), dict):
        options |= extra
    return any(value for name, value in options.items() if any(mask in name for mask in _MASKS))
