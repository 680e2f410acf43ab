"""Voice activity detection for which any sound is speech."""

from __future__ import annotations

import time

from livekit import rtc
from livekit.agents import vad

from .script import Faults, Handle


class VAD(vad.VAD):
    """Points: `frame`, `disconnect` and `close`."""

    def __init__(self, faults: Faults, *, name: str = "vad") -> None:
        super().__init__(capabilities=vad.VADCapabilities(update_interval=0.1))
        self._faults, self._label = faults, name

    def stream(self) -> VADStream:
        return VADStream(self)


class VADStream(vad.VADStream):
    def __init__(self, provider: VAD) -> None:
        self._handle = Handle(provider._faults, provider._label)
        super().__init__(provider)

    async def _main_task(self) -> None:
        speech: list[rtc.AudioFrame] = []
        try:
            async for frame in self._input_ch:
                if not isinstance(frame, rtc.AudioFrame):
                    continue
                await self._handle.at("frame")
                if any(frame.data):
                    speech.append(frame)
                    if len(speech) == 1:
                        self._send(vad.VADEventType.START_OF_SPEECH, speech)
                elif speech:
                    self._send(vad.VADEventType.END_OF_SPEECH, speech)
                    speech.clear()
        finally:
            await self._handle.at("disconnect")

    def _send(self, kind: vad.VADEventType, speech: list[rtc.AudioFrame]) -> None:
        duration = sum(frame.duration for frame in speech)
        self._event_ch.send_nowait(vad.VADEvent(kind, 0, time.time(), duration, 0.0, list(speech)))

    async def aclose(self) -> None:
        await self._handle.close(super().aclose)
