"""Stand-ins for four streaming STTs. Each reads the words that the audio spells, and signs them."""

import asyncio
import base64
import json
import re

from aiohttp import WSMsgType

from plugins.servers import SAMPLE_RATE, WebSocketServer, drop

_CHUNK = SAMPLE_RATE // 10 * 2  # bytes; a word takes one


class Listener(WebSocketServer):
    """An utterance ends at the first silence. Faults: `silent`, `frozen` and `drop`."""

    latency = 0.0
    ends_on_silence = True

    async def converse(self, request, socket):
        audio, chunks, words = b"", 0, []
        async for message in socket:
            if self.strikes("frozen"):
                request.transport.pause_reading()
                await asyncio.Future()
            packet = None if message.type == WSMsgType.BINARY else json.loads(message.data)
            audio += message.data if packet is None else self.audio_in(packet)
            while len(audio) >= _CHUNK:
                chunk, audio, chunks = audio[:_CHUNK], audio[_CHUNK:], chunks + 1
                if spoken := re.search(rb"<words>(.*?)</words>", chunk):
                    words.append((spoken[1].decode(), (chunks - 1) / 10, chunks / 10))
                    await self._report(socket, words, final=False)
                    if len(words) == 2 and self.strikes("drop"):
                        self.fault = None
                        await drop(request)
                elif words and self.ends_on_silence and not any(chunk):
                    await self._report(socket, words, final=True)
            if packet and words and self.is_flush(packet):
                await self._report(socket, words, final=True)
            if packet and packet.get("type") in ("CloseStream", "Terminate"):
                return

    async def _report(self, socket, words, *, final):
        text = " ".join(word for word, _, _ in words) + f", heard by {self.name}" * final
        await asyncio.sleep(self.latency * final)
        if not self.strikes("silent"):
            for message in self.messages(text, words, final):
                await socket.send_json(message)
        if final:
            words.clear()

    def audio_in(self, packet):
        return b""

    def is_flush(self, packet):
        return packet.get("type") in ("Finalize", "Terminate")


class Deepgram(Listener):
    path = "/v1/listen"

    def messages(self, text, words, final):
        timed = [{"word": word, "start": start, "end": end} for word, start, end in words]
        channel = {"alternatives": [{"transcript": text, "confidence": 1, "words": timed}]}
        result = {"type": "Results", "metadata": {"request_id": self.name}, "channel": channel}
        yield result | {"is_final": final, "speech_final": final}


class AssemblyAI(Listener):
    path = "/v3/ws"

    def messages(self, text, words, final):
        timed = [{"text": w, "start": start * 1000, "end": end * 1000} for w, start, end in words]
        turn = {"type": "Turn", "transcript": text, "words": timed}
        yield turn | {"end_of_turn": final, "turn_is_formatted": final}


class ElevenLabs(Listener):
    """As by default, an utterance ends only when the client commits it."""

    path, ends_on_silence = "/speech-to-text/realtime", False

    def audio_in(self, packet):
        return base64.b64decode(packet["audio_base_64"])

    def is_flush(self, packet):
        return packet["commit"]

    def messages(self, text, words, final):
        kinds = ["committed_transcript", "committed_transcript_with_timestamps"]
        for kind in kinds if final else ["partial_transcript"]:
            yield {"message_type": kind, "text": text}


class OpenAI(Listener):
    path = "/v1/realtime"

    def audio_in(self, packet):
        return base64.b64decode(packet.get("audio", ""))

    def messages(self, text, words, final):
        if final:
            yield {"type": "input_audio_buffer.speech_stopped"}
            completed = "conversation.item.input_audio_transcription.completed"
            yield {"type": completed, "transcript": text}
        elif len(words) == 1:
            yield {"type": "input_audio_buffer.speech_started"}
