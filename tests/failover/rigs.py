"""One adapter over a primary and a backup, for each kind of request, behind one interface."""

import dataclasses

from livekit.agents import llm, stt, tts
from livekit.plugins import faults as fakes

from support import events


async def audio_of(adapter, path, text):
    if path == "synthesize":
        stream = adapter.synthesize(text)
    else:
        stream = adapter.stream()
        stream.push_text(text)
        stream.end_input()
    async with stream:
        return [audio async for audio in stream]


async def speak(adapter, path, text):
    return sum(audio.frame.duration for audio in await audio_of(adapter, path, text))


@dataclasses.dataclass
class Rig:
    faults: fakes.Faults
    kind: str
    path: str
    """The point at which a provider has a request."""

    def __post_init__(self):
        provider = {"tts": fakes.TTS, "stt": fakes.STT, "llm": fakes.LLM}[self.kind]
        self.providers = [provider(self.faults, name=name) for name in ("primary", "backup")]
        self.adapter, self.timeout = {
            "tts": lambda: (tts.FallbackAdapter(self.providers, max_retry_per_tts=0), 10),
            "stt": lambda: (stt.FallbackAdapter(self.providers, max_retry_per_stt=0), 10),
            "llm": lambda: (llm.FallbackAdapter(self.providers), 5),
        }[self.kind]()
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
