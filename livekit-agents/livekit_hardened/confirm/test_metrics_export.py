"""Failovers can be alerted on."""

import pytest
from livekit.agents import llm
from livekit.plugins.faults import LLM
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
