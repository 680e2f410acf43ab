"""A session on official LLM and TTS plugins, with or without adapters, and every retry and timeout
at its default. The dead-air benchmark uses it too.
"""

import asyncio

import openai.resources.responses  # noqa: F401  # loaded lazily, it would block a timed turn
from livekit.agents import inference, llm, tts
from livekit.plugins import cartesia, elevenlabs
from livekit.plugins import openai as openai_plugin
from livekit.plugins.faults import Faults

from plugins.call import Pair, PluginCall, Speaker
from plugins.inference_servers import CREDENTIALS, InferenceLLM, InferenceTTS
from plugins.servers import SAMPLE_RATE, Cartesia, ElevenLabs, OpenAI, Responses
from support import now

KEY = {"api_key": "dummy"}


def elevenlabs_tts(url, *, streaming=True):
    plugin = elevenlabs.TTS(base_url=url, encoding=f"pcm_{SAMPLE_RATE}", **KEY)
    plugin.capabilities.streaming = streaming
    return plugin


LLMS = {
    "openai_chat": (OpenAI, lambda url: openai_plugin.LLM(base_url=f"{url}/v1", **KEY)),
    "openai_responses": (
        Responses,
        lambda url: openai_plugin.responses.LLM(base_url=f"{url}/v1/responses", **KEY),
    ),
    "openai_responses_http": (
        Responses,
        lambda url: openai_plugin.responses.LLM(base_url=f"{url}/v1", use_websocket=False, **KEY),
    ),
    "inference_llm": (
        InferenceLLM,
        lambda url: inference.LLM("openai/gpt-4.1-mini", base_url=f"{url}/v1", **CREDENTIALS),
    ),
}
TTSS = {
    "cartesia": (
        Cartesia,
        lambda url: cartesia.TTS(
            base_url=url, word_timestamps=False, sample_rate=SAMPLE_RATE, **KEY
        ),
    ),
    "elevenlabs": (ElevenLabs, elevenlabs_tts),
    "elevenlabs_http": (ElevenLabs, lambda url: elevenlabs_tts(url, streaming=False)),
    "inference_tts": (
        InferenceTTS,
        lambda url: inference.TTS("cartesia/sonic-3", base_url=f"{url}/v1", **CREDENTIALS),
    ),
}


class DefaultCall(PluginCall):
    """On the plugins named, of `LLMS` and `TTSS`. `tested` is the pair of the first."""

    def __init__(self, *plugins, hedge_delay=None, tool=False, adapters=True):
        super().__init__(hedge_delay)
        self._llm = LLMS[next((name for name in plugins if name in LLMS), "openai_chat")]
        self._tts = TTSS[next((name for name in plugins if name in TTSS), "cartesia")]
        self.llm, self.tts = Pair(self._llm[0]), Pair(self._tts[0])
        self.tested = self.llm if plugins[0] in LLMS else self.tts
        self._tool, self._adapters = tool, adapters

    async def set_up(self):
        await self.serve(*self.llm.servers, *self.tts.servers)
        self.llm.connect("llm", self._llm[1], llm.FallbackAdapter)
        self.tts.connect("tts", self._tts[1], tts.FallbackAdapter)
        models = {"stt": None, "llm": self.use(self.llm), "tts": self.use(self.tts)}
        if not self._adapters:
            models |= {"llm": self.llm.plugins[0], "tts": self.tts.plugins[0]}
        self.build(Faults(), speaker=Speaker, **models)
        await self.answer(tool=self._tool)

    async def ask(self, patience=30):
        """Run a turn. Returns the silence before the reply, infinite if none came in time."""
        self.speaker.forget()
        began = now()
        reply = self.session.generate_reply(user_input="balance please")
        await asyncio.wait([asyncio.ensure_future(reply.wait_for_playout())], timeout=patience)
        reply.interrupt()
        return self.speaker.first_frame_at - began
