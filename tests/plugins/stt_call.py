"""A session on an official streaming STT plugin, behind an adapter, with every retry and timeout
at its default. The dead-air benchmark uses it too.
"""

import asyncio
import contextlib
import math
from collections import deque

from livekit.agents import Agent, stt, utils
from livekit.plugins import assemblyai, deepgram, elevenlabs, openai
from livekit.plugins.faults import AudioInput, Faults, offline_session, speech
from livekit.plugins.faults.audio import FRAME_SECONDS, tone

from livekit_hardened import set_hedge_delay
from plugins import stt_servers
from plugins.call import Pair, comes_true
from plugins.servers import SAMPLE_RATE
from support import now

KEY = {"api_key": "dummy"}
RATE = {"sample_rate": SAMPLE_RATE, **KEY}  # resampling would garble the spelt words
STTS = {
    "deepgram": (
        stt_servers.Deepgram,
        lambda url: deepgram.STT(base_url=f"{url}/v1/listen", **RATE),
    ),
    "assemblyai": (stt_servers.AssemblyAI, lambda url: assemblyai.STT(base_url=url, **RATE)),
    "elevenlabs": (
        stt_servers.ElevenLabs,
        lambda url: elevenlabs.STT(base_url=url, model="scribe_v2_realtime", **RATE),
    ),
    "openai": (
        stt_servers.OpenAI,
        lambda url: openai.STT(base_url=f"{url}/v1", use_realtime=True, **KEY),
    ),
}


class OpenMicrophone(AudioInput):
    """Sends a frame every 0.1 s, with a word in it or silent."""

    def __init__(self, faults):
        super().__init__(faults)
        self.words, self._next_at = deque(), now()

    async def __anext__(self):
        self._next_at += FRAME_SECONDS
        await asyncio.sleep(self._next_at - now())
        return self.next_frame()

    def next_frame(self):
        return speech(self.words.popleft()) if self.words else tone(level=0)


class SttCall:
    """`async with` starts the servers. `start()` answers the call, so faults can come first."""

    def __init__(self, plugin, hedge_delay=None):
        server, self._plugin = STTS[plugin]
        self.stt, self._hedge_delay = Pair(server), hedge_delay
        self.primary, self.backup = self.stt.servers

    async def __aenter__(self):
        self._stack = stack = contextlib.AsyncExitStack()
        await stack.enter_async_context(utils.http_context.open())
        for server in self.stt.servers:
            await server.start()
            stack.push_async_callback(server.aclose)
        self.stt.connect("stt", self._plugin, stt.FallbackAdapter)
        set_hedge_delay(self.stt.adapter, self._hedge_delay)
        for provider in (*self.stt.plugins, self.stt.adapter):
            stack.push_async_callback(provider.aclose)
        return self

    async def __aexit__(self, *_):
        for server in self.stt.servers:
            if server.fault == "frozen":  # or the plugin waits 10 s for its goodbye
                server.disconnect()
        await self._stack.aclose()

    async def start(self):
        faults = Faults()
        self.session = offline_session(
            faults, stt=self.stt.adapter, session_close_transcript_timeout=0.1
        )
        self.microphone = self.session.input.audio = OpenMicrophone(faults)
        self._stack.push_async_callback(self.session.aclose)
        await self.session.start(Agent(instructions=""))

    async def ask(self, words, patience=20):
        """Returns the silence from the last word to the reply, infinite if none came in time."""
        await comes_true(lambda: self.session.agent_state == "listening")
        self.microphone.words.extend(words.split())
        await comes_true(lambda: not self.microphone.words)
        began = now()
        answered = await comes_true(lambda: self.session.agent_state == "speaking", patience)
        return now() - began if answered else math.inf

    @property
    def heard(self):
        messages = [item for item in self.session.history.items if item.type == "message"]
        return [item.text_content for item in messages if item.role == "user"]
