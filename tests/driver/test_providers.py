"""However an application builds its providers, the call runs on stand-ins."""

import functools
import importlib.util
import socket

import pytest
from livekit.agents import AgentSession, function_tool, inference, llm, stt, tts
from livekit.plugins.faults import Call, ToolCall
from livekit.plugins.faults.driver import network

from driver.apps import CHARGE, KeyedRealtime, Teller, serve, session_of

pytestmark = pytest.mark.asyncio


class KeyedLLM(llm.LLM):
    def __init__(self):
        raise ValueError("no key")

    @staticmethod
    def with_azure():
        raise ValueError("no key")

    def chat(self, **_):
        raise ValueError("no network")

    def update_options(self, **_):
        raise ValueError("no network")


def imported_late():
    class Late(KeyedLLM):
        def __init__(self):
            raise ValueError("no key")

    return {"llm": Late()}


def adapters():
    return {
        "stt": stt.FallbackAdapter([inference.STT("deepgram/nova-3") for _ in "ab"]),
        "llm": llm.FallbackAdapter([KeyedLLM(), KeyedLLM()]),
        "tts": tts.FallbackAdapter([inference.TTS("cartesia/sonic-3") for _ in "ab"]),
    }


def cloud_turn_taking():
    handling = {
        "turn_detection": inference.TurnDetector(version="v1"),
        "interruption": {"mode": "adaptive"},
        "preemptive_generation": {"enabled": True},
    }
    return {"turn_handling": handling}


def official():
    openai, deepgram, cartesia = (
        importlib.import_module(f"livekit.plugins.{name}")
        for name in ("openai", "deepgram", "cartesia")
    )
    return {"llm": openai.LLM.with_azure(), "stt": deepgram.STT(), "tts": cartesia.TTS()}


BUILDS = {
    "a plugin": lambda: {"llm": KeyedLLM()},
    "a factory method": lambda: {"llm": KeyedLLM.with_azure()},
    "a plugin imported late": imported_late,
    "realtime": lambda: {"llm": KeyedRealtime(), "stt": None, "tts": None},
    "adapters": adapters,
    "cloud turn taking": cloud_turn_taking,
    "turns by STT": lambda: {"vad": None, "turn_handling": {"turn_detection": "stt"}},
}
if importlib.util.find_spec("livekit.plugins.openai"):
    BUILDS["official plugins"] = official


@pytest.mark.parametrize("owner", ["session", "agent"])
@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
async def test_a_call_needs_no_key(build, owner):
    if owner == "session":
        server = serve(make_session=lambda: session_of(**build()))
    else:
        server = serve(lambda: Teller(**build()))
    async with Call(server) as call:
        assert await call.say("Pay.", CHARGE, "That is paid.") == "That is paid."


@pytest.mark.parametrize("point", ["llm.request", "tts.stream", "stt.connect"])
async def test_a_backup_takes_over_and_its_probes_use_up_no_reply(point):
    call = Call(serve(make_session=lambda: AgentSession(**adapters())))
    call.faults.fail(point, times=1 if point == "llm.request" else None)
    async with call:
        assert await call.say("Pay.", CHARGE, "Paid.") == "Paid."
        assert await call.say("Thanks.", "Goodbye.") == "Goodbye."
    assert call.faults.visits(point.replace(".", "2."))


async def test_providers_built_before_the_call_are_replaced_and_put_back():
    keys = {"api_key": "k", "api_secret": "s" * 32, "base_url": "http://127.0.0.1"}
    model = inference.LLM("openai/gpt-4.1-mini", **keys)
    voice = inference.TTS("cartesia/sonic-3", sample_rate=16000, **keys)
    agent = Teller(llm=llm.FallbackAdapter([model]), tts=voice)
    async with Call(agent) as call:
        call.faults.delay("llm.request", 1)
        assert await call.say("Hello.", "Good day.") == "Good day."
    assert (type(model), model.model) == (inference.LLM, "openai/gpt-4.1-mini")
    assert "on_enter" not in vars(agent)
    with pytest.raises(ValueError, match="no key"):
        KeyedLLM()


async def test_a_provider_that_the_application_caches_serves_the_next_call():
    cached = functools.cache(KeyedLLM)
    for reply in ("One.", "Two."):
        async with Call(serve(make_session=lambda: session_of(llm=cached()))) as call:
            call.session.llm.update_options(temperature=0)
            assert await call.say("Hello.", reply) == reply


async def test_a_class_can_be_kept():
    with pytest.raises(AssertionError, match=r"the entrypoint raised ValueError..no key"):
        async with Call(serve(make_session=lambda: session_of(llm=KeyedLLM())), keep=[KeyedLLM]):
            pass


async def test_only_this_machine_counts_as_local():
    assert all(map(network.is_local, ["localhost", b"localhost", "127.0.0.1", "::1", "", None]))
    assert not any(map(network.is_local, ["bank.invalid", "192.0.2.1", "localhost.invalid"]))


@pytest.mark.parametrize("allowed", [False, True])
async def test_other_machines_are_refused_unless_allowed(monkeypatch, allowed):
    class Fetching(Teller):
        @function_tool
        async def fetch(self):
            """Fetch."""
            with socket.socket() as client:
                client.connect(listener.getsockname())
            return "Fetched."

    monkeypatch.setattr(network, "is_local", lambda host: False)  # our listener plays the other
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with Call(Fetching, network=allowed, allow=["tried to reach"]) as call:
            await call.say("Fetch.", ToolCall("fetch"))
    assert ("tool fetch returned" in call.moments) == allowed
    assert (
        any(p.startswith("script: the call tried to reach 127") for p in call.problems) != allowed
    )
