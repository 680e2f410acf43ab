"""Agents and models for the tests of turns and handoffs."""

import asyncio

from livekit.agents import Agent, AgentTask, function_tool, llm
from livekit.plugins import faults as fakes
from livekit.plugins.faults.realtime import RealtimeSession

from call_rig import said, say


class Doors:
    """Points: `<name>.on_enter` and `<name>.on_exit`."""

    def __init__(self, faults, name, **options):
        super().__init__(instructions="", **options)
        self.faults, self.name = faults, name

    async def on_enter(self):
        await self.faults.at(f"{self.name}.on_enter")

    async def on_exit(self):
        await self.faults.at(f"{self.name}.on_exit")


class Hooks(Doors):
    """Also `<name>.on_turn`."""

    async def on_user_turn_completed(self, turn_ctx, new_message):
        self.message = new_message
        await self.faults.at(f"{self.name}.on_turn")


class Plain(Doors, Agent):
    pass


class PlainErrand(Doors, AgentTask):
    pass


class Clerk(Hooks, Agent):
    pass


class Errand(Hooks, AgentTask):
    pass


def tool(name, action=None):
    async def run():
        return await action() if action else "done"

    return function_tool(run, name=name, description=name)


def returning(name, result, *, after=0):
    return tool(name, lambda: asyncio.sleep(after, result))


def awaiting(task, name="errand"):
    async def run():
        return await task

    return tool(name, run)


def clash():
    return [tool("lookup"), tool("lookup")]


async def await_cancelled_task():
    task = asyncio.create_task(asyncio.Event().wait())
    task.cancel()
    await task


def outputs(context):
    return [item for item in context.items if item.type == "function_call_output"]


async def assert_answers(session):
    await say(session, "anyone there?")
    assert said(session.history)[-2:] == ["anyone there?", "All right then."]


class _Stream(llm.LLMStream):
    async def _run(self):
        for part in next(self._llm.replies, ["All right then."]):
            if isinstance(part, str):
                delta = llm.ChoiceDelta(content=part)
            else:
                call = llm.FunctionToolCall(name=part.name, arguments="{}", call_id=next(_ids))
                delta = llm.ChoiceDelta(tool_calls=[call])
            self._event_ch.send_nowait(llm.ChatChunk(id="reply", delta=delta))


class Pipeline(llm.LLM):
    """Each reply is a list of text and tool calls."""

    def __init__(self, faults, replies):
        super().__init__()
        self.faults, self.replies = faults, iter(replies)

    def chat(self, *, chat_ctx, tools, conn_options, **_):
        self.faults.passes("model.reply")
        self.context = chat_ctx.copy()
        return _Stream(self, chat_ctx=chat_ctx, tools=tools, conn_options=conn_options)


class _Session(RealtimeSession):
    async def _reply(self):
        model, messages, calls = self.realtime_model, [], []
        model.faults.passes("model.reply")
        for part in next(model.replies, ["All right then."]):
            if isinstance(part, str):
                modalities = asyncio.Future()
                modalities.set_result(["text", "audio"])
                item = self.chat_ctx.add_message(role="assistant", content=part)
                text = _each([part])
                messages.append(llm.MessageGeneration(item.id, text, self._speak(part), modalities))
            else:
                calls.append(llm.FunctionCall(call_id=next(_ids), name=part.name, arguments="{}"))
        self.chat_ctx.items.extend(calls)
        return llm.GenerationCreatedEvent(_each(messages), _each(calls), user_initiated=True)


class Realtime(fakes.RealtimeModel):
    """Like `Pipeline`. As a real provider does, it keeps its own calls in its context."""

    def __init__(self, faults, replies):
        super().__init__(faults)
        self.faults, self.replies = faults, iter(replies)

    def session(self, **_):
        self.faults.passes("realtime.open")
        self.sessions.append(_Session(self))
        return self.sessions[-1]

    @property
    def context(self):
        return self.sessions[-1].chat_ctx


async def _each(items):
    for item in items:
        yield item


_ids = map("call_{}".format, range(10**9))
