"""Failovers and failed calls can be alerted on."""

import asyncio

import pytest
from livekit.agents import Agent, APIStatusError, llm
from livekit.agents.voice.agent_session import SessionConnectOptions
from livekit.plugins.faults import LLM, offline_session
from prometheus_client import REGISTRY


@pytest.mark.regression
async def test_a_failover_shows_in_prometheus(faults):
    adapter = llm.FallbackAdapter([LLM(faults, name="counted"), LLM(faults, name="backup")])
    faults.fail("counted.request")
    if not (await adapter.chat(chat_ctx=llm.ChatContext.empty()).collect()).text:
        raise RuntimeError("the backup did not answer")
    await adapter.aclose()
    labels = {"kind": "llm", "provider": "counted", "position": "0"}
    assert REGISTRY.get_sample_value("lk_hardened_failovers_total", labels)


@pytest.mark.regression
async def test_a_call_that_ends_in_an_error_is_counted_once(faults):
    def counts():
        failed = REGISTRY.get_sample_value("lk_hardened_calls_failed_total", {"cause": "error"})
        return REGISTRY.get_sample_value("lk_hardened_calls_total") or 0, failed or 0

    (calls, failed), closed = counts(), asyncio.Event()
    session = offline_session(
        faults, conn_options=SessionConnectOptions(max_unrecoverable_errors=0)
    )
    session.on("close", lambda _: closed.set())
    faults.fail("llm.request", APIStatusError("no credit", status_code=402))
    await session.start(Agent(instructions=""))
    session.generate_reply(user_input="Hello.")
    await closed.wait()
    await session.aclose()
    assert counts() == (calls + 1, failed + 1)
