"""Asking again, with the official clients and their pools of connections, at default settings."""

import asyncio

import pytest
from livekit.agents import inference, llm

from livekit_hardened.providers import repeatable
from livekit_hardened.providers.connections import retire_connections
from plugins.call import given
from plugins.default_call import DefaultCall
from plugins.inference_call import MODELS, InferenceCall
from plugins.inference_servers import CREDENTIALS
from support import ends_within

pytestmark = [pytest.mark.real_time, pytest.mark.regression]


async def one_fault(kind, fault):
    async with InferenceCall(adapters=False, tool=False) as call:
        server = call.pairs[kind].primary
        server.fault, server.strikes_left = fault, 1
        await call.start()
        await call.ask()
        await given(lambda: server.hits[fault], fault)
        reply = call.session.history.messages()[-1]
        return reply.text_content.count("Anything else?"), reply.interrupted, call.errors


async def test_a_stuck_request_is_answered_before_upstream_gives_up_on_it():
    """Upstream's timeout would be reported as an error."""
    scenes = [
        one_fault(kind, fault) for kind in ("llm", "tts") for fault in ("silent", "no_answer")
    ]
    assert await asyncio.gather(*scenes) == [(1, False, [])] * 4


@pytest.mark.parametrize("fault", ["drop_in_reply", "stall_in_reply"])
async def test_a_voice_that_breaks_off_goes_on(fault):
    times, interrupted, errors = await one_fault("tts", fault)
    assert (times, interrupted) == (1, False)
    assert [event.error.recoverable for event in errors] == [True] * (fault == "drop_in_reply")


async def test_the_second_request_uses_no_connection_that_was_kept_alive():
    async with InferenceCall() as call:
        server, url = call.llm.primary, f"{call.gateway.url}/v1"
        async with inference.LLM(MODELS["llm"][0], base_url=url, **CREDENTIALS) as model:
            context = llm.ChatContext.empty()
            context.add_message(role="user", content="hello")
            await asyncio.gather(*(model._client.models.list() for _ in range(3)))
            for connection in (kept := call.gateway.connections):
                connection.transport.pause_reading()  # as when a router has forgotten them
            answer = await ends_within(9, model.chat(chat_ctx=context).collect())
        assert (len(kept), server.asked, "primary" in answer.text) == (3, 1, True)


@pytest.mark.parametrize("plugin", ["openai_chat", "cartesia", "elevenlabs", "elevenlabs_http"])
async def test_an_official_plugin_is_asked_again_on_a_new_connection(plugin, monkeypatch):
    monkeypatch.setattr(repeatable, "_split", lambda _: ("api.openai.com", ""))  # as if hosted
    async with DefaultCall(plugin, adapters=False) as call:
        server = call.tested.primary
        await call.ask()
        requests, server.fault = server.requests, "silent"
        asking = asyncio.create_task(call.ask())
        await given(lambda: server.hits["silent"], "a request is stuck")
        for transport in server.streams:
            transport.pause_reading()
        server.fault = None
        await asking
        assert (len(call.replies), call.errors) == (2, [])
        assert server.requests > requests + (plugin in ("openai_chat", "elevenlabs_http"))
        server.disconnect()


async def test_a_shared_socket_is_not_closed_under_a_request_that_awaits_its_text():
    async with DefaultCall("elevenlabs", adapters=False) as call:
        voice = call.session.tts
        async with voice.stream() as waiting, voice.stream() as other:
            await given(lambda: call.tested.primary.streams, "it has connected")
            await given(lambda: len(voice._TTS__current_connection._context_data) == 2, "both wait")
            await retire_connections(voice)
            for stream in (other, waiting):
                stream.push_text("Good morning.")
                stream.end_input()
                assert [audio async for audio in stream]
        assert call.errors == []
