"""An `stt.StreamAdapter`'s stream that is closed just as its provider fails."""

import asyncio

import pytest
from livekit.agents import APIConnectOptions, stt
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone

from support import other_tasks, settle


@pytest.mark.regression
async def test_its_vad_stops_wherever_the_close_lands(faults):
    adapter = stt.StreamAdapter(stt=fakes.STT(faults, streaming=False), vad=fakes.VAD(faults))
    faults.fail("stt.recognize")
    for passes in range(12):
        stream = adapter.stream(conn_options=APIConnectOptions(max_retry=0))
        stream.push_frame(fakes.speech("hello"))
        stream.push_frame(tone(level=0))
        await faults.reached("stt.recognize", times=passes + 1)
        for _ in range(passes):
            await asyncio.sleep(0)
        await stream.aclose()
        await settle()
        assert other_tasks() == set(), f"closed {passes} passes of the loop after the request"
