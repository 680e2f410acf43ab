"""A spoken call on LiveKit Inference's stand-in, with every retry and timeout at its default."""

import contextlib
import math
import os
from unittest import mock

from livekit import rtc
from livekit.agents import Agent, function_tool, inference, llm, stt, tts, utils
from livekit.plugins.faults import Faults, offline_session, speech

from livekit_hardened import set_hedge_delay
from plugins.call import PATIENCE, Pair, comes_true
from plugins.default_call import TimedSpeaker
from plugins.inference_servers import Gateway, InferenceLLM, InferenceSTT, InferenceTTS
from plugins.stt_call import OpenMicrophone
from support import events, now

MODELS = {
    "stt": ("deepgram/nova-3", "assemblyai/universal-streaming"),
    "llm": ("openai/gpt-4.1-mini", "google/gemini-2.5-flash"),
    "tts": ("cartesia/sonic-3", "rime/arcana"),
}
_KINDS = {
    "stt": (InferenceSTT, inference.STT, stt.FallbackAdapter),
    "llm": (InferenceLLM, inference.LLM, llm.FallbackAdapter),
    "tts": (InferenceTTS, inference.TTS, tts.FallbackAdapter),
}


class Microphone(OpenMicrophone):
    """Sends a frame every 0.1 s, at the STT's own rate, since resampling would garble its word."""

    RATE, SAMPLES = 16000, 1600

    def next_frame(self):
        if not self.words:
            return rtc.AudioFrame.create(self.RATE, 1, self.SAMPLES)
        data = speech(self.words.popleft()).data[: self.SAMPLES]
        return rtc.AudioFrame(data.tobytes(), self.RATE, 1, self.SAMPLES)


class InferenceCall:
    """`async with` starts the gateway. `start()` answers the call, so faults can come first.

    Without `adapters`, the session is given the primaries' model strings.
    """

    def __init__(self, *, adapters=True, hedge_delay=None, tool=True):
        self.pairs = {kind: Pair(server) for kind, (server, _, _) in _KINDS.items()}
        self.stt, self.llm, self.tts = self.pairs.values()
        self._adapters, self._hedge_delay, self._tool = adapters, hedge_delay, tool
        self.tool_runs = 0

    async def __aenter__(self):
        self._stack = stack = contextlib.AsyncExitStack()
        await stack.enter_async_context(utils.http_context.open())
        routes = [zip(MODELS[kind], pair.servers, strict=True) for kind, pair in self.pairs.items()]
        self.gateway = Gateway({model: server for route in routes for model, server in route})
        await self.gateway.start()
        stack.push_async_callback(self.gateway.aclose)
        return self

    async def __aexit__(self, *_):
        for server in self.stt.servers:
            if server.hits["frozen"]:  # or the plugin waits 10 s for its goodbye
                server.disconnect()
        await self._stack.aclose()

    async def start(self):
        @function_tool
        async def balance():
            """Look the balance up."""
            self.tool_runs += 1
            return "42 euros"

        faults = Faults()
        with mock.patch.dict(os.environ, self.gateway.environment):
            models = {kind: self._model(kind) for kind in MODELS}
            self.session = offline_session(faults, session_close_transcript_timeout=0.1, **models)
        for kind in MODELS:
            self._stack.push_async_callback(getattr(self.session, kind).aclose)
        self.microphone = self.session.input.audio = Microphone(faults)
        self.speaker = self.session.output.audio = TimedSpeaker(faults)
        self.errors = events(self.session, "error")
        self._stack.push_async_callback(self.session.aclose)
        await self.session.start(Agent(instructions="Be brief.", tools=[balance] * self._tool))

    def _model(self, kind):
        if not self._adapters:
            return MODELS[kind][0]
        _, provider, adapter = _KINDS[kind]
        pair = self.pairs[kind]
        pair.adapt(kind, [provider(model) for model in MODELS[kind]], adapter)
        if self._hedge_delay is not None:
            set_hedge_delay(pair.adapter, self._hedge_delay)
        for plugin in pair.plugins:
            self._stack.push_async_callback(plugin.aclose)
        return pair.adapter

    async def ask(self, patience=PATIENCE):
        """Run a turn. Returns the silence before the reply, infinite if none came in time."""
        replies = len(self.said_by("assistant"))
        self.speaker.samples.clear()
        self.speaker.first_frame_at = math.inf
        self.microphone.words.extend(["balance", "please"])
        await comes_true(lambda: not self.microphone.words)
        began = now()
        await comes_true(lambda: len(self.said_by("assistant")) > replies, patience)
        return self.speaker.first_frame_at - began

    def said_by(self, role):
        messages = [item for item in self.session.history.items if item.type == "message"]
        return [item.text_content.strip() for item in messages if item.role == role]
