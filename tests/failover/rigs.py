"""One adapter over a primary and a backup, for each kind of request, behind one interface."""

import dataclasses

from livekit.agents import llm, stt, tts
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.support import speak
from support import events


@dataclasses.dataclass
class Rig:
    faults: fakes.Faults
    kind: str
    path: str
    """The point at which a provider has a request."""
    names: tuple = ("primary", "backup")
    retries: int = 0

    def __post_init__(self):
        provider = {"tts": fakes.TTS, "stt": fakes.STT, "llm": fakes.LLM}[self.kind]
        self.providers = [provider(self.faults, name=name) for name in self.names]
        module, self.timeout = {"tts": (tts, 10), "stt": (stt, 10), "llm": (llm, 5)}[self.kind]
        retries = {f"max_retry_per_{self.kind}": self.retries}
        self.adapter = module.FallbackAdapter(self.providers, **retries)
        self._changes = events(self.adapter, f"{self.kind}_availability_changed")
        self.primary, self.backup = f"primary.{self.path}", f"backup.{self.path}"

    @property
    def changes(self):
        return [(getattr(change, self.kind).label, change.available) for change in self._changes]

    async def request(self):
        """Whether the whole answer came, and came once."""
        if self.kind == "tts":
            return abs(await speak(self.adapter, self.path, "one two") - 0.2) < 0.03
        if self.kind == "stt":
            return (await self.adapter.recognize(fakes.speech("hi"))).alternatives[0].text == "hi"
        answer = await self.adapter.chat(chat_ctx=llm.ChatContext.empty()).collect()
        return answer.text == "All right then."


REQUESTS = [("tts", "stream"), ("tts", "synthesize"), ("stt", "recognize"), ("llm", "request")]
