"""Speech to text that hears the words `AudioInput.say` wrote into a frame."""

from __future__ import annotations

from collections import deque
from typing import Any

from livekit import rtc
from livekit.agents import (
    DEFAULT_API_CONNECT_OPTIONS,
    APIConnectOptions,
    LanguageCode,
    stt,
    utils,
)

from .audio import words_in
from .script import Faults, Handle


def _transcript(words: str) -> stt.SpeechEvent:
    data = stt.SpeechData(language=LanguageCode("en"), text=words, confidence=1.0)
    return stt.SpeechEvent(type=stt.SpeechEventType.FINAL_TRANSCRIPT, alternatives=[data])


class STT(stt.STT[Any]):
    """Points: `recognize`; on a stream `connect`, `frame`, `disconnect` and `close`; and `open`
    and `transcript`, which cannot wait.
    """

    def __init__(self, faults: Faults, *, name: str = "stt", streaming: bool = True) -> None:
        super().__init__(
            capabilities=stt.STTCapabilities(streaming=streaming, interim_results=False)
        )
        self.heard: deque[str] = deque(maxlen=1000)
        """The latest 1,000 utterances that its streams have read, transcribed or not."""
        self._faults, self._label = faults, name

    async def _recognize_impl(self, buffer: utils.AudioBuffer, **_: Any) -> stt.SpeechEvent:
        await self._faults.at(f"{self.label}.recognize")
        return _transcript(words_in(utils.merge_frames(buffer)))

    def stream(
        self, *, conn_options: APIConnectOptions = DEFAULT_API_CONNECT_OPTIONS, **_: Any
    ) -> STTStream:
        self._faults.passes(f"{self.label}.open")
        return STTStream(self, conn_options)


class STTStream(stt.RecognizeStream):
    def __init__(self, provider: STT, conn_options: APIConnectOptions) -> None:
        self._handle, self._heard = Handle(provider._faults, provider.label), provider.heard
        super().__init__(stt=provider, conn_options=conn_options)

    async def _run(self) -> None:
        await self._handle.at("connect")
        try:
            async for frame in self._input_ch:
                if isinstance(frame, rtc.AudioFrame):
                    await self._handle.at("frame")
                    if words := words_in(frame):
                        self._heard.append(words)
                        if self._handle.passes("transcript"):
                            self._event_ch.send_nowait(_transcript(words))
        finally:
            await self._handle.at("disconnect")

    async def aclose(self) -> None:
        await self._handle.close(super().aclose)
