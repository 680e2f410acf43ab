"""Stalls name the official plugin that is waiting, and a line of its own."""

import pytest

from livekit_hardened import on_stall
from plugins.call import Call, comes_true, struck

pytestmark = [pytest.mark.real_time, pytest.mark.regression]


@pytest.mark.parametrize(("kind", "plugin"), [("llm", "openai"), ("tts", "cartesia")])
async def test_a_silent_server(tmp_path, monkeypatch, kind, plugin):
    monkeypatch.setenv("LIVEKIT_HARDENED_STALL_TIMEOUT", "3")
    async with Call(tmp_path) as call:
        server, stalls = getattr(call, kind).primary, []
        server.fault = "silent"
        await call.start()
        on_stall(call.session, stalls.append)
        call.microphone.say("balance please")
        await struck(server)
        await comes_true(lambda: stalls)
        await call.hang_up()
    label = f"livekit.plugins.{plugin}.{kind}.{kind.upper()}"
    assert [(stall.cause, stall.name) for stall in stalls] == [(kind, label)]
    assert stalls[0].location.file.endswith(f"{kind}.py")
    assert stalls[0].location.function == "_run"
