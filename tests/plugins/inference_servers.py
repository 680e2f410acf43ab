"""A stand-in for LiveKit Inference, on loopback: its LLM, TTS and STT, and the gateway to them.

Each model's server has the scripted faults of `Server`, and also runs alone, at its own address.
"""

import asyncio
import base64
import re

import jwt
from aiohttp import web

from plugins.servers import OpenAI, Server, WebSocketServer, drop, sentence_of

CREDENTIALS = {"api_key": "key", "api_secret": "a secret of thirty-two characters"}


class Gateway(Server):
    """One address for every model, as in LiveKit Cloud. It checks tokens, and routes by model."""

    path = "/v1/{route:.*}"

    def __init__(self, models):
        super().__init__("gateway")
        self.models = models

    @property
    def environment(self):
        """With these variables, upstream's model strings lead here."""
        return {
            "LIVEKIT_INFERENCE_URL": f"{self.url}/v1",
            "LIVEKIT_INFERENCE_API_KEY": CREDENTIALS["api_key"],
            "LIVEKIT_INFERENCE_API_SECRET": CREDENTIALS["api_secret"],
        }

    async def serve(self, request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            jwt.decode(token, CREDENTIALS["api_secret"], algorithms=["HS256"])
        except jwt.InvalidTokenError:
            raise web.HTTPUnauthorized from None
        if request.path == "/v1/models":  # an LLM's prewarm
            return web.json_response({"data": [{"id": model} for model in self.models]})
        fields = await request.json() if request.method == "POST" else request.query
        server = self.models.get(fields.get("model"))
        if server is None or server.path != request.path:
            raise web.HTTPNotFound
        return await server.handle(request)


class InferenceLLM(OpenAI):
    """The gateway speaks OpenAI's chat protocol for every model."""


class InferenceTTS(WebSocketServer):
    """Speaks each sentence as a constant level, at 24 kHz. One socket carries reply after reply.

    Faults: `silent`; `drop_in_reply` and `stall_in_reply`, at the second sentence; and `drop` and
    `stall`, in place of `done`. A socket that has gone silent or stalled stays so.
    """

    path = "/v1/tts"

    async def converse(self, request, socket):
        def send(kind, **fields):
            return socket.send_json({"type": kind, "session_id": self.name, **fields})

        sentences = 0
        async for message in socket:
            kind = message.json()["type"]
            if kind == "session.create":
                await send("session.created")
            elif kind == "input_transcript":
                self.asked += 1
                sentences += 1
                if self.strikes("silent" if sentences == 1 else "stall_in_reply"):
                    return await ignore(socket)
                if sentences > 1 and self.strikes("drop_in_reply"):
                    await drop(request)
                if self.strikes("500"):  # on a socket that was open before the outage
                    await send("error", message="out of order")
                    continue
                await asyncio.sleep(self.thinking_seconds * (sentences == 1))
                await send("output_audio", audio=base64.b64encode(sentence_of(self.name)).decode())
            elif kind == "session.flush":
                sentences = 0
                if self.strikes("drop"):
                    await drop(request)
                if self.strikes("stall"):
                    return await ignore(socket)
                await send("done")


class InferenceSTT(WebSocketServer):
    """Reads the words that the audio spells, one in each 0.1 s. An utterance ends at a silence.

    Faults: `silent`; `frozen`, which reads no more; and `drop`, at an utterance's second word. A
    socket that has gone silent stays so.
    """

    path = "/v1/stt"
    latency = 0.0

    async def converse(self, request, socket):
        audio, size, chunks, words = b"", None, 0, []
        async for message in socket:
            packet = message.json()
            if self.strikes("frozen"):
                request.transport.pause_reading()
                await asyncio.Future()
            if self.strikes("500"):  # on a socket that was open before the outage
                await socket.send_json({"type": "error", "code": 500})
            elif packet["type"] == "session.create":
                size = int(packet["settings"]["sample_rate"]) // 10 * 2
                await socket.send_json({"type": "session.created"})
            elif packet["type"] == "session.finalize":
                await self._finish(socket, words)
                await socket.send_json({"type": "session.finalized"})
            elif packet["type"] == "session.close":
                return await socket.send_json({"type": "session.closed"})
            audio += base64.b64decode(packet.get("audio", ""))
            while size and len(audio) >= size:
                chunk, audio, chunks = audio[:size], audio[size:], chunks + 1
                if not any(chunk):
                    await self._finish(socket, words)
                elif spelt := re.search(rb"<words>(.*?)</words>", chunk):
                    if self.strikes("silent"):
                        return await ignore(socket)
                    times = {"start": (chunks - 1) / 10, "end": chunks / 10}
                    words.append({"word": spelt[1].decode(), **times})
                    await socket.send_json(_transcript("interim_transcript", words))
                    if len(words) == 2 and self.strikes("drop"):
                        self.fault = None
                        await drop(request)

    async def _finish(self, socket, words):
        if words:
            self.asked += 1
            await asyncio.sleep(self.latency)
            await socket.send_json(
                _transcript("final_transcript", words, f", heard by {self.name}")
            )
            words.clear()


def _transcript(kind, words, signature=""):
    text, start = " ".join(word["word"] for word in words) + signature, words[0]["start"]
    times = {"start": start, "duration": words[-1]["end"] - start}
    return {"type": kind, "transcript": text, "words": words, **times}


async def ignore(socket):
    async for _ in socket:
        pass
