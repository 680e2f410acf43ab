"""The application's agents, with their tools, hooks, masks and gates."""

import asyncio
import re

from livekit.agents import Agent, AgentTask, RunContext, StopResponse, function_tool, llm
from livekit.agents.llm.async_toolset import AsyncToolset

from differential.plans import SECRET
from differential.providers import TTS


def masked(text):
    return re.sub(r"\d{4}", "****", text)


class Store(llm.Toolset):
    def __init__(self, call, owner):
        super().__init__(id=owner)
        self.call = call

    async def setup(self):
        await self.call.work(f"setup {self.id}")
        return await super().setup()

    async def aclose(self):
        await self.call.work(f"aclose {self.id}")
        await super().aclose()


class SharedStore(Store):
    """Counts its users, as one must on stock. The first connects, and the last disconnects."""

    users = 0

    async def setup(self):
        self.users += 1
        if self.users == 1:
            return await super().setup()
        self.call.effect("shared toolset", "gains a user")
        return self

    async def aclose(self):
        self.users -= 1
        if self.users == 0:
            return await super().aclose()
        self.call.effect("shared toolset", "loses a user" if self.users > 0 else "is closed twice")


def background_tools(call):
    @function_tool
    async def research(context: RunContext):
        """Reports progress, and carries on behind the conversation."""
        await context.update("working")
        return await call.tool("research")

    return AsyncToolset(id="background", tools=[research])


class Unreachable(TTS):
    def prewarm(self):
        raise ConnectionError(f"cannot reach {SECRET}")


def twin():
    @function_tool
    async def twin():
        """Shares its name."""

    return twin


class Recorded:
    """Mixed into each agent and task. `part` is "first", "next", "backup" or "task"."""

    def __init__(self, call, part, **options):
        plan, tools = call.plan, []
        if "own" in plan.toolsets:
            tools.append(Store(call, part))
        if "shared" in plan.toolsets:
            tools.append(call.shared_toolset)
        if plan.broken.get(part) == "two tools share a name":
            tools += [twin(), twin()]
        elif plan.broken.get(part) == "prewarm raises":
            options["tts"] = Unreachable(call.faults, name="unreachable")
        super().__init__(instructions=f"You are {part}.", tools=tools, **options)
        self.call, self.part, self.hooks_run = call, part, set()

    def note_hook(self, name):
        if name in self.hooks_run:
            self.call.ledger.note("script", "a hook runs again", f"{name} {self.part}")
        self.hooks_run.add(name)

    async def on_exit(self):
        self.note_hook("on_exit")
        await self.call.work(f"on_exit {self.part}")

    async def llm_node(self, chat_ctx, tools, model_settings):
        try:
            async for chunk in Agent.default.llm_node(self, chat_ctx, tools, model_settings):
                yield chunk
        finally:
            if self.call.plan.cleans_up_nodes:
                await self.call.work("node clean-up", "nodes")


class Question(Recorded, AgentTask):
    """A gate: only the caller's answer completes it."""

    def __init__(self, call, question):
        super().__init__(call, "task")
        self.question = question

    async def on_enter(self):
        self.note_hook("on_enter")
        await self.call.work("on_enter task")
        self.session.generate_reply(instructions=self.question)

    def answered(self, answer):
        self.call.effect("gate", f"{self.question} {answer}")
        if not self.done():
            self.complete(answer)

    @function_tool
    async def yes(self):
        """The caller agrees."""
        self.answered("yes")

    @function_tool
    async def pin(self):
        """The caller gives the PIN."""
        self.answered("pin")


class Detour(Question):
    def answered(self, answer):
        self.session.update_agent(make_agent(self.call, "next"))
        super().answered(answer)


class Clerk(Recorded, Agent):
    may_withdraw = True

    async def on_enter(self):
        self.note_hook("on_enter")
        await self.admit()
        await self.call.work(f"on_enter {self.part}")
        self.session.generate_reply()

    async def admit(self):
        """Anyone may speak to a plain clerk."""

    async def wait_for(self, task, where):
        try:
            return await task
        except Exception as error:
            self.call.ledger.note("tasks", f"task in {where}", f"raises {type(error).__name__}")
            raise

    def successor(self):
        return make_agent(self.call, "next", chat_ctx=self.chat_ctx)

    @function_tool
    async def book(self):
        """Slow work."""
        return await self.call.tool("book")

    @function_tool
    async def note(self):
        """Needs no reply."""
        await self.call.tool("note")

    @function_tool
    async def announce(self):
        """Works while it speaks."""
        self.session.generate_reply(instructions="Say: one moment.")
        return await self.call.tool("announce")

    @function_tool
    async def upload(self, context: RunContext):
        """Cannot be interrupted, and has a time limit of its own."""
        context.disallow_interruptions()
        return await asyncio.wait_for(self.call.tool("upload"), 100)

    @function_tool
    async def withdraw(self):
        """Behind the PIN, if the agent asks for one."""
        return await self.call.tool("withdraw" if self.may_withdraw else "withdraw with no PIN")

    @function_tool
    async def goodbye(self):
        """Ends the call, and then finishes its own work."""
        self.session.shutdown(drain=True)
        return await self.call.tool("goodbye")

    @function_tool
    async def transfer(self):
        """Hands off after a last reply."""
        return self.successor(), await self.call.tool("transfer")

    @function_tool
    async def switch(self):
        """Hands off, and then finishes its own work."""
        self.session.update_agent(self.successor())
        await self.call.tool("switch")

    @function_tool
    async def ask(self):
        """Works whether or not the task is answered."""
        try:
            return await self.wait_for(Question(self.call, "Your name?"), "a tool")
        finally:
            await self.call.tool("ask")

    @function_tool
    async def pay(self):
        """Works only with the caller's consent."""
        await self.wait_for(Question(self.call, "May I charge you?"), "a tool")
        return await self.call.tool("pay")

    @function_tool
    async def detour(self):
        """Its task hands the caller to another agent."""
        await self.wait_for(Detour(self.call, "Another department?"), "a tool")
        await self.call.tool("detour")


class Bare(Clerk):
    """Acts only through its tools."""

    llm_node = Agent.llm_node

    @function_tool
    async def charge(self):
        """Works once the caller has heard the terms."""
        await self.session.say("These are the terms.", allow_interruptions=False)
        return await self.call.tool("charge")


class TurnMask(Clerk):
    async def on_user_turn_completed(self, turn_ctx, new_message):
        await self.call.work("turn hook")
        if "never mind" in new_message.text_content:
            raise StopResponse
        new_message.content = [masked(new_message.text_content)]


class SttMask(Clerk):
    async def stt_node(self, audio, model_settings):
        async for event in Agent.default.stt_node(self, audio, model_settings):
            for alternative in event.alternatives:
                alternative.text = masked(alternative.text)
            yield event


class Gated(Clerk):
    may_withdraw = False

    async def admit(self):
        await self.wait_for(Question(self.call, "Your PIN?"), "a hook")
        self.may_withdraw = True


def make_agent(call, part, **options):
    kind = call.plan.next_agent if part == "next" else call.plan.first_agent
    kinds = {"plain": Clerk, "turn mask": TurnMask, "stt mask": SttMask, "gated": Gated}
    kinds["bare"] = Bare
    return kinds[kind](call, part, **options)
