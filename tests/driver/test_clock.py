"""Timers take no time, while threads, sockets and child processes get the time that they need."""

import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import aiosqlite
import pytest
from livekit.agents import BuiltinAudioClip, function_tool
from livekit.agents.utils.audio import audio_frames_from_file
from livekit.agents.voice.recorder_io import RecorderIO
from livekit.plugins.faults import Call, ToolCall
from livekit.plugins.faults.driver import clock

from driver.apps import Teller, serve

DELAY = 0.15


async def database():
    async with aiosqlite.connect(":memory:") as db:
        await db.create_function("pause", 1, time.sleep)
        await db.execute("select pause(?)", [DELAY])


async def executor():
    await asyncio.to_thread(time.sleep, DELAY)


async def own_pool():
    with ThreadPoolExecutor() as pool:
        await asyncio.wrap_future(pool.submit(time.sleep, DELAY))


async def own_thread():
    done = asyncio.Event()
    threading.Timer(DELAY, asyncio.get_running_loop().call_soon_threadsafe, [done.set]).start()
    await done.wait()


async def child_process():
    child = await asyncio.create_subprocess_exec(sys.executable, "-Sc", "print()", stdout=-1)
    await asyncio.wait_for(child.communicate(), 10)


def doing(work):
    class Working(Teller):
        @function_tool
        async def work(self):
            """Work."""
            await work()
            await asyncio.sleep(10)
            self.paid.append("done")

    return Working()


async def hang_up_on(agent, **options):
    async with Call(agent, **options) as call:
        call.hang_up_at("tool work")
        await call.say("Go.", ToolCall("work"))
    return call


@pytest.mark.asyncio
@pytest.mark.parametrize("work", [database, executor, own_pool, own_thread, child_process])
async def test_real_work_finishes(work):
    call = await hang_up_on(agent := doing(work))
    assert agent.paid == ["done"]
    assert not call.close_report.forced


@pytest.mark.asyncio
async def test_upstreams_recorder_gets_time_to_finish(monkeypatch):
    encode = RecorderIO._encode_thread

    def encode_slowly(recorder):
        time.sleep(0.5)
        encode(recorder)

    monkeypatch.setattr(RecorderIO, "_encode_thread", encode_slowly)
    async with Call(serve(record=True)) as call:
        assert await call.say("Hello.", "Good day.") == "Good day."
    assert not call.close_report.degraded


@pytest.mark.asyncio
async def test_a_recording_is_decoded_and_heard():
    class Recorded(Teller):
        async def on_enter(self):
            frames = audio_frames_from_file(BuiltinAudioClip.KEYBOARD_TYPING2.path())
            await self.session.say("Good evening.", audio=frames)

    async with Call(Recorded) as call:
        assert call.heard == ["Good evening."]


def test_the_fixture_waits_for_a_database(hang_up):
    assert not hang_up.during_tool(agent := doing(database), "work").forced
    assert agent.paid == ["done"]


@pytest.mark.asyncio
async def test_a_tool_waits_for_a_socket_for_as_long_as_it_takes(monkeypatch):
    monkeypatch.setattr(clock, "PATIENCE", DELAY / 10)
    loop = asyncio.get_running_loop()

    class Slow(asyncio.Protocol):
        def connection_made(self, transport):
            threading.Timer(DELAY, loop.call_soon_threadsafe, [transport.close]).start()

    async def fetch():
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        await reader.read()
        writer.close()

    async with await loop.create_server(Slow, "127.0.0.1", 0) as server:
        await hang_up_on(agent := doing(fetch))
    assert agent.paid == ["done"]


@pytest.mark.asyncio
async def test_a_wait_that_the_clock_skipped_is_named(monkeypatch):
    monkeypatch.setattr(clock, "PATIENCE", 0.01)
    release, done = threading.Event(), asyncio.Event()
    threading.Thread(target=release.wait).start()
    try:
        with pytest.raises(AssertionError, match=r"skipped .*test_clock.py.*virtual_time off"):
            await hang_up_on(doing(done.wait))
    finally:
        release.set()


@pytest.mark.asyncio
async def test_hours_pass_and_the_loops_time_never_goes_back():
    loop = asyncio.get_running_loop()
    began = loop.time()
    for _ in range(2):
        async with Call(Teller) as call:
            await call.wait(3600)
    ended = loop.time()
    assert ended - began > 7200
    real = time.monotonic()
    await asyncio.sleep(0.02)
    assert time.monotonic() - real > 0.015
    assert loop.time() > ended


def test_another_kind_of_loop_keeps_real_time():
    uvloop = pytest.importorskip("uvloop")

    async def main():
        async with Call(Teller, session_options={"session_close_transcript_timeout": 0}) as call:
            return await call.say("Hello.", "Hi.")

    assert uvloop.run(main()) == "Hi."
