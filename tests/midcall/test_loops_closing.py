"""Loops whose cancellation is hidden by an error. Python 3.10 cannot tell that from a fault."""

import asyncio

import pytest
from livekit.agents import room_io

from midcall.line import Line, restarts
from midcall.test_loops_room import Track, room  # noqa: F401
from support import ends_within, reached


@pytest.mark.real_time
async def test_the_rooms_audio_output_is_not_restarted_by_its_close(faults, room, caplog):  # noqa: F811
    async def fail_when_cancelled():
        try:
            await asyncio.Event().wait()
        finally:
            raise OSError

    room.track, line = Track(), Line(faults)
    io = room_io.RoomIO(line.session, room, options=room_io.RoomOptions(text_output=False))
    await io.start()
    await line.start(wait=0)
    faults.call("source", fail_when_cancelled)
    line.session.say("Hello.")
    await reached(faults, "source")
    await ends_within(10, io.aclose())
    assert restarts(caplog) == []
