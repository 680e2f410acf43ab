"""OpenAI's realtime plugin, when a reply fails or a transcript is late."""

import asyncio
import contextlib

import pytest
from livekit.agents import Agent, llm, utils
from livekit.plugins import openai
from livekit.plugins.faults import Faults, offline_session

from call_rig import said
from plugins.call import comes_true, given
from plugins.test_realtime_plugin import Realtime
from support import events

pytestmark = pytest.mark.real_time
ERROR = {"type": "server_error", "code": "server_error", "message": "try again"}


class Failing(Realtime):
    """Its first reply goes as `first` says."""

    first = None

    async def converse(self, request, socket):
        self.socket = socket
        await super().converse(request, socket)

    def _reply(self, request, text):
        self.asked += 1
        first, self.first = self.first, None
        created, added, part, delta, _, done = usual = list(super()._reply(request, text))
        details = {"type": "failed", "error": ERROR}
        failed = done["response"] | {"status": "failed", "status_details": details}
        failed = done | {"response": failed}
        if first == "dropped":
            asyncio.get_running_loop().call_later(0.2, self.disconnect)
        return {
            None: usual,
            "rejected": [{"type": "error", "error": ERROR | {"event_id": request["event_id"]}}],
            "failed": [created, failed],
            "failed in a message": [created, added, part, failed],
            "failed after words": [created, added, part, delta, failed],
            "empty": [created, done],
            "dropped": [created],
        }[first]

    async def send(self, *messages):
        for message in messages:
            await self.socket.send_json(message)


@contextlib.asynccontextmanager
async def call(first=None, *, adapter=False):
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(utils.http_context.open())
        server = Failing("a")
        server.first = first
        await server.start()
        stack.push_async_callback(server.aclose)
        options = {"base_url": f"{server.url}/v1", "api_key": "dummy", "modalities": ["text"]}
        model = openai.realtime.RealtimeModel(**options)
        model = llm.RealtimeModelFallbackAdapter([model]) if adapter else model
        stack.push_async_callback(model.aclose)
        session = offline_session(Faults(), llm=model, stt=None, session_close_transcript_timeout=5)
        stack.push_async_callback(session.aclose)
        await session.start(Agent(instructions=""))
        await given(lambda: hasattr(server, "socket"), "the plugin connects")
        yield session, server


@pytest.mark.regression
@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("first", ["rejected", "failed", "failed in a message", "dropped"])
async def test_a_failed_reply_is_asked_for_again(first, adapter):
    async with call(first, adapter=adapter) as (session, server):
        reply = await session.generate_reply(user_input="hello")
        assert [item.text_content for item in reply.chat_items] == ["a heard hello"]
        assert server.asked == 2


@pytest.mark.regression
async def test_so_is_one_that_the_server_began():
    async with call("failed") as (session, server):
        await server.send(*server._reply({"event_id": "own", "response": {"metadata": None}}, ""))
        assert await comes_true(lambda: said(session.history, "assistant"), 5)
        assert server.asked == 2


@pytest.mark.parametrize("first", ["failed after words", "empty"])
async def test_any_other_is_not(first):
    async with call(first) as (session, server):
        await session.generate_reply(user_input="hello")
        assert server.asked == 1


@pytest.mark.regression
@pytest.mark.parametrize("is_announced", [True, False])
async def test_the_last_transcript_is_waited_for(is_announced):
    async with call() as (session, server):
        ids = {"item_id": "turn", "content_index": 0}
        item = {"id": "turn", "type": "message", "role": "user"}
        item["content"] = [{"type": "input_audio"}]
        added = events(session.current_agent.realtime_llm_session, "remote_item_added")
        if is_announced:
            await server.send({"type": "input_audio_buffer.speech_stopped", **ids})
        await server.send({"type": "conversation.item.added", "item": item})
        await given(lambda: added, "the turn is committed")
        closing = asyncio.ensure_future(session.aclose())
        await asyncio.sleep(0.5)
        kind = "conversation.item.input_audio_transcription.completed"
        with contextlib.suppress(ConnectionError):
            await server.send({"type": kind, "transcript": "cancel it", **ids})
        await closing
        assert said(session.history, "user") == ["cancel it"]
