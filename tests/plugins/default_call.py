"""A session on official LLM and TTS plugins, behind adapters, with every retry and timeout at its
default. The dead-air benchmark uses it too.
"""

import asyncio
import contextlib
import math

import openai.resources.responses  # noqa: F401  # loaded lazily, it would block a timed turn
from livekit.agents import Agent, function_tool, inference, llm, tts, utils
from livekit.plugins import cartesia, elevenlabs
from livekit.plugins import openai as openai_plugin
from livekit.plugins.faults import Faults, offline_session

from livekit_hardened import set_hedge_delay
from plugins.call import Pair, Speaker
from plugins.inference_servers import CREDENTIALS, InferenceLLM, InferenceTTS
from plugins.servers import SAMPLE_RATE, Cartesia, ElevenLabs, OpenAI, Responses
from support import events, now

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


class TimedSpeaker(Speaker):
    def __init__(self, faults):
        super().__init__(faults)
        self.first_frame_at = math.inf

    async def capture_frame(self, frame):
        self.first_frame_at = min(self.first_frame_at, now())
        await super().capture_frame(frame)


class DefaultCall:
    """On the plugins named, of `LLMS` and `TTSS`. `tested` is the pair of the first."""

    def __init__(self, *plugins, hedge_delay=None, tool=False):
        self._llm = LLMS[next((name for name in plugins if name in LLMS), "openai_chat")]
        self._tts = TTSS[next((name for name in plugins if name in TTSS), "cartesia")]
        self.llm, self.tts = Pair(self._llm[0]), Pair(self._tts[0])
        self.tested = self.llm if plugins[0] in LLMS else self.tts
        self._hedge_delay, self._tool = hedge_delay, tool
        self.tool_runs = 0

    async def __aenter__(self):
        @function_tool
        async def balance():
            """Look the balance up."""
            self.tool_runs += 1
            return "42 euros"

        self._stack = stack = contextlib.AsyncExitStack()
        await stack.enter_async_context(utils.http_context.open())
        for server in (*self.llm.servers, *self.tts.servers):
            await server.start()
            stack.push_async_callback(server.aclose)
        self.llm.connect("llm", self._llm[1], llm.FallbackAdapter)
        self.tts.connect("tts", self._tts[1], tts.FallbackAdapter)
        for pair in (self.llm, self.tts):
            set_hedge_delay(pair.adapter, self._hedge_delay)
            for provider in (*pair.plugins, pair.adapter):
                stack.push_async_callback(provider.aclose)

        faults = Faults()
        self.session = offline_session(faults, stt=None, llm=self.llm.adapter, tts=self.tts.adapter)
        self.speaker = self.session.output.audio = TimedSpeaker(faults)
        self.errors = events(self.session, "error")
        stack.push_async_callback(self.session.aclose)
        await self.session.start(Agent(instructions="Be brief.", tools=[balance] * self._tool))
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def ask(self, patience=30):
        """Run a turn. Returns the silence before the reply, infinite if none came in time."""
        self.speaker.samples.clear()
        self.speaker.first_frame_at, began = math.inf, now()
        reply = self.session.generate_reply(user_input="balance please")
        await asyncio.wait([asyncio.ensure_future(reply.wait_for_playout())], timeout=patience)
        reply.interrupt()
        return self.speaker.first_frame_at - began

    @property
    def replies(self):
        messages = [item for item in self.session.history.items if item.type == "message"]
        return [item.text_content.strip() for item in messages if item.role == "assistant"]
