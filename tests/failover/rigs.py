"""One adapter over a primary and a backup, for each kind of request, behind one interface."""

import dataclasses

import pytest
from livekit.agents import APIError, llm, stt, tts
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.support import speak
from support import events, settle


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
        self.patience = self.timeout if self.kind == "stt" else 4
        """How long a silent primary is waited for, with no delay set."""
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

    async def take_both_down(self):
        self.faults.fail(self.primary)
        self.faults.fail(self.backup)
        with pytest.raises(APIError):
            await self.request()
        await settle()


def model(faults, name, reply=None, *, opens_empty=False):
    """Says its name, or `await reply(chat_ctx)`. No subclass, since that would not be raced."""
    provider = fakes.LLM(faults, name=name)

    async def answer(chat_ctx, tools):
        parts = await reply(chat_ctx) if reply else f"I am {name}."
        return parts if isinstance(parts, list) else [parts]

    def chat(**options):
        stream = fakes.LLM.chat(provider, **options)
        stream._event_ch.send_nowait(llm.ChatChunk(id=name, delta={"role": "assistant"}))
        return stream

    provider._answer = answer
    if opens_empty:
        provider.chat = chat
    return provider


REQUESTS = [("tts", "stream"), ("tts", "synthesize"), ("stt", "recognize"), ("llm", "request")]
