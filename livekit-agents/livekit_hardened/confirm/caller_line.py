"""A caller who talks into an `stt.FallbackAdapter`."""

import asyncio
import contextlib

from livekit.agents import (
    APIConnectionError,
    APIError,
    stt,
)
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone

from livekit_hardened.confirm.support import (
    availability,
    ends_within,
    settle,
)


class Line:
    """Sends numbered utterances into an adapter's stream, and collects the transcripts."""

    def __init__(self, faults, adapter=None, **options):
        self.providers = [fakes.STT(faults, name=name) for name in ("primary", "backup")]
        options.setdefault("max_retry_per_stt", 0)
        self.adapter = adapter or stt.FallbackAdapter(self.providers, **options)
        self.changes = availability(self.adapter, "stt")
        self.stream, self.sent, self.transcripts = self.adapter.stream(), [], []
        self.reading = asyncio.create_task(self.read())

    async def read(self):
        with contextlib.suppress(APIError):
            async for event in self.stream:
                if event.type == stt.SpeechEventType.FINAL_TRANSCRIPT:
                    self.transcripts.append(event.alternatives[0].text)

    async def talk(self, utterances, pause=0.1):
        for _ in range(utterances):
            self.sent.append(str(len(self.sent)))
            with contextlib.suppress(RuntimeError):  # every provider has failed
                self.stream.push_frame(fakes.speech(self.sent[-1]))
            await settle(pause)

    async def keep_quiet(self, seconds):
        for _ in range(seconds):
            self.stream.push_frame(tone(level=0))
            await settle(1)

    async def hang_up(self):
        await ends_within(5.5, self.stream.aclose())
        self.reading.cancel()
        await settle(0.01)


def dies_after(seconds):
    async def die():
        await settle(seconds)
        raise APIConnectionError

    return die
