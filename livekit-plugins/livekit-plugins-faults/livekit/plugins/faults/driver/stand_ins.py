"""Turns the providers that an application builds into this plugin's."""

from __future__ import annotations

import functools
import sys
from abc import ABC
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from livekit.agents import NOT_GIVEN, Agent, AgentSession, llm, stt, tts, vad
from livekit.agents.voice.agent_activity import AgentActivity

from ..llm import LLM
from ..realtime import RealtimeModel
from ..script import Faults
from ..stt import STT
from ..tts import TTS
from ..vad import VAD
from .constructors import check_arguments, run_offline
from .model import Model
from .patches import Patches
from .scripted import (
    ScriptedLLM,
    ScriptedRealtimeModel,
    ScriptedSTT,
    ScriptedTTS,
    ScriptedVAD,
    StandIn,
)
from .wire import Wire

_MODELS = ("stt", "vad", "llm", "tts")
_ADAPTERS = ("fallback_adapter", "stream_adapter", "multi_speaker_adapter", "duplex_adapter")


_STAND_INS: dict[type, type[StandIn]] = {
    llm.LLM: ScriptedLLM,
    llm.RealtimeModel: ScriptedRealtimeModel,
    stt.STT: ScriptedSTT,
    tts.TTS: ScriptedTTS,
    vad.VAD: ScriptedVAD,
}
if duplex_model := getattr(llm, "DuplexModel", None):
    _STAND_INS[duplex_model] = ScriptedRealtimeModel


