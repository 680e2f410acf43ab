"""Text to speech that answers each word with 0.1 s of tone."""

from __future__ import annotations

from collections import deque
from typing import Any

from livekit import rtc
from livekit.agents import DEFAULT_API_CONNECT_OPTIONS, APIConnectOptions, tts, utils

from .audio import tone
from .script import Faults, Handle


class TTS(tts.TTS[Any]):
    """Points: `synthesize` or `stream` (a request's text has arrived on that path), `frame` (after
    each), `disconnect` and `close`; and `open`, which cannot wait.
    """

    def __init__(
        self,
        faults: Faults,
        *,
        name: str = "tts",
        streaming: bool = True,
        sample_rate: int = 24000,
        num_channels: int = 1,
    ) -> None:
        super().__init__(
            capabilities=tts.TTSCapabilities(streaming=streaming),
            sample_rate=sample_rate,
            num_channels=num_channels,
        )
        self.requests: deque[tuple[str, str]] = deque(maxlen=1000)
        """The path (`synthesize` or `stream`) and text of the latest 1,000 requests."""
        self._faults, self._label = faults, name

    def synthesize(
        self, text: str, *, conn_options: APIConnectOptions = DEFAULT_API_CONNECT_OPTIONS
    ) -> TTSChunkedStream:
        self._faults.passes(f"{self.label}.open")
        return TTSChunkedStream(self, text, conn_options)

    def stream(self, *, conn_options: APIConnectOptions = DEFAULT_API_CONNECT_OPTIONS) -> TTSStream:
        self._faults.passes(f"{self.label}.open")
        return TTSStream(self, conn_options)

    def _sound(self, word: str) -> rtc.AudioFrame:
        return tone(self.sample_rate, self.num_channels)

    async def _speak(self, path: str, text: str, emitter: tts.AudioEmitter) -> None:
        self.requests.append((path, text))
        await self._faults.at(f"{self.label}.{path}")
        emitter.initialize(
            request_id=utils.shortuuid(),
            sample_rate=self.sample_rate,
            num_channels=self.num_channels,
            mime_type="audio/pcm",
            stream=path == "stream",
        )
        if path == "stream":
            emitter.start_segment(segment_id=utils.shortuuid())
        try:
            for word in text.split():
                emitter.push(self._sound(word).data.tobytes())
                await self._faults.at(f"{self.label}.frame")
        finally:
            await self._faults.at(f"{self.label}.disconnect")


class TTSChunkedStream(tts.ChunkedStream):
    def __init__(self, provider: TTS, text: str, conn_options: APIConnectOptions) -> None:
        self._provider, self._handle = provider, Handle(provider._faults, provider.label)
        super().__init__(tts=provider, input_text=text, conn_options=conn_options)

    async def _run(self, output_emitter: tts.AudioEmitter) -> None:
        await self._provider._speak("synthesize", self.input_text, output_emitter)

    async def aclose(self) -> None:
        await self._handle.close(super().aclose)


class TTSStream(tts.SynthesizeStream):
    """Speaks when the text is flushed, as providers with a sentence buffer do."""

    def __init__(self, provider: TTS, conn_options: APIConnectOptions) -> None:
        self._provider, self._handle = provider, Handle(provider._faults, provider.label)
        super().__init__(tts=provider, conn_options=conn_options)

    async def _run(self, output_emitter: tts.AudioEmitter) -> None:
        text, spoke = "", False
        async for item in self._input_ch:
            if isinstance(item, str):
                text += item
            elif text and not spoke:  # upstream allows one segment per stream
                spoke = True
                self._mark_started()
                await self._provider._speak("stream", text, output_emitter)
                output_emitter.end_segment()
        if not spoke:
            output_emitter.initialize(
                request_id=utils.shortuuid(),
                sample_rate=self._provider.sample_rate,
                num_channels=self._provider.num_channels,
                mime_type="audio/pcm",
                stream=True,
            )

    async def aclose(self) -> None:
        await self._handle.close(super().aclose)
