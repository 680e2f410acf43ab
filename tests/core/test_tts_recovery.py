"""One recovery slot per path per provider, as the provider sees it."""

import asyncio

import pytest
from livekit.agents import tts
from livekit.plugins.faults import TTS

from failover.rigs import speak
from support import events, other_tasks, reached, settle

old_defect = pytest.mark.regression(until="1.6.9")
PATHS = ["stream", "synthesize"]


@pytest.fixture
def primary(faults):
    return TTS(faults, name="primary")


@pytest.fixture
def adapter(faults, primary):
    return tts.FallbackAdapter([primary, TTS(faults, name="backup")], max_retry_per_tts=0)


async def fail_then_hang_the_probe(faults, adapter, path):
    async def fail_once_the_text_is_in():
        for each in PATHS:
            faults.hang(f"primary.{each}")
        raise RuntimeError("down")

    faults.call(f"primary.{path}", fail_once_the_text_is_in)
    await speak(adapter, path, "first")
    await reached(faults, f"primary.{path}", times=2)


@old_defect
@pytest.mark.parametrize(("first", "second"), [PATHS, PATHS[::-1]])
async def test_each_path_has_one_probe_and_aclose_ends_both(
    faults, primary, adapter, first, second
):
    await fail_then_hang_the_probe(faults, adapter, first)
    for path in (second, first, second):
        assert await speak(adapter, path, "again") > 0
        await settle(0.1)
    assert list(primary.requests) == [(first, "first"), (first, "first"), (second, "again")]

    await adapter.aclose()
    assert faults.still_open == []
    assert other_tasks() == set()


@pytest.mark.parametrize("path", [pytest.param("stream", marks=old_defect), "synthesize"])
async def test_a_skipped_provider_is_probed_and_used_again(faults, primary, adapter, path):
    changes = events(adapter, "tts_availability_changed")
    faults.fail(f"primary.{path}")
    await speak(adapter, path, "down")
    await reached(faults, f"primary.{path}", times=2)
    await settle()

    faults.recover()
    primary.requests.clear()
    await speak(adapter, path, "probe")
    await settle()
    await speak(adapter, path, "real")
    assert list(primary.requests) == [(path, "probe"), (path, "real")]
    assert [change.available for change in changes] == [False, True]
    assert faults.visits(f"backup.{path}") == 2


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
