"""One recovery slot per path per provider, as the provider sees it."""

import asyncio

import pytest
from livekit.agents import tts
from livekit.plugins.faults import TTS

from livekit_hardened.confirm.support import speak
from support import reached, settle

old_defect = pytest.mark.regression(until="1.6.9")
PATHS = ["stream", "synthesize"]


@pytest.fixture
def primary(faults):
    return TTS(faults, name="primary")


@pytest.fixture
def adapter(faults, primary):
    return tts.FallbackAdapter([primary, TTS(faults, name="backup")], max_retry_per_tts=0)


@old_defect
@pytest.mark.parametrize("path", PATHS)
async def test_no_probe_starts_after_aclose(faults, primary, adapter, path):
    closed = asyncio.Event()

    async def fail_once_closed():
        await closed.wait()
        raise RuntimeError("down")

    faults.call(f"primary.{path}", fail_once_closed)
    request = asyncio.create_task(speak(adapter, path, "hello"))
    await reached(faults, f"primary.{path}")
    await adapter.aclose()
    closed.set()
    assert await request > 0
    await settle()
    assert len(primary.requests) == 1


@old_defect
async def test_each_provider_has_its_own_slots(faults):
    providers = [TTS(faults, name=name) for name in ("a", "b", "c")]
    adapter = tts.FallbackAdapter(providers, max_retry_per_tts=0)
    for name in "ab":
        faults.fail(f"{name}.open", times=1)
        for path in PATHS:
            faults.hang(f"{name}.{path}")
    for path in PATHS:
        await speak(adapter, path, "hello")
        await settle(0.1)
    for provider in providers[:2]:
        assert [path for path, _ in provider.requests] == PATHS
    await adapter.aclose()
