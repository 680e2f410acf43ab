"""Which providers may be given a request twice. tests/plugins has the official plugins."""

import math

import pytest
from livekit.agents import inference, llm, stt, tts
from livekit.plugins import faults as fakes

from livekit_hardened import set_hedge_delay
from livekit_hardened.providers.repeatable import may_ask_twice, may_race

LOOPBACK = {"base_url": "http://127.0.0.1:9", "api_key": "key", "api_secret": "s" * 32}


class OwnLLM(fakes.LLM):
    pass


class OwnTTS(fakes.TTS):
    pass


class OwnSTT(fakes.STT):
    pass


class Search(llm.ProviderTool):
    pass


async def test_inference_and_the_faults_plugin_are_repeatable(faults):
    hosted = [
        inference.LLM("openai/gpt-4.1", **LOOPBACK),
        inference.TTS("cartesia/sonic-2", **LOOPBACK),
        inference.STT("deepgram/nova-3", **LOOPBACK),
    ]
    for provider in [*hosted, fakes.LLM(faults), fakes.TTS(faults), fakes.STT(faults)]:
        assert may_race(object(), provider) and may_ask_twice(provider)
    await hosted[0].aclose()


async def test_any_tts_or_stt_may_be_raced_but_only_a_hosted_one_asked_twice(faults):
    vad = fakes.VAD(faults)
    for own, known in [
        (OwnTTS(faults), fakes.TTS(faults)),
        (tts.StreamAdapter(tts=OwnTTS(faults)), tts.StreamAdapter(tts=fakes.TTS(faults))),
        (
            stt.StreamAdapter(stt=OwnSTT(faults), vad=vad),
            stt.StreamAdapter(stt=fakes.STT(faults), vad=vad),
        ),
    ]:
        assert may_race(object(), own) and not may_ask_twice(own)
        assert may_ask_twice(known)


@pytest.mark.parametrize(("delay", "is_raced"), [(None, False), (math.inf, False), (1, True)])
async def test_only_set_hedge_delay_vouches_for_an_unknown_llm(
    faults, monkeypatch, delay, is_raced
):
    monkeypatch.setenv("LIVEKIT_HARDENED_HEDGE_DELAY", "1")
    adapter = llm.FallbackAdapter([own := OwnLLM(faults)])
    set_hedge_delay(adapter, delay)
    assert may_race(adapter, own) is is_raced
    assert may_race(object(), adapter) is is_raced
    assert not may_ask_twice(own)


@pytest.mark.parametrize(
    "request_",
    [
        {"tools": [Search(id="search")]},
        {"extra_kwargs": {"web_search_options": {}}},
        {"extra_kwargs": {"extra_body": {"plugins": [{"id": "web"}]}}},
        {"extra_kwargs": {"store": True}},
    ],
)
async def test_a_request_that_has_effects_at_the_provider_is_not_repeatable(faults, request_):
    provider = fakes.LLM(faults)
    assert not may_race(object(), provider, **request_)
    assert may_race(object(), provider, extra_kwargs={"store": False, "temperature": 1})
