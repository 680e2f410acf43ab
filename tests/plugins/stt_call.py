"""A session on an official streaming STT plugin, behind an adapter, with every retry and timeout
at its default. The dead-air benchmark uses it too.
"""

import math

from livekit.agents import stt
from livekit.plugins import assemblyai, deepgram, elevenlabs, openai
from livekit.plugins.faults import Faults

from call_rig import OpenMicrophone
from plugins import stt_servers
from plugins.call import Pair, PluginCall, comes_true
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


class SttCall(PluginCall):
    """`async with` starts the servers. `start()` answers the call, so faults can come first."""

    def __init__(self, plugin, hedge_delay=None):
        super().__init__(hedge_delay)
        server, self._plugin = STTS[plugin]
        self.stt = Pair(server)
        self.primary, self.backup = self.stt.servers

    async def set_up(self):
        await self.serve(*self.stt.servers)
        self.stt.connect("stt", self._plugin, stt.FallbackAdapter)

    async def __aexit__(self, *_):
        for server in self.stt.servers:
            if server.fault == "frozen":  # or the plugin waits 10 s for its goodbye
                server.disconnect()
        await super().__aexit__()

    async def start(self):
        self.build(
            Faults(),
            microphone=OpenMicrophone,
            stt=self.use(self.stt),
            session_close_transcript_timeout=0.1,
        )
        await self.answer(tool=False)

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
        return self.said_by("user")
