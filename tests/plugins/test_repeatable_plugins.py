"""Which of the official plugins' models may be given a request twice. Nothing is dialled."""

import pytest
from livekit.plugins import google, openai

from livekit_hardened.providers.repeatable import may_ask_twice

KEY = {"api_key": "key"}
AZURE = {"api_version": "1", **KEY}
VENDORS = "cerebras sambanova fireworks x_ai openrouter deepseek cometapi octo ovhcloud"


@pytest.mark.parametrize("vendor", [*VENDORS.split(), "together", "telnyx", "nebius"])
async def test_an_address_that_the_plugin_chooses_is_repeatable(vendor):
    assert may_ask_twice(getattr(openai.LLM, f"with_{vendor}")(**KEY))


async def test_so_are_the_vendors_own_and_azures():
    azure = {"azure_endpoint": "https://mine.openai.azure.com", "azure_deployment": "d", **AZURE}
    assert may_ask_twice(openai.LLM(**KEY))
    assert may_ask_twice(openai.responses.LLM(store=False, **KEY))
    assert may_ask_twice(google.LLM(**KEY))
    assert may_ask_twice(openai.LLM.with_azure(**azure))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (openai.LLM.with_azure, {"base_url": "http://127.0.0.1:1/agent", "api_version": "1"}),
        (openai.LLM.with_openrouter, {"model": "@preset/support"}),
        (openai.LLM.with_openrouter, {"model": "perplexity/r1"}),
        (openai.LLM, {"base_url": "https://api.mistral.ai/v1", "model": "ag:123"}),
        (openai.LLM, {"base_url": "https://api.telnyx.com/v2/ai/assistants/a1"}),
        (openai.LLM, {"base_url": "https://aiplatform.googleapis.com/v1/projects/p/endpoints/1"}),
        (google.LLM, {"model": "projects/p/locations/l/endpoints/1"}),
    ],
)
async def test_what_may_be_an_agent_is_not(make, options):
    assert not may_ask_twice(make(**options, **KEY))
