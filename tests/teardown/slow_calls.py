"""Seeded calls whose work is slow but healthy. Usage: slow_calls.py COUNT

Prints, for each, the pieces of work that finished. Run it with the fixes off and on.
"""

import asyncio
import contextlib
import json
import logging
import random
import sys
from concurrent.futures import ThreadPoolExecutor

from livekit.agents import Agent, AgentTask, RunContext, function_tool, llm
from livekit.agents.llm.async_toolset import AsyncToolset
from livekit.plugins import faults as fakes

# What upstream allows a session's close in a job. A longer one is not healthy.
ALLOWED = 60


class Work:
    def __init__(self, seed):
        self.seed, self.finished, self.tasks = seed, [], []
        self.faults, self.hung_up = fakes.Faults(), False

    async def do(self, name, agent=None):
        """Each name draws its own time and manner, so the order of events cannot change them."""
        rng = random.Random(f"{self.seed} {name}")
        seconds = rng.choice([0, 0, rng.uniform(0, 6), rng.uniform(6, 24), rng.uniform(20, 50)])
        manner = rng.choice([asyncio.sleep, asyncio.sleep, self.in_a_task, self.by_a_model])
        await manner(seconds)
        if agent is not None:
            assert agent.session.history is not None
        self.finished.append(name)

    async def in_a_task(self, seconds):
        self.tasks.append(task := asyncio.create_task(asyncio.sleep(seconds)))
        await asyncio.wait_for(asyncio.shield(task), 100)

    async def by_a_model(self, seconds):
        name = f"model {seconds}"
        self.faults.delay(f"{name}.request", seconds)
        async with fakes.LLM(self.faults, name=name).chat(chat_ctx=llm.ChatContext()) as stream:
            assert [chunk async for chunk in stream]

    def start(self, name):
        self.tasks.append(asyncio.create_task(self.do(name)))


class Slow:
    def __init__(self, work, name):
        class Store(llm.Toolset):
            async def aclose(self):
                await work.do(f"{name} toolset")

        super().__init__(instructions="", tools=[Store(id=name)])
        self.work, self.name = work, name

    async def on_enter(self):
        self.work.start(f"{self.name} own task")
        await self.work.do(f"{self.name} on_enter", self)

    async def on_exit(self):
        await self.work.do(f"{self.name} on_exit", self)

    async def on_user_turn_completed(self, turn_ctx, new_message):
        await self.work.do(f"{self.name} turn hook", self)

    async def llm_node(self, chat_ctx, tools, model_settings):
        begun_in_call = not self.work.hung_up  # no reply is begun once the session has closed
        try:
            async for chunk in Agent.default.llm_node(self, chat_ctx, tools, model_settings):
                yield chunk
        finally:
            if begun_in_call and self.work.hung_up:
                await self.work.do(f"{self.name} llm_node clean-up")

    @function_tool
    async def charge(self):
        """Charge the card."""
        await self.work.do("charge", self)

    @function_tool
    async def upload(self):
        """Upload in a thread, and then tidy up."""
        await asyncio.get_running_loop().run_in_executor(THREADS, int)
        await self.work.do("upload", self)

    @function_tool
    async def delegate(self):
        """Ask a nested task."""
        try:
            await Nested(self.work, "nested")
        finally:
            await self.work.do("after the nested task")


class Main(Slow, Agent):
    pass


class Nested(Slow, AgentTask):
    pass


THREADS = ThreadPoolExecutor(1)


async def call(seed, results):
    rng, work = random.Random(seed), Work(seed)

    @function_tool
    async def research(context: RunContext):
        """Report progress, and carry on."""
        await context.update("working")
        await work.do("research")

    tool = fakes.ToolCall(rng.choice(["charge", "upload", "delegate", "research"]))
    tools = [AsyncToolset(id="background", tools=[research])]
    replies = [rng.choice([tool, tool, tool, "word " * 40])]
    session = fakes.offline_session(work.faults, replies, tools=tools, user_away_timeout=None)
    work.faults.delay("llm.chunk", 0.2)
    session.on("close", lambda: work.start("close handler"))
    await session.start(Main(work, "main"))
    for move in rng.sample(["reply", "speak", "hand off"], rng.randint(1, 3)):
        if move == "reply":
            session.generate_reply(user_input="Go on.")
        elif move == "speak":
            session.input.audio.say("Hello.")
        else:
            session.update_agent(Main(work, "next"))
            break
        await asyncio.sleep(rng.uniform(0, 4))
    await asyncio.sleep(rng.uniform(0, 4))

    loop = asyncio.get_running_loop()
    began, closed = loop.time(), asyncio.Event()
    session.on("close", closed.set)
    work.hung_up = True
    if rng.random() < 0.3:
        session.shutdown()
    else:
        work.tasks.append(asyncio.create_task(session.aclose()))
    waiting = asyncio.create_task(closed.wait())
    await asyncio.wait([waiting], timeout=ALLOWED)
    took = loop.time() - began
    await asyncio.sleep(ALLOWED - 0.1 - took)
    in_time = list(work.finished)
    await asyncio.sleep(2 * ALLOWED)
    results.append({"close took": took, "in time": in_time, "finished": list(work.finished)})


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    results = []
    for seed in range(int(sys.argv[1])):
        # Stock can leave tasks that wait for one another, and cancelling those never ends.
        with contextlib.suppress(RecursionError):
            fakes.run(call(seed, results))
    print(json.dumps(results))
