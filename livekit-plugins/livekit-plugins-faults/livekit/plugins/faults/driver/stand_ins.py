"""Turns the providers that an application builds into this plugin's."""

from __future__ import annotations

import functools
import inspect
import sys
from abc import ABC
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from livekit import rtc
from livekit.agents import NOT_GIVEN, Agent, AgentSession, llm, stt, tts, vad
from livekit.agents.voice.agent_activity import AgentActivity

from ..audio import speech
from ..llm import LLM, LLMStream, ToolCall
from ..realtime import RealtimeModel
from ..script import Faults
from ..stt import STT
from ..tts import TTS
from ..vad import VAD
from .model import Model
from .patches import Patches

_MODELS = ("stt", "vad", "llm", "tts")
_ADAPTERS = ("fallback_adapter", "stream_adapter", "multi_speaker_adapter", "duplex_adapter")


class _StandIn:
    kind: str
    _replaces: type = object
    _script: Model

    def __getattr__(self, name: str) -> Any:
        """A method that only the real class has, such as `update_options`, does nothing."""
        method = None if name.startswith("_") else getattr(self._replaces, name, None)
        if not inspect.isfunction(method):
            raise AttributeError(f"the stand-in for {self._replaces.__name__} has no {name!r}")
        return _do_nothing_async if inspect.iscoroutinefunction(method) else _do_nothing

    async def _answer(
        self, chat_ctx: llm.ChatContext, tools: Sequence[llm.Tool]
    ) -> Sequence[str | ToolCall]:
        return await self._script.answer(chat_ctx, tools)


class ScriptedLLM(_StandIn, LLM):
    kind = "llm"

    def chat(self, **request: Any) -> LLMStream:
        stream, caller = super().chat(**request), sys._getframe(1)
        if not caller.f_globals["__name__"].startswith("livekit"):
            place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            self._script.opened_by_application.append((stream, place))
        return stream


class ScriptedRealtimeModel(_StandIn, RealtimeModel):
    kind = "realtime"


class ScriptedSTT(_StandIn, STT):
    kind = "stt"


class ScriptedVAD(_StandIn, VAD):
    kind = "vad"


class ScriptedTTS(_StandIn, TTS):
    kind = "tts"

    def _sound(self, word: str) -> rtc.AudioFrame:
        """The samples spell the word, so the caller's speaker can tell what really played."""
        spelt = (self.sample_rate, self.num_channels) == (24000, 1)
        return speech(word) if spelt else super()._sound(word)


_STAND_INS: dict[type, type[_StandIn]] = {
    llm.LLM: ScriptedLLM,
    llm.RealtimeModel: ScriptedRealtimeModel,
    stt.STT: ScriptedSTT,
    tts.TTS: ScriptedTTS,
    vad.VAD: ScriptedVAD,
}
if duplex_model := getattr(llm, "DuplexModel", None):
    _STAND_INS[duplex_model] = ScriptedRealtimeModel


class StandIns:
    def __init__(self, faults: Faults, model: Model, keep: Sequence[type]) -> None:
        self._faults, self._model, self._keep = faults, model, tuple(keep)
        self._counts: Counter[str] = Counter()

    def make(self, base: type) -> Any:
        return self._become(object.__new__(_STAND_INS[base]), base)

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
            if self._is_replaced(type(provider)):
                self._become(provider, type(provider))
            else:  # a class that is kept has called its parent's
                original(provider, *args, **kw)

        def build(*_: Any, **__: Any) -> Any:
            return self._become(object.__new__(_stand_in_for(cls)), cls)

        self._patches.wrap(cls, "__init__", init)
        for name, member in list(vars(cls).items()):
            # Such as `with_azure`, which wants its key before it calls the constructor.
            is_factory = name == "load" or name.startswith("with_")
            if is_factory and isinstance(member, (staticmethod, classmethod)):
                self._patches.assign(cls, name, staticmethod(build))

    def _become(self, provider: Any, replaces: type, **options: Any) -> Any:
        """In place, so that whatever holds the provider now holds the stand-in."""
        stand_in: Any = _stand_in_for(replaces)
        try:
            provider.__class__ = stand_in
        except TypeError:
            provider.__class__ = _laid_out_on_abc(stand_in)
        self._counts[stand_in.kind] += 1
        count = self._counts[stand_in.kind]
        name = stand_in.kind + (str(count) if count > 1 else "")
        provider.__init__(self._faults, name=name, **options)
        provider._replaces, provider._script = replaces, self._model
        return provider

    def _adopt(self, provider: Any) -> None:
        """Replace, until the call ends, a provider that was built before it began."""
        cls = type(provider)
        if _is_adapter(cls):
            for held in list(vars(provider).values()):
                for inner in held if isinstance(held, (list, tuple)) else [held]:
                    self._adopt(inner)
            return
        is_stale = isinstance(provider, _StandIn) and provider._script is not self._model
        if not is_stale and not self._is_replaced(cls):
            return
        state, options = dict(vars(provider)), {}
        if isinstance(provider, tts.TTS):  # an adapter has noted them
            options = {"sample_rate": provider.sample_rate, "num_channels": provider.num_channels}
        self._patches.callback(_restore, provider, cls, state)
        self._become(provider, provider._replaces if is_stale else cls, **options)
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
        session._opts.preemptive_generation["enabled"] = False  # it would use up replies

    def _new_activity(
        self, original: Callable[..., None], activity: Any, agent: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.adopt_models_of(agent)
        self._patches.assign(agent, "_interruption_detection", NOT_GIVEN)
        if agent._vad is None:
            self._patches.assign(agent, "_vad", NOT_GIVEN)
        if agent._turn_detection not in (NOT_GIVEN, "manual"):
            self._patches.assign(agent, "_turn_detection", "vad")
        handling = getattr(agent, "_turn_handling", {})
        if "preemptive_generation" in handling:
            off = {"preemptive_generation": {"enabled": False}}
            self._patches.assign(agent, "_turn_handling", handling | off)
        original(activity, agent, *args, **kwargs)


def _stand_in_for(cls: type) -> type[_StandIn]:
    return next(stand_in for base, stand_in in _STAND_INS.items() if issubclass(cls, base))


@functools.cache
def _laid_out_on_abc(stand_in: type) -> type:
    """Python changes an object's class only to one whose first bases are laid out alike."""
    return type(stand_in.__name__, (type("_Layout", (ABC,), {}), stand_in), {})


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


async def _do_nothing_async(*_: Any, **__: Any) -> None:
    return None
