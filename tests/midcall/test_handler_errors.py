import asyncio
import functools

import pytest
from livekit import rtc
from livekit.agents import Agent, AgentSession, function_tool
from livekit.plugins.faults import ToolCall

from midcall.line import Line, restarts
from support import our_logs, reached, settle

regression = pytest.mark.regression


class Desk(Agent):
    @function_tool
    async def transfer(self):
        """Pass the caller on."""
        return Agent(instructions="sales")


@pytest.mark.parametrize("error", [TypeError, asyncio.CancelledError])
@pytest.mark.parametrize(
    "event",
    [
        pytest.param(event, marks=regression)
        for event in (
            "user_input_transcribed",
            "user_state_changed",
            "agent_state_changed",
            "conversation_item_added",
            "speech_created",
            "function_tools_executed",
        )
    ],
)
async def test_a_call_with_a_handoff_survives_a_handler_that_always_fails(
    faults, caplog, event, error
):
    line = await Line(faults, [ToolCall("transfer")]).start(Desk(instructions=""))
    faults.fail("handler", error())
    line.session.on(event, lambda: faults.passes("handler"))
    await line.say("sales please")
    await reached(faults, "handler")
    await line.say("hello")
    assert (line.session.current_agent.instructions, line.answered[-1:]) == ("sales", ["hello"])
    assert restarts(caplog) == []
    logged = [record.exc_info[0] for record in our_logs(caplog) if event in record.getMessage()]
    assert logged == [error] * faults.visits("handler")


@regression
async def test_a_providers_metrics_handler_does_not_end_its_metrics(faults):
    line = await Line(faults).start()
    faults.fail("handler", TypeError())
    line.session.tts.on("metrics_collected", lambda: faults.passes("handler"))
    await line.say("one")
    await reached(faults, "handler")
    await line.say("two")
    assert line.answered == ["one", "two"]
    said = [item for item in line.session.history.items if item.type == "message"]
    assert [item.interrupted for item in said] == [False] * 4
    assert faults.still_open == ["audio_input", "audio_output", "stt", "vad"]
    assert faults.visits("handler") >= 2


class Subclass(AgentSession):
    def emit(self, event, arg):
        super().emit(event, arg)


@pytest.mark.parametrize("kind", [rtc.EventEmitter, AgentSession, Subclass])
async def test_the_applications_own_emit_still_raises(kind):
    emitter = kind() if kind is rtc.EventEmitter else kind(vad=None)
    emitter.on("mine", len)
    with pytest.raises(TypeError):
        emitter.emit("mine", 1)


@regression
async def test_a_subclass_that_overrides_emit_is_covered(faults):
    line = Line(faults)
    line.session.__class__ = Subclass
    await line.start()
    line.session.on("user_input_transcribed", lambda event: event + 1)
    await line.say("hello")
    assert line.answered == ["hello"]


def by_name(emit):
    def traced(self, event, arg):
        return emit(self, event, arg)

    return traced


def through_helpers(emit):
    def in_span(call):
        return call()

    @functools.wraps(emit)
    def wrapper(*args, **kwargs):
        return in_span(lambda: emit(*args, **kwargs))

    return wrapper


@regression
@pytest.mark.parametrize("tracer", [by_name, through_helpers])
@pytest.mark.parametrize("owner", [AgentSession, rtc.EventEmitter])
@pytest.mark.parametrize(
    "event", ["user_input_transcribed", "agent_state_changed", "conversation_item_added"]
)
async def test_a_tracer_around_emit_changes_nothing(
    faults, caplog, monkeypatch, tracer, owner, event
):
    monkeypatch.setattr(owner, "emit", tracer(owner.emit))
    line = await Line(faults).start()
    line.session.on(event, len)
    await line.say("hello")
    assert (line.answered, restarts(caplog)) == (["hello"], [])
    with pytest.raises(TypeError):
        line.session.emit(event, 1)


async def test_the_applications_emit_in_a_hook_still_raises(faults):
    class Emitting(Agent):
        async def on_user_turn_completed(self, turn_ctx, new_message):
            with pytest.raises(TypeError):
                self.session.emit("mine", 1)
            await faults.at("raised")

    line = await Line(faults).start(Emitting(instructions=""))
    line.session.on("mine", len)
    await line.say("hello")
    assert faults.visits("raised") == 1


@pytest.mark.parametrize("event", ["x", "user_input_transcribed"])
async def test_an_emit_inside_a_handler_raises_to_that_handler(faults, event):
    line, mine, caught = await Line(faults).start(), rtc.EventEmitter(), []
    mine.on(event, len)

    def handler():
        try:
            mine.emit(event, 1)
        except TypeError as error:
            caught.append(error)

    line.session.on("user_input_transcribed", handler)
    await line.say("hello")
    await settle()
    assert len(caught) == 1


async def test_so_does_an_emit_in_a_task_that_is_itself_called_emit():
    async def emit():
        mine.emit("x", 1)

    mine = rtc.EventEmitter()
    mine.on("x", len)
    with pytest.raises(TypeError):
        await asyncio.create_task(emit())
