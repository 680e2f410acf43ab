"""Offline providers for audio that passes through a codec, as the faults plugin's cannot."""

import asyncio
import time

from livekit import rtc
from livekit.agents import DEFAULT_API_CONNECT_OPTIONS, LanguageCode, stt, tts, utils, vad
from livekit.plugins import faults

from room.harness import note
from room.sound import is_loud, tone

CALLERS_WORDS = "A table for two, please."
WORD = tone(0.25, 24000)


def session_options(replies):
    """A reply is a text, or a tool's name and its arguments."""
    script = [reply if isinstance(reply, str) else faults.ToolCall(*reply) for reply in replies]
    return {
        "stt": STT(),
        "vad": VAD(capabilities=vad.VADCapabilities(update_interval=0.05)),
        "llm": hosted_llm(script),
        "tts": TTS(),
        "aec_warmup_duration": None,
        "turn_handling": {
            # Upstream's defaults for these two dial LiveKit Cloud.
            "turn_detection": "vad",
            "interruption": {"mode": "vad", "resume_false_interruption": False},
            "preemptive_generation": {"enabled": False},  # it would use up scripted replies
        },
    }


async def speech_edges(frames):
    """Yields True when speech starts and False when it ends. A lost packet does not end it."""
    speaking, quiet_for = False, 0.0
    async for frame in frames:
        if isinstance(frame, rtc.AudioFrame):
            quiet_for = 0.0 if (loud := is_loud(frame.data)) else quiet_for + frame.duration
            if (loud and not speaking) or (speaking and quiet_for > 0.6):
                speaking = loud
                yield speaking


class VAD(vad.VAD):
    def stream(self):
        return VADStream(self)


class VADStream(vad.VADStream):
    async def _main_task(self):
        async for started in speech_edges(self._input_ch):
            kind = vad.VADEventType.START_OF_SPEECH if started else vad.VADEventType.END_OF_SPEECH
            self._event_ch.send_nowait(vad.VADEvent(kind, 0, time.time(), 0.0, 0.0))


class STT(stt.STT):
    """Hears `CALLERS_WORDS` in every utterance."""

    def __init__(self):
        super().__init__(capabilities=stt.STTCapabilities(streaming=True, interim_results=False))

    async def _recognize_impl(self, buffer, **_):
        raise NotImplementedError

    def stream(self, *, conn_options=DEFAULT_API_CONNECT_OPTIONS, **_):
        return STTStream(stt=self, conn_options=conn_options)


class STTStream(stt.RecognizeStream):
    async def _run(self):
        async for started in speech_edges(self._input_ch):
            if not started:
                words = stt.SpeechData(LanguageCode("en"), CALLERS_WORDS, confidence=1.0)
                final = stt.SpeechEventType.FINAL_TRANSCRIPT
                self._event_ch.send_nowait(stt.SpeechEvent(type=final, alternatives=[words]))


async def wait_for_ever():
    note("provider stuck")
    await asyncio.Future()


def hosted_llm(replies):
    """No subclass: an unknown model may be taking a payment, and is waited for much longer."""
    model = faults.LLM(script := faults.Faults(), replies)
    model.hang = lambda: script.call("llm.request", wait_for_ever)
    return model


class TTS(tts.TTS):
    """A quarter of a second of tone for each word."""

    stuck = False

    def __init__(self):
        capabilities = tts.TTSCapabilities(streaming=False)
        super().__init__(capabilities=capabilities, sample_rate=24000, num_channels=1)

    def hang(self):
        self.stuck = True

    def synthesize(self, text, *, conn_options=DEFAULT_API_CONNECT_OPTIONS):
        return TTSStream(tts=self, input_text=text, conn_options=conn_options)


class TTSStream(tts.ChunkedStream):
    async def _run(self, output_emitter):
        if self._tts.stuck:
            await wait_for_ever()
        output_emitter.initialize(
            request_id=utils.shortuuid(), sample_rate=24000, num_channels=1, mime_type="audio/pcm"
        )
        output_emitter.push(WORD * len(self.input_text.split()))