class StandIns:
    def __init__(
        self, faults: Faults, model: Model, keep: Sequence[type], on_failure: Callable[[], None]
    ) -> None:
        self.by_name: dict[str, Any] = {}
        self._faults, self._model, self._keep = faults, model, tuple(keep)
        self._on_failure = on_failure
        self._is_building = False
        self._on_new: list[Callable[[Any], None]] = []
        # Classes of this call's own: the budget for extra requests goes by a provider's class.
        self._in_module = functools.cache(_in_module)

    def make(self, base: type) -> Any:
        return self._become(object.__new__(_STAND_INS[base]), base, __name__)

    def for_each(self, action: Callable[[Any], None]) -> None:
        """Those that there are, and those to come."""
        self._on_new.append(action)
        for provider in list(self.by_name.values()):
            action(provider)

    def install(self, patches: Patches) -> None:
        self._patches = patches

        def on_new_class(cls: type, /, **_: Any) -> None:
            self._replace_constructors(cls)

        for base in _STAND_INS:
            for cls in set(_subclasses(base)):
                self._replace_constructors(cls)
            self._watch_for_subclasses(base, on_new_class)
        # These load a model from disk. No turn detector is ever asked.
        if module := sys.modules.get("livekit.plugins.turn_detector.base"):
            patches.assign(module.EOUModelBase, "__init__", _do_nothing)
        patches.wrap(AgentSession, "__init__", self._new_session)
        patches.wrap(AgentActivity, "__init__", self._new_activity)

    def adopt_models_of(self, agent: Agent) -> None:
        for name in _MODELS:
            self._adopt(getattr(agent, name))

    def _watch_for_subclasses(self, base: Any, note: Callable[..., None]) -> None:
        """For a plugin that the entrypoint imports only when it runs."""

        def init_subclass(cls: Any, /, **kwargs: Any) -> None:
            super(base, cls).__init_subclass__(**kwargs)
            note(cls)

        self._patches.assign(base, "__init_subclass__", classmethod(init_subclass))

    def _is_replaced(self, cls: type) -> bool:
        ours = (LLM, RealtimeModel, STT, TTS, VAD)
        if cls in _STAND_INS or issubclass(cls, ours + self._keep):
            return False
        return issubclass(cls, tuple(_STAND_INS)) and not _is_adapter(cls)

    def _replace_constructors(self, cls: type) -> None:
        if not self._is_replaced(cls):
            return

        def init(original: Callable[..., None], provider: Any, /, *args: Any, **kw: Any) -> None:
            real = type(provider)
            if self._is_building or not self._is_replaced(real):  # a parent's constructor
                return original(provider, *args, **kw)
            is_built, _ = self._build(real, original, (provider, *args), kw)
            self._become(provider, real, _module_for(real, is_built=is_built))

        def factory(original: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
            if self._is_building:
                return original(*args, **kw)
            is_built, provider = self._build(cls, original, args, kw)
            real = type(provider) if is_built else cls
            provider = provider if is_built else object.__new__(_stand_in_for(cls))
            return self._become(provider, real, _module_for(real, is_built=is_built))

        self._patches.wrap(cls, "__init__", init)
        for name, member in list(vars(cls).items()):
            # Such as `with_azure`, which wants its key before it calls the constructor.
            is_factory = name == "load" or name.startswith("with_")
            if is_factory and isinstance(member, (staticmethod, classmethod)):
                replacement = functools.partial(factory, getattr(cls, name))
                self._patches.assign(cls, name, staticmethod(replacement))

    def _build(
        self, cls: type, function: Callable[..., Any], args: Sequence[object], kw: dict[str, Any]
    ) -> tuple[bool, Any]:
        check_arguments(function, args, kw)
        if not issubclass(cls, (llm.LLM, stt.STT, tts.TTS)):
            return False, None
        self._is_building = True
        try:
            return run_offline(cls, function, args, kw)
        finally:
            self._is_building = False

    def _become(self, provider: Any, replaces: type, module: str, **options: Any) -> Any:
        """In place, so that whatever holds the provider now holds the stand-in."""
        stand_in: Any = _stand_in_for(replaces)
        model_name = _model_name_of(provider)
        try:
            provider.__class__ = self._in_module(module, stand_in)
        except TypeError:
            provider.__class__ = self._in_module(module, _Layout, stand_in)
        count = 1 + sum(other.kind == stand_in.kind for other in self.by_name.values())
        name = stand_in.kind + (str(count) if count > 1 else "")
        provider.__init__(Wire(self._faults, stand_in.kind), name=name, **options)
        provider._replaces, provider._model_name = replaces, model_name
        provider._script, provider._on_failure = self._model, self._on_failure
        self.by_name[name] = provider
        for action in self._on_new:
            action(provider)
        return provider

    def _adopt(self, provider: Any) -> None:
        """Replace, until the call ends, a provider that was built before it began."""
        cls = type(provider)
        if _is_adapter(cls):
            for held in list(vars(provider).values()):
                for inner in held if isinstance(held, (list, tuple)) else [held]:
                    self._adopt(inner)
            return
        is_stale = isinstance(provider, StandIn) and provider._script is not self._model
        if not is_stale and not self._is_replaced(cls):
            return
        state, options = dict(vars(provider)), {}
        if isinstance(provider, tts.TTS):  # an adapter has noted them
            options = {"sample_rate": provider.sample_rate, "num_channels": provider.num_channels}
        self._patches.callback(_restore, provider, cls, state)
        self._become(provider, provider._replaces if is_stale else cls, cls.__module__, **options)
        if "_events" in state:
            provider._events = state["_events"]  # its listeners

    def _new_session(self, original: Callable[..., None], session: Any, **options: Any) -> None:
        for name in _MODELS:
            self._adopt(options.get(name))
        # There is no echo to cancel, and only the VAD can tell when this caller has finished.
        options["aec_warmup_duration"] = None
        options["vad"] = options.get("vad") or self.make(vad.VAD)
        original(session, **options)
        if session._turn_detection != "manual":
            session._turn_detection = session._opts.turn_handling["turn_detection"] = "vad"
        session._interruption_detection = "vad"
        session._opts.interruption["resume_false_interruption"] = False

    def _new_activity(
        self, original: Callable[..., None], activity: Any, agent: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.adopt_models_of(agent)
        self._patches.assign(agent, "_interruption_detection", NOT_GIVEN)
        if agent._vad is None:
            self._patches.assign(agent, "_vad", NOT_GIVEN)
        if agent._turn_detection not in (NOT_GIVEN, "manual"):
            self._patches.assign(agent, "_turn_detection", "vad")
        original(activity, agent, *args, **kwargs)


def _stand_in_for(cls: type) -> type[StandIn]:
    return next(stand_in for base, stand_in in _STAND_INS.items() if issubclass(cls, base))


class _Layout(ABC):  # noqa: B024
    """Python changes an object's class only to one whose first bases are laid out alike."""


def _in_module(module: str, *bases: type) -> type:
    return type(bases[-1].__name__, bases, {"__module__": module})


def _module_for(real: type, *, is_built: bool) -> str:
    """A provider is known to be repeatable by its class's module and its settings.

    A stand-in that has the real one's settings has its module too, and so gets the same verdict.
    Any other is unknown, and is never asked twice.
    """
    return real.__module__ if is_built else f"stand_in.{real.__module__}"


def _model_name_of(provider: Any) -> str:
    try:
        return str(provider.model)
    except Exception:  # its constructor has not run
        return "unknown"


def _is_adapter(cls: type) -> bool:
    modules = (base.__module__ for base in cls.__mro__)
    return issubclass(cls, tuple(_STAND_INS)) and any(
        module.startswith("livekit.agents.") and module.endswith(_ADAPTERS) for module in modules
    )


def _subclasses(base: type) -> Iterator[type]:
    children: list[type] = base.__subclasses__()
    for cls in children:
        yield cls
        yield from _subclasses(cls)


def _restore(provider: Any, cls: type, state: dict[str, Any]) -> None:
    provider.__class__, provider.__dict__ = cls, state


def _do_nothing(*_: Any, **__: Any) -> None:
    return None
