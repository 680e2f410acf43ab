"""Whether tasks, listeners or our own objects pile up."""

import asyncio
import functools
import gc
import itertools

from livekit.agents import llm, tts
from livekit.plugins.faults import LLM, STT, TTS, VAD, Faults, run
from livekit.plugins.faults.audio import tone

from livekit_hardened import TeardownBudget, set_hedge_delay, set_teardown_budget
from sessions import one_turn, started, stuck

WARM_UP = 10


def census(emitters):
    gc.collect()
    ours = [o for o in gc.get_objects() if str(type(o).__module__).startswith("livekit_hardened")]
    return {
        "tasks": len(asyncio.all_tasks()),
        "listeners": sum(len(handlers) for e in emitters for handlers in e._events.values()),
        "our objects": len(ours),
    }


async def grown(emitters, repeat, times, peak_of=0):
    """With `peak_of`, each count is the highest over that many more rounds."""

    async def after(rounds):
        for _ in range(rounds):
            await repeat()
        await asyncio.sleep(100)  # cancelled timers leave the loop's queue when they fall due
        return census(emitters)

    peaks = []
    for rounds in (WARM_UP, times):
        counts = [await after(more) for more in (rounds, *[1] * peak_of)]
        peaks.append({kind: max(count[kind] for count in counts) for kind in counts[0]})
    return {kind: peaks[1][kind] - peaks[0][kind] for kind in peaks[0]}


def shared(faults):
    return {"stt": STT(faults), "vad": VAD(faults), "tts": TTS(faults)}


def many_sessions(times=3000):
    faults = Faults()
    providers = shared(faults) | {"llm": LLM(faults)}

    async def call():
        async with await started(faults, **providers) as session:
            await one_turn(session)

    return run(grown(providers.values(), call, times), timeout=1e6)


def many_turns(times=3000, providers_for=shared, behind_adapters=()):
    async def main():
        faults = Faults()
        providers = providers_for(faults)
        async with await started(faults, **providers) as session:

            async def turn():
                await one_turn(session)
                context = session.current_agent.chat_ctx.copy().truncate(max_items=10)
                await session.current_agent.update_chat_ctx(context)

            emitters = [session, *providers.values(), *behind_adapters]
            return await grown(emitters, turn, times)

    return run(main(), timeout=1e6)


def raced_turns(times=3000):
    """Every turn is raced twice. The primaries lose two in three, so they are never marked down."""
    visits, racers = [], []

    def racing(faults):
        adapters = {}
        for kind, module, provider, point in (
            ("llm", llm, LLM, "request"),
            ("tts", tts, TTS, "stream"),
        ):
            racers.extend(pair := [provider(faults, name=f"{kind}{n}") for n in (1, 2)])
            set_hedge_delay(adapters.setdefault(kind, module.FallbackAdapter(pair)), 0.2)
            waits = map(asyncio.sleep, itertools.cycle([9, 9, 0.4]))
            faults.call(f"{kind}1.{point}", waits.__next__)
            faults.delay(f"{kind}2.{point}", 0.5)
            visits.append(functools.partial(faults.visits, f"{kind}2.{point}"))
        return shared(faults) | adapters

    growth = many_turns(times, racing, racers)
    assert [count() for count in visits] == [WARM_UP + times] * 2
    return growth


def forced_closes(times=300):
    faults = Faults()
    providers = shared(faults)

    async def call():
        faults.swallow_cancellation("tool")
        faults.hang("stt.close")
        session = await stuck(faults, **providers)
        set_teardown_budget(session, TeardownBudget(20, 5))
        await session.aclose()
        faults.recover()
        await session.aclose()

    return run(grown(providers.values(), call, times), timeout=1e6)


def slow_closes(times=300):
    """The tool is slow in one call, and is cancelled in the next."""
    faults, seconds = Faults(), itertools.cycle([40, 200])
    providers = shared(faults)

    async def call():
        faults.recover()
        faults.delay("tool", next(seconds))
        await (await stuck(faults, **providers)).aclose()

    return run(grown(providers.values(), call, times), timeout=1e6)


def many_restarts(times=3000, peak_of=72):
    """The STT stream, the VAD and the audio input fail in turn.

    Between turns, ended tasks are dropped about every 21 restarts, so the peaks are compared.
    """

    async def main():
        faults = Faults()
        providers, streams = shared(faults), []
        open_stream = providers["stt"].stream

        def remember(**options):
            stream = open_stream(**options)
            if not streams or streams[0]._task.done():  # or it is a second one, for the noise
                streams[:] = [stream]
            return stream

        async def fail():
            raise OSError

        providers["stt"].stream = remember
        points = itertools.cycle(["stt", "vad.frame", "audio_input.frame"])
        async with await started(faults, **providers) as session:

            async def restart():
                if (point := next(points)) == "stt":
                    streams[0]._task.cancel()  # it ends without an error
                else:
                    faults.call(point, fail, times=1)
                for level in (1000, 0, 1000, 0):  # a stream is reopened when there is sound
                    session.input.audio._frames.put_nowait(tone(level=level))
                    await asyncio.sleep(0.2)
                await asyncio.sleep(11)
                faults.recover()

            growth = await grown([session, *providers.values()], restart, times, peak_of)
            assert faults.opened["stt"] + faults.opened["vad"] >= (WARM_UP + times) * 2 / 3
            return growth

    return run(main(), timeout=1e6)
