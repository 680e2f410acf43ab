"""Stand-ins for the three providers, on loopback. Each signs its work, to show who served."""

import asyncio
import base64
import json
import re
from array import array
from collections import Counter

from aiohttp import WSMsgType, web

LEVELS = {"primary": 1000, "backup": 2000}
SAMPLE_RATE = 24000
SENTENCE_SECONDS = 0.3


class Server:
    """Behaves as `fault` says, and counts in `hits` each time that a fault takes effect.

    Every server knows `500` and `no_answer`.
    """

    path: str

    def __init__(self, name):
        self.name, self.fault, self.hits = name, None, Counter()
        self.requests = 0
        self.streams = []  # the transports of requests and WebSockets that are under way

    async def start(self):
        app = web.Application()
        app.router.add_route("*", self.path, self._handle)
        # With cancellation, a handler ends exactly when its client has let go of the socket.
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def aclose(self):
        self.disconnect()
        await self._runner.cleanup()

    @property
    def connections(self):
        """Idle keep-alive connections too."""
        return [c for c in self._runner.server.connections if c.transport is not None]

    def disconnect(self):
        for transport in self.streams:
            transport.close()

    def strikes(self, fault):
        self.hits[fault] += self.fault == fault
        return self.fault == fault

    async def _handle(self, request):
        self.requests += 1
        self.streams.append(transport := request.transport)
        try:
            if self.strikes("500"):
                return web.json_response({"error": {"message": "out of order"}}, status=500)
            if self.strikes("no_answer"):
                await asyncio.Future()
            return await self.serve(request)
        except ConnectionResetError:
            return web.Response()  # the client left during a write
        finally:
            self.streams.remove(transport)


async def drop(request):
    """Ends the connection after what has been written, with no goodbye."""
    request.transport.close()
    await asyncio.Future()


class WebSocketServer(Server):
    ignores_close = False

    async def serve(self, request):
        socket = web.WebSocketResponse(autoclose=False)
        await socket.prepare(request)
        await self.converse(request, socket)
        if self.ignores_close:
            self.hits["ignores_close"] += 1
            await asyncio.Future()
        await socket.close()
        return socket


class Deepgram(WebSocketServer):
    """Reads the words that the caller's audio spells. Faults: `silent` and `drop`."""

    path = "/v1/listen"

    async def converse(self, request, socket):
        audio = b""
        async for message in socket:
            if message.type != WSMsgType.BINARY:
                continue
            audio += message.data
            while spoken := re.search(rb"<words>(.*?)</words>", audio):
                words, audio = spoken[1].decode(), audio[spoken.end() :]
                if self.strikes("silent"):
                    continue
                await socket.send_json({"type": "SpeechStarted"})
                await socket.send_json(self._result(words.split()[0], final=False))
                if self.strikes("drop"):
                    await drop(request)
                await socket.send_json(self._result(f"{words}, heard by {self.name}", final=True))

    def _result(self, text, *, final):
        return {
            "type": "Results",
            "metadata": {"request_id": self.name},
            "is_final": final,
            "speech_final": final,
            "channel": {"alternatives": [{"transcript": text, "confidence": 1, "words": []}]},
        }


class Cartesia(WebSocketServer):
    """Speaks each sentence as a constant level. Faults: `silent`, `drop` and `stall`."""

    path = "/tts/websocket"

    async def converse(self, request, socket):
        async for message in socket:
            packet = message.json()
            context = {"context_id": packet["context_id"]}
            if self.strikes("silent"):
                continue
            if self.strikes("500"):  # on a socket that was open before the outage
                await socket.send_json(context | {"type": "error", "status_code": 500})
            elif packet["transcript"].strip():
                await socket.send_json(context | {"type": "chunk", "data": self._sentence()})
            elif not packet["continue"]:
                if self.strikes("drop"):
                    await drop(request)
                if not self.strikes("stall"):
                    await socket.send_json(context | {"type": "done", "done": True})

    def _sentence(self):
        samples = array("h", [LEVELS[self.name]]) * round(SAMPLE_RATE * SENTENCE_SECONDS)
        return base64.b64encode(samples.tobytes()).decode()


class OpenAI(Server):
    """Calls the tool that the caller's first word names, and then reads out its result.

    Faults: `silent`, `only_keepalives`, `drop_in_tool_call` and `drop_in_text`.
    """

    path = "/v1/chat/completions"
    argument_seconds = 0.0

    async def serve(self, request):
        last = (await request.json())["messages"][-1]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        if self.strikes("silent"):
            await asyncio.Future()
        if self.strikes("only_keepalives"):
            while True:
                await response.write(b": still here\n\n")
                await asyncio.sleep(0.1)

        async def send(delta, finish_reason=None):
            choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
            chunk = {"id": f"{self.name}-{self.requests}", "choices": [choice]}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        if last["role"] == "tool":
            await self._read_out(request, send, last["content"])
        else:
            await self._call_tool(request, send, re.match(r"\w+", last["content"])[0])
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def _call_tool(self, request, send, tool):
        def part(function, **fields):
            return {"tool_calls": [{"index": 0, "function": function, **fields}]}

        call_id = f"{self.name}-{self.requests}"
        await send(part({"name": tool, "arguments": "{"}, id=call_id, type="function"))
        if self.strikes("drop_in_tool_call"):
            await drop(request)
        for _ in range(round(self.argument_seconds / 0.1)):
            await asyncio.sleep(0.1)
            await send(part({"arguments": " "}))
        await send(part({"arguments": "}"}), "tool_calls")

    async def _read_out(self, request, send, result):
        await send({"content": f"The {self.name} says "})
        if self.strikes("drop_in_text"):
            await drop(request)
        await send({"content": f"{amount_in(result)}."}, "stop")


def amount_in(tool_result):
    amount = re.search(r"\d+ euros", tool_result)
    return amount[0] if amount else "nothing"
