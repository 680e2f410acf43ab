"""The cost of healthy calls, and the bound under load."""

import asyncio
import gc
import itertools
import statistics
import time

from livekit.agents import Agent, function_tool
from livekit.plugins.faults import Faults, ToolCall, Toolset, offline_session, run

from livekit_hardened import TeardownBudget, set_teardown_budget

REPLY = "We are open from nine to five on weekdays and ten to two on Saturdays. Anything else?"


class Clerk(Agent):
    def __init__(self, faults):
        super().__init__(instructions="Be brief.", tools=[Toolset(faults)])
        self.faults = faults

    @function_tool
    async def look_up(self):
        """Look something up."""
        await self.faults.at("tool")


async def started(faults, replies=(), **options):
    replies = itertools.chain(replies, itertools.repeat(REPLY))
    session = offline_session(
        faults, replies, session_close_transcript_timeout=0, user_away_timeout=None, **options
    )
    await session.start(Clerk(faults))
    await asyncio.sleep(0)
    return session


async def one_turn(session):
    """The caller speaks; the reply is generated, synthesized and played."""
    session.input.audio.say("What are your hours?")
    await asyncio.sleep(5)


async def stuck(faults, **options):
    session = await started(faults, [ToolCall("look_up")], **options)
    visits = faults.visits("tool")
    session.generate_reply(user_input="Look it up.")
    await faults.reached("tool", times=visits + 1)
    return session


def close():
    async def once():
        session = await started(Faults())
        await one_turn(session)
        began = time.perf_counter()
        await session.aclose()
        return time.perf_counter() - began

    return statistics.median(run(once()) for _ in range(10))


def turn():
    async def ten():
        async with await started(Faults()) as session:
            gc.collect()
            began = time.process_time()
            for _ in range(10):
                await one_turn(session)
            return (time.process_time() - began) / 10

    gc.freeze()
    return run(ten())


def idle_wake_ups():
    """The timers that fire in an hour after a turn, while the caller says nothing."""

    async def main():
        loop, fired = asyncio.get_running_loop(), []
        call_at = loop.call_at

        def counting(when, callback, *args, **options):
            return call_at(when, lambda: (fired.append(when), callback(*args)), **options)

        loop.call_at = counting
        async with await started(Faults()) as session:
            await one_turn(session)
            fired.clear()
            await asyncio.sleep(3600)
            return len(fired) - 1

    return run(main(), timeout=1e6)


def stuck_together():
    async def main():
        faults = Faults()
        faults.swallow_cancellation("tool")
        sessions = [await stuck(faults) for _ in range(200)]
        for session in sessions:
            set_teardown_budget(session, TeardownBudget(1, 1))
        began = time.perf_counter()
        await asyncio.gather(*(session.aclose() for session in sessions))
        late = time.perf_counter() - began - 2
        assert faults.still_open == []
        faults.recover()
        return late

    return run(main(), virtual_time=False)
