"""A spoken call on LiveKit Inference's stand-in, with every retry and timeout at its default."""

import os
from unittest import mock

from livekit import rtc
from livekit.agents import inference, llm, stt, tts
from livekit.plugins.faults import Faults, speech

from call_rig import OpenMicrophone
from plugins.call import PATIENCE, Pair, PluginCall, Speaker, comes_true
from plugins.inference_servers import Gateway, InferenceLLM, InferenceSTT, InferenceTTS
from support import now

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


class InferenceCall(PluginCall):
    """`async with` starts the gateway. `start()` answers the call, so faults can come first.

    Without `adapters`, the session is given the primaries' model strings.
    """

    def __init__(self, *, adapters=True, hedge_delay=None, tool=True):
        super().__init__(hedge_delay)
        self.pairs = {kind: Pair(server) for kind, (server, _, _) in _KINDS.items()}
        self.stt, self.llm, self.tts = self.pairs.values()
        self._adapters, self._tool = adapters, tool

    async def set_up(self):
        routes = [zip(MODELS[kind], pair.servers, strict=True) for kind, pair in self.pairs.items()]
        self.gateway = Gateway({model: server for route in routes for model, server in route})
        await self.serve(self.gateway)

    async def __aexit__(self, *_):
        for server in self.stt.servers:
            if server.hits["frozen"]:  # or the plugin waits 10 s for its goodbye
                server.disconnect()
        await super().__aexit__()

    async def start(self):
        with mock.patch.dict(os.environ, self.gateway.environment):
            self.build(
                Faults(),
                microphone=Microphone,
                speaker=Speaker,
                session_close_transcript_timeout=0.1,
                **{kind: self._model(kind) for kind in MODELS},
            )
        self.close_later(*(getattr(self.session, kind) for kind in MODELS))
        await self.answer(tool=self._tool)

    def _model(self, kind):
        if not self._adapters:
            return MODELS[kind][0]
        _, provider, adapter = _KINDS[kind]
        pair = self.pairs[kind]
        pair.adapt(kind, [provider(model) for model in MODELS[kind]], adapter)
        return self.use(pair)

    async def ask(self, patience=PATIENCE):
        """Run a turn. Returns the silence before the reply, infinite if none came in time."""
        replies = len(self.replies)
        self.speaker.forget()
        self.microphone.words.extend(["balance", "please"])
        await comes_true(lambda: not self.microphone.words)
        began = now()
        await comes_true(lambda: len(self.replies) > replies, patience)
        return self.speaker.first_frame_at - began
