"""An `llm.FallbackAdapter` whose providers go silent or fail."""

import pytest
from livekit.agents import APIError, llm
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.support import availability, ends_within, now, settle


def two_providers(faults):
    providers = [fakes.LLM(faults, name=name) for name in ("primary", "backup")]
    adapter = llm.FallbackAdapter(providers, max_retry_per_llm=0)
    return adapter, availability(adapter, "llm")


async def ask(adapter):
    return (await adapter.chat(chat_ctx=llm.ChatContext.empty()).collect()).text


@pytest.mark.regression
@pytest.mark.parametrize("fault", ["go_silent", "swallow_cancellation"])
async def test_a_silent_model_is_replaced_within_its_timeout(faults, fault):
    adapter, changes = two_providers(faults)
    getattr(faults, fault)("primary.request")
    assert await ends_within(5.4, ask(adapter)) == "All right then."
    assert now() >= 4
    assert changes == []  # it may only be slow


@pytest.mark.regression
async def test_a_model_that_answers_is_no_longer_reported_as_down(faults):
    adapter, changes = two_providers(faults)
    faults.fail("primary.request")
    faults.fail("backup.request")
    with pytest.raises(APIError):
        await ask(adapter)
    await settle()
    faults.recover("backup.request")
    assert await ask(adapter) == "All right then."
    assert changes == [("primary", False), ("backup", False), ("backup", True)]
