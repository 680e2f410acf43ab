"""OpenAI's realtime plugin, whose `session()` returns before it has connected."""

import asyncio
import contextlib

import pytest
from livekit.agents import Agent, llm, utils
from livekit.plugins import openai
from livekit.plugins.faults import Faults, offline_session

from plugins.call import comes_true, given, struck
from plugins.servers import WebSocketServer
from support import events

pytestmark = pytest.mark.real_time
DIALLING = 4 * 10 + 0.1 + 2 * 2  # seconds before the plugin gives up, at its defaults


class Realtime(WebSocketServer):
    """Answers in text with its name and all that the caller has said."""

    path, handshake_seconds = "/v1/realtime", 0

    async def serve(self, request):
        await asyncio.sleep(self.handshake_seconds)
        return await super().serve(request)

    async def converse(self, request, socket):
        said = []
        async for message in socket:
            event = message.json()
            if event["type"] == "conversation.item.create":
                item = event["item"]
                said += [part["text"] for part in item["content"] if item["role"] == "user"]
                added = {"type": "conversation.item.added", "previous_item_id": None}
                await socket.send_json(added | {"item": item})
            elif event["type"] == "response.create":
                for reply in self._reply(event, f"{self.name} heard {' and '.join(said)}"):
                    await socket.send_json(reply)

    def _reply(self, request, text):
        name = request["event_id"]
        response = {"id": name, "metadata": request["response"]["metadata"]}
        item = {"id": name, "type": "message", "role": "assistant", "content": []}
        ids = {"response_id": name, "item_id": name}
        yield {"type": "response.created", "response": response}
        yield {"type": "response.output_item.added", "item": item, **ids}
        yield {"type": "response.content_part.added", "part": {"type": "text"}, **ids}
        yield {"type": "response.output_text.delta", "delta": text, **ids}
        yield {"type": "response.output_item.done", "item": item, **ids}
        yield {"type": "response.done", "response": response | {"status": "completed"}}


@contextlib.asynccontextmanager
async def call_on(*faults, handshake_seconds=0):
    """A session on a model for each of `faults`."""
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(utils.http_context.open())
        servers, models = [Realtime(name) for name in "abc"[: len(faults)]], []
        for server, fault in zip(servers, faults, strict=True):
            server.fault, server.handshake_seconds = fault, handshake_seconds
            await server.start()
            stack.push_async_callback(server.aclose)
            options = {"base_url": f"{server.url}/v1", "api_key": "dummy", "modalities": ["text"]}
            models.append(openai.realtime.RealtimeModel(**options))
        adapter = llm.RealtimeModelFallbackAdapter(models)
        stack.push_async_callback(adapter.aclose)
        session = offline_session(Faults(), llm=adapter, stt=None, user_away_timeout=None)
        stack.push_async_callback(session.aclose)
        stack.callback(lambda: [hurry(server) for server in servers])
        await session.start(Agent(instructions=""))
        yield session, servers


def hurry(server):
    """A plugin that is dialling finishes that before it closes."""
    if server.fault == "no_answer":
        server.fault = "500"
        server.disconnect()


async def answer_to(session, words):
    reply = await session.generate_reply(user_input=words)
    return [item.text_content for item in reply.chat_items]


async def test_a_primary_that_is_slow_to_connect_serves():
    async with call_on(None, None, handshake_seconds=3) as (session, (_, backup)):
        assert await answer_to(session, "hello") == ["a heard hello"]
        assert backup.requests == 0


async def test_the_conversation_moves_to_the_backup():
    async with call_on(None, None) as (session, (primary, backup)):
        assert await answer_to(session, "hello") == ["a heard hello"]
        primary.fault = "500"
        primary.disconnect()
        await given(lambda: backup.streams, "the backup connects")
        await asyncio.sleep(0.5)
        [answer] = await answer_to(session, "goodbye")
        assert answer == "b heard hello and goodbye"


@pytest.mark.regression
async def test_two_models_never_answer_the_handshake():
    """Both scenes at once, since each takes 90 s."""

    async def with_a_third():
        async with call_on("no_answer", "no_answer", None) as (session, (first, _, third)):
            await struck(first)
            if await comes_true(lambda: third.streams, 2 * DIALLING + 8):
                return await answer_to(session, "hello")

    async def with_none_left():
        async with call_on("no_answer", "no_answer") as (session, (first, _)):
            closes = events(session, "close")
            await struck(first)
            await comes_true(lambda: closes, 2 * DIALLING + 8)
            return [close.reason.value for close in closes]

    assert await asyncio.gather(with_a_third(), with_none_left()) == [["c heard hello"], ["error"]]
