"""A non-streaming STT behind an `stt.StreamAdapter`."""

import pytest
from livekit.agents import APIConnectionError, APIConnectOptions, stt
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.support import events, settle


def adapted(faults):
    return stt.StreamAdapter(stt=fakes.STT(faults, streaming=False), vad=fakes.VAD(faults))


@pytest.mark.regression
async def test_usage_is_counted_once(faults):
    adapter = adapted(faults)
    metrics = events(adapter, "metrics_collected")
    event = await adapter.recognize(fakes.speech("hello"))
    await settle()
    assert (event.alternatives[0].text, len(metrics)) == ("hello", 1)


@pytest.mark.regression
async def test_retries_do_not_multiply(faults):
    adapter = adapted(faults)
    errors = events(adapter, "error")
    faults.fail("stt.recognize")
    with pytest.raises(APIConnectionError):
        await adapter.recognize(fakes.speech("hello"), conn_options=APIConnectOptions(max_retry=2))
    assert faults.visits("stt.recognize") == 3
    assert [error.recoverable for error in errors] == [False]
