"""The probes with which a `tts.FallbackAdapter` finds that a provider has recovered."""

import pytest
from livekit.agents import tts
from livekit.plugins.faults import TTS

from livekit_hardened.confirm.support import events, other_tasks, reached, settle, speak

old_defect = pytest.mark.regression(until="1.6.9")
PATHS = ["stream", "synthesize"]


def two_voices(faults):
    primary, backup = TTS(faults, name="primary"), TTS(faults, name="backup")
    return primary, tts.FallbackAdapter([primary, backup], max_retry_per_tts=0)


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
async def test_one_stuck_probe_blocks_no_other_and_none_outlives_the_adapter(faults, first, second):
    primary, adapter = two_voices(faults)
    await fail_then_hang_the_probe(faults, adapter, first)
    for path in (second, first, second):
        assert await speak(adapter, path, "again") > 0
        await settle(0.1)
    assert list(primary.requests) == [(first, "first"), (first, "first"), (second, "again")]

    await adapter.aclose()
    assert faults.still_open == []
    assert other_tasks() == set()


@pytest.mark.parametrize("path", [pytest.param("stream", marks=old_defect), "synthesize"])
async def test_a_voice_that_has_recovered_is_used_again(faults, path):
    primary, adapter = two_voices(faults)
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
