"""The cost of healthy requests through the adapters."""

import asyncio
import gc
import statistics
import time

from livekit import rtc
from livekit.agents import Agent, llm, stt, tts
from livekit.plugins.faults import LLM, STT, TTS, Faults, offline_session, run, speech

from livekit_hardened import set_hedge_delay
from sessions import REPLY

REQUESTS = 20
SESSIONS, TURNS = 200, 5
UTTERANCE, NOISE = speech(REPLY), rtc.AudioFrame.create(24000, 1, 1200)  # 50 ms, as from a room
callers = set()


def adapter_for(kind, faults):
    provider, module = {"tts": (TTS, tts), "stt": (STT, stt), "llm": (LLM, llm)}[kind]
    replies = [iter(lambda: REPLY, None)] if kind == "llm" else []
    names = ("primary", "backup")
    return module.FallbackAdapter([provider(faults, *replies, name=name) for name in names])


def request(kind, adapter):
    if kind == "llm":
        return adapter.chat(chat_ctx=llm.ChatContext.empty())
    stream = adapter.stream()
    if kind == "tts":
        stream.push_text(REPLY)
        stream.end_input()
    else:
        callers.add(task := asyncio.create_task(call_in(stream)))
        task.add_done_callback(callers.discard)
    return stream


async def call_in(stream):
    """An utterance, and ten seconds of line noise at the pace of a call."""
    for frame in [UTTERANCE, *[NOISE] * 200]:
        stream.push_frame(frame)
        await asyncio.sleep(frame.duration)
    stream.end_input()


def healthy(kind):
    """The median time to the first chunk, and the CPU time per request."""

    async def main():
        adapter, waits = adapter_for(kind, Faults()), []
        gc.collect()
        cpu = time.process_time()
        for _ in range(REQUESTS):
            began = time.perf_counter()
            async with request(kind, adapter) as stream:
                await anext(stream)
                waits.append(time.perf_counter() - began)
                async for _ in stream:
                    pass
        return statistics.median(waits), (time.process_time() - cpu) / REQUESTS

    gc.freeze()
    return run(main())


def crowd(hedge_delay=None):
    """The CPU time of overlapping calls in one process. The providers take as long as real ones."""

    async def call(number):
        faults = Faults()
        faults.delay("primary.request", 0.8)
        faults.delay("primary.chunk", 0.02)
        faults.delay("primary.stream", 0.3)
        adapters = {kind: adapter_for(kind, faults) for kind in ("stt", "llm", "tts")}
        for adapter in adapters.values():
            set_hedge_delay(adapter, hedge_delay and float(hedge_delay))
        await asyncio.sleep(number / 100)
        async with offline_session(faults, **adapters) as session:
            await session.start(Agent(instructions="Be brief."))
            for _ in range(TURNS):
                session.input.audio.say("What are your hours?")
                await asyncio.sleep(8)
        assert (faults.visits("primary.stream"), faults.opened["backup"]) == (TURNS, 0)

    async def main():
        gc.collect()
        cpu = time.process_time()
        await asyncio.gather(*map(call, range(SESSIONS)))
        return time.process_time() - cpu

    gc.freeze()
    return run(main())
