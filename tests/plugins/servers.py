"""Stand-ins for the providers, on loopback. Each signs its work, to show who served."""

import asyncio
import base64
import json
import math
import re
from array import array
from collections import Counter

from aiohttp import WSMsgType, web

LEVELS = {"primary": 1000, "backup": 2000}
SAMPLE_RATE = 24000
SENTENCE_SECONDS = 0.3
SMALL_TALK = "is open from nine to five on weekdays. On Saturdays it closes at two. Anything else?"
WORD_SECONDS = 0.03


class Server:
    """Behaves as `fault` says, and counts in `hits` each time that a fault takes effect.

    Every server knows `500`, `429` and `no_answer`.
    """

    path: str

    def __init__(self, name):
        self.name, self.fault, self.hits = name, None, Counter()
        self.strikes_left = math.inf  # after which the fault is lifted
        self.requests = 0
        self.asked = 0  # for an answer or for speech; one WebSocket may carry many
        self.thinking_seconds = 0.0
        self.streams = []  # the transports of requests and WebSockets that are under way

    async def start(self):
        app = web.Application()
        app.router.add_route("*", self.path, self.handle)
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
        if self.fault != fault:
            return False
        self.hits[fault] += 1
        self.strikes_left -= 1
        if not self.strikes_left:
            self.fault, self.strikes_left = None, math.inf
        return True

    async def handle(self, request):
        self.requests += 1
        self.streams.append(transport := request.transport)
        try:
            for status in (500, 429):
                if self.strikes(str(status)):
                    return web.json_response({"error": {"message": "out of order"}}, status=status)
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


def sentence_of(name):
    return (array("h", [LEVELS[name]]) * round(SAMPLE_RATE * SENTENCE_SECONDS)).tobytes()


class Cartesia(WebSocketServer):
    """Speaks each sentence as a constant level. Faults: `silent`, `drop` and `stall`."""

    path = "/tts/websocket"

    async def converse(self, request, socket):
        async for message in socket:
            packet = message.json()
            context = {"context_id": packet["context_id"]}
            self.asked += bool(packet["transcript"].strip())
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
        return base64.b64encode(sentence_of(self.name)).decode()


class ElevenLabs(WebSocketServer):
    """Speaks as `Cartesia` does, over a WebSocket or plain HTTP. Faults: `silent` and `drop`."""

    path = "/text-to-speech/{voice}/{kind}"

    async def serve(self, request):
        if request.match_info["kind"] != "stream":
            return await super().serve(request)
        self.asked += 1
        await asyncio.sleep(math.inf if self.strikes("silent") else self.thinking_seconds)
        return web.Response(body=sentence_of(self.name), content_type="audio/pcm")

    async def converse(self, request, socket):
        async for message in socket:
            packet = message.json()
            context, speaks = {"contextId": packet["context_id"]}, packet.get("text", "").strip()
            self.asked += bool(speaks)
            if self.strikes("silent"):
                continue
            if self.strikes("500"):  # on a socket that was open before the outage
                await socket.send_json(context | {"error": "out of order"})
            elif speaks:
                audio = base64.b64encode(sentence_of(self.name)).decode()
                await socket.send_json(context | {"audio": audio})
            elif packet.get("close_context"):
                if self.strikes("drop"):
                    await drop(request)
                await socket.send_json(context | {"isFinal": True})


class OpenAI(Server):
    """Calls the tool that the caller's first word names, and then reads out its result.

    Given no tools, it makes small talk.
    Faults: `silent`, `only_keepalives`, `drop_in_tool_call`, `drop_in_text` and `stall_in_text`.
    """

    path = "/v1/chat/completions"
    argument_seconds = 0.0

    async def serve(self, request):
        body = await request.json()
        last = body["messages"][-1]
        self.asked += 1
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

        await asyncio.sleep(self.thinking_seconds)
        if not body.get("tools"):
            async for word in small_talk(self.name):
                await send({"content": word})
        elif last["role"] == "tool":
            await self._read_out(request, send, last["content"])
        else:
            await self._call_tool(request, send, re.match(r"\w+", last["content"])[0])
        usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
        chunk = {"id": f"{self.name}-{self.requests}", "choices": [], "usage": usage}
        await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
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
        if self.strikes("stall_in_text"):
            await asyncio.Future()
        await send({"content": f"{amount_in(result)}."}, "stop")


class Responses(WebSocketServer):
    """Answers as `OpenAI` does, in the Responses API, over a WebSocket or plain HTTP.

    Faults: `silent`.
    """

    path = "/v1/responses"
    search_seconds = 0.0

    async def serve(self, request):
        if request.method == "GET":
            return await super().serve(request)
        body = await request.json()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        async for event in self._events(body):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
        if self.fault == "silent":
            await asyncio.Future()
        return response

    async def converse(self, request, socket):
        async for message in socket:
            async for event in self._events(message.json()):
                await socket.send_json(event)

    async def _events(self, body):
        def event(kind, **fields):
            places = {"sequence_number": 0, "output_index": 0, "content_index": 0}
            return {"type": f"response.{kind}", **places, **fields}

        def text(words):
            return event("output_text.delta", delta=words, item_id=name, logprobs=[])

        self.asked += 1
        name, last = f"{self.name}-{self.asked}", body["input"][-1]
        response = {"id": name, "object": "response", "created_at": 0, "model": body["model"]}
        response |= {"output": [], "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        yield event("created", response=response)
        if self.strikes("silent"):
            return
        if self.strikes("500"):  # on a socket that was open before the outage
            yield {"type": "error", "error": {"message": "out of order", "code": "500"}}
            return
        await asyncio.sleep(self.thinking_seconds)
        if any(tool["type"] == "web_search" for tool in body["tools"]):
            yield text("Let me look that up. ")
            await asyncio.sleep(self.search_seconds)
            yield text(f"The {self.name} found it.")
        elif not body["tools"]:
            async for word in small_talk(self.name):
                yield text(word)
        elif last.get("type") == "function_call_output":
            yield text(f"The {self.name} says {amount_in(last['output'])}.")
        else:
            call = {"type": "function_call", "call_id": name, "arguments": "{}"}
            yield event("output_item.done", item=call | {"name": body["tools"][0]["name"]})
        yield event("completed", response=response)


async def small_talk(name):
    for word in f"The {name} {SMALL_TALK}".split():
        yield f"{word} "
        await asyncio.sleep(WORD_SECONDS)


def amount_in(tool_result):
    amount = re.search(r"\d+ euros", tool_result)
    return amount[0] if amount else "nothing"
