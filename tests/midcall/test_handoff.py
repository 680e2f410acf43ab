"""Handoffs that fail, at each of their steps."""

import contextlib
import random
import sys

import pytest
from livekit.agents import CloseReason, ToolError
from livekit.plugins import faults as fakes

from call_rig import CallRig, said
from livekit_hardened import close_report
from midcall.turns import (
    Clerk,
    Errand,
    assert_answers,
    await_cancelled_task,
    awaiting,
    clash,
    outputs,
    returning,
    tool,
)
from support import ends_within, events, other_tasks, reached, settle

regression = pytest.mark.regression
with_and_without_rescue = pytest.mark.parametrize("rescue", [False, True])
ERROR = [CloseReason.ERROR]


class Call(CallRig):
    def __init__(self, faults, replies=(), *, realtime=False, rescue=False):
        options = {"llm": fakes.RealtimeModel(faults, replies)} if realtime else {}
        super().__init__(faults, replies, **options)
        self._rescue = rescue
        if rescue:
            self.session.on("error", self._to_voicemail)

    def _to_voicemail(self, event):
        if not event.error.recoverable:
            self.session.update_agent(Clerk(self.faults, "voicemail"))

    @property
    def recoverable(self):
        return [event.error.recoverable for event in self.errors]

    def hooks(self, name):
        return self.faults.visits(f"{name}.on_enter"), self.faults.visits(f"{name}.on_exit")

    async def assert_closed_or_rescued(self):
        await settle(3)
        assert (self.recoverable, self.close_reasons) == ([False], [] if self._rescue else ERROR)
        if self._rescue:
            assert self.session.current_agent.name == "voicemail"
            await assert_answers(self.session)
        await self.assert_ends_cleanly()

    async def assert_goes_on(self):
        assert self.close_reasons == []
        await assert_answers(self.session)
        await self.assert_ends_cleanly()

    async def assert_ends_cleanly(self):
        await ends_within(10, self.session.aclose())
        await settle()
        assert self.faults.still_open == []
        assert other_tasks() == set()
        assert (report := close_report(self.session)) is None or not report.forced


def refused(faults, kind=Clerk, name="b"):
    """Its options contradict each other, which upstream notices before the old agent leaves."""
    model = fakes.RealtimeModel(faults)
    model.capabilities.turn_detection = True
    return kind(faults, name, llm=model, allow_interruptions=False, turn_detection="realtime_llm")


def broken(faults, kind=Clerk, name="b"):
    return kind(faults, name, tools=[*clash(), fakes.Toolset(faults)])


# update_agent


@regression
@with_and_without_rescue
@pytest.mark.parametrize("realtime", [False, True])
async def test_an_agent_that_cannot_start_does_not_bring_the_last_one_back(
    faults, realtime, rescue
):
    call = Call(faults, [fakes.ToolCall("transfer")], realtime=realtime, rescue=rescue)
    await call.start(Clerk(faults, "a", tools=[returning("transfer", second := broken(faults))]))
    await call.say("billing please")
    await reached(faults, "toolset.setup")

    assert [(event.source, event.error.type) for event in call.errors] == [
        (second, "handoff_error")
    ]
    await call.assert_closed_or_rescued()
    assert (call.hooks("a"), faults.visits("b.on_enter")) == ((1, 1), 0)
    assert not (rescue and faults.visits("b.on_exit"))


@regression
@with_and_without_rescue
async def test_after_a_handoff_that_is_refused_the_old_agent_takes_no_more_turns(faults, rescue):
    """The next one may have been a gate, or a mask for what the caller has been asked to say."""
    call = await Call(faults, rescue=rescue).start(Clerk(faults, "a"))
    question = call.session.say("Please read out the long number. " * 5, allow_interruptions=False)
    call.session.update_agent(refused(faults))
    await ends_within(60, question.wait_for_playout())
    assert not question.interrupted
    await call.assert_closed_or_rescued()
    assert (call.hooks("a"), faults.visits("a.on_turn")) == ((1, 1), 0)


async def test_a_chat_goes_on_after_a_handoff_that_is_refused(faults):
    call = Call(faults)
    call.session.input.audio = None
    await call.start(Clerk(faults, "a"))
    call.session.update_agent(refused(faults))
    await settle(30)
    assert (call.close_reasons, all(call.recoverable)) == ([], True)
    await call.session.generate_reply(user_input="hello")
    assert said(call.session.history) == ["hello", "All right then."]
    await call.assert_ends_cleanly()


@regression
@with_and_without_rescue
async def test_an_agent_whose_connection_fails_to_close_exits_once(faults, rescue):
    call = Call(faults, rescue=rescue)
    first = Clerk(faults, "a", llm=fakes.RealtimeModel(faults), tools=[fakes.Toolset(faults)])
    await call.start(first)
    faults.fail("realtime.close", times=1)
    call.session.update_agent(Clerk(faults, "b"))
    await reached(faults, "realtime.close")
    await call.assert_closed_or_rescued()
    assert (call.hooks("a"), call.hooks("b")) == ((1, 1), (0, 0))


@regression
@with_and_without_rescue
@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs Task.cancelling()")
async def test_an_on_exit_that_awaits_a_cancelled_task_is_not_run_again(faults, rescue):
    call = await Call(faults, rescue=rescue).start(Clerk(faults, "a"))
    faults.call("a.on_exit", await_cancelled_task)
    call.session.update_agent(Clerk(faults, "b"))
    await call.assert_closed_or_rescued()
    assert (call.hooks("a"), call.hooks("b")) == ((1, 1), (0, 0))


@regression
async def test_the_application_has_a_moment_to_choose_another_agent(faults):
    call = await Call(faults).start(Clerk(faults, "a"))
    call.session.update_agent(broken(faults))
    await settle(0.9)
    call.session.update_agent(Clerk(faults, "c"))
    await settle(30)
    assert (call.recoverable, call.hooks("a"), call.hooks("c")) == ([False], (1, 1), (1, 0))
    await call.assert_goes_on()


@regression
async def test_a_handler_whose_own_agent_cannot_start_does_not_loop(faults):
    call = await Call(faults).start(Clerk(faults, "a"))
    spares = [broken(faults) for _ in range(10)]
    call.session.on("error", lambda _: call.session.update_agent(spares.pop()))
    call.session.update_agent(broken(faults))
    await settle(3)
    assert (call.recoverable, call.close_reasons) == ([False] * 3, ERROR)
    await call.assert_ends_cleanly()


@regression
async def test_a_handoff_queued_behind_a_failed_one_happens(faults):
    call = await Call(faults).start(Clerk(faults, "a"))
    call.session.update_agent(broken(faults))
    call.session.update_agent(last := Clerk(faults, "c"))
    await settle(30)
    assert (call.recoverable, call.session.current_agent) == ([True], last)
    assert (call.hooks("a"), call.hooks("c")) == ((1, 1), (1, 0))
    await call.assert_goes_on()


@regression(until="1.6.7")
async def test_an_error_in_on_enter_does_not_fail_the_next_handoff(faults):
    call = await Call(faults).start(Clerk(faults, "a"))
    faults.fail("b.on_enter")
    for name in "bc":
        call.session.update_agent(Clerk(faults, name))
        await settle()
    assert (call.hooks("c"), call.errors) == ((1, 0), [])
    await call.assert_goes_on()


async def test_a_first_agent_that_fails_to_start_still_raises_from_start(faults):
    call = Call(faults)
    with pytest.raises(ValueError, match="duplicate"):
        await call.start(Clerk(faults, "a", tools=clash()))
    assert call.errors == []


async def test_a_hang_up_during_a_failing_handoff_is_no_error(faults):
    call = await Call(faults).start(Clerk(faults, "a"))
    faults.delay("toolset.setup", 3)
    call.session.update_agent(broken(faults))
    await reached(faults, "toolset.setup")
    await call.assert_ends_cleanly()
    assert (call.hooks("a"), call.errors) == ((1, 1), [])


@regression
async def test_the_event_names_the_exceptions_type_and_not_its_text(faults):
    """Upstream sends `str(event.error)` to the room."""

    class Leaky(fakes.TTS):
        def prewarm(self):
            raise error

    error = ConnectionError("postgres://app:hunter2@db")
    call = await Call(faults).start(Clerk(faults, "a"))
    call.session.update_agent(Clerk(faults, "b", tts=Leaky(faults)))
    await settle(3)

    assert [event.error.error for event in call.errors] == [error]
    [event] = call.errors
    assert "ConnectionError" in str(event.error)
    assert "hunter2" not in f"{event.error} {event!r} {event.model_dump_json()}"


@regression
@pytest.mark.parametrize("seed", range(12))
async def test_any_run_of_handoffs_ends_with_a_working_agent_or_a_close(faults, seed):
    chance = random.Random(seed)
    call = await Call(faults, realtime=seed % 3 == 0).start(Clerk(faults, "0"))
    kinds = chance.sample([True, True, False, False, False], 5)
    for name, is_broken in enumerate(kinds, 1):
        faults.delay(f"{name}.on_exit", chance.choice([0, 1]))
        faults.delay(f"tools{name}.setup", chance.choice([0, 1]))
        tools = [fakes.Toolset(faults, name=f"tools{name}"), *(clash() if is_broken else ())]
        call.session.update_agent(Clerk(faults, str(name), tools=tools))
        if pause := chance.choice([0, 0.4, 0.8]):
            await settle(pause)
    await settle(30)

    assert (len(call.errors), call.close_reasons) == (2, ERROR if kinds[-1] else [])
    await (call.assert_ends_cleanly() if kinds[-1] else call.assert_goes_on())
    working = [name for name, is_broken in enumerate([False, *kinds]) if not is_broken]
    assert {call.hooks(name) for name in working} == {(1, 1)}


# AgentTask


@regression
@pytest.mark.parametrize("realtime", [False, True])
async def test_a_task_that_cannot_start_raises_in_its_tool_and_the_model_replies(faults, realtime):
    call = Call(faults, [fakes.ToolCall("errand"), "That failed."], realtime=realtime)
    await call.start(Clerk(faults, "a", tools=[awaiting(task := broken(faults, Errand))]))
    await call.say("go on")

    assert said(call.session.history) == ["go on", "That failed."]
    assert [output.is_error for output in outputs(call.session.history)] == [True]
    assert [(event.source, event.error.recoverable) for event in call.errors] == [(task, True)]
    assert (call.hooks("a"), call.hooks("b")) == ((1, 0), (0, 0))
    await call.assert_goes_on()


@regression
async def test_a_task_that_is_refused_leaves_its_parent_as_the_current_agent(faults):
    call = Call(faults, [fakes.ToolCall("errand")])
    await call.start(parent := Clerk(faults, "a", tools=[awaiting(refused(faults, Errand))]))
    await call.say("go on")
    assert (call.recoverable, call.session.current_agent) == ([True], parent)
    await call.assert_goes_on()


async def uncaught(faults, pin):
    await pin


async def with_a_slow_clean_up(faults, pin):
    try:
        await pin
    finally:
        await settle(8)


async def as_another_error(faults, pin):
    try:
        await pin
    except ValueError:
        raise PermissionError from None


async def through_a_task_that_passes_it_on(faults, pin):
    class Checks(Errand):
        async def on_enter(self):
            try:
                self.complete(await pin)
            except ValueError:
                self.complete(ToolError("the checks failed"))

    await Checks(faults, "checks")


async def through_a_task_that_it_ends(faults, pin):
    faults.call("checks.on_enter", lambda: pin)
    await Errand(faults, "checks")


@regression
@pytest.mark.parametrize("after_handoff", [False, True])
@pytest.mark.parametrize("cannot_start", [broken, refused])
@pytest.mark.parametrize(
    "asks",
    [
        uncaught,
        with_a_slow_clean_up,
        as_another_error,
        through_a_task_that_passes_it_on,
        through_a_task_that_it_ends,
    ],
)
async def test_a_pin_task_that_cannot_start_lets_no_money_move(
    faults, asks, cannot_start, after_handoff
):
    call = Call(faults, [fakes.ToolCall("pay")])
    pin = cannot_start(faults, Errand, "pin")
    faults.call("bank.on_enter", lambda: asks(faults, pin))
    bank = Clerk(faults, "bank", tools=[tool("pay", lambda: faults.at("pay"))])
    microphone = call.session.input.audio
    await call.session.start(Clerk(faults, "a") if after_handoff else bank)
    if after_handoff:
        call.session.update_agent(bank)
    await reached(faults, "bank.on_enter")
    await settle(0.1)
    microphone.say("send it all")
    await settle(3)
    with contextlib.suppress(RuntimeError):
        call.session.generate_reply(user_input="send it all")
    await settle(30)

    assert (faults.visits("pay"), call.close_reasons) == (0, ERROR)
    assert (call.errors[-1].source, call.recoverable[-1]) == (pin, False)
    await call.assert_ends_cleanly()
    assert call.hooks("bank") == (1, 1)


@pytest.mark.parametrize("asked_by", ["the hook's finally", "on_exit", "a timer"])
async def test_nor_does_a_reply_that_the_application_asks_for(faults, asked_by):
    async def reply():
        await faults.at("reply")
        with contextlib.suppress(RuntimeError):
            await call.session.generate_reply(instructions="Say something.")

    async def ask():
        try:
            await broken(faults, Errand)
        finally:
            await (reply() if asked_by == "the hook's finally" else settle(8))

    call = Call(faults, [fakes.ToolCall("pay")])
    faults.call("bank.on_enter", ask)
    faults.call("bank.on_exit", reply, times=int(asked_by == "on_exit"))
    await call.start(Clerk(faults, "bank", tools=[tool("pay", lambda: faults.at("pay"))]))
    if asked_by == "a timer":
        await reply()
    await settle(30)
    await call.session.aclose()
    assert (faults.visits("reply"), faults.visits("pay")) == (1, 0)


@pytest.mark.parametrize("fails", ["a task", "a task, with a slow clean-up", "a refused handoff"])
async def test_a_secret_meant_for_the_next_agent_is_not_stored_while_the_session_closes(
    faults, fails
):
    """In a close, upstream adds each turn to the history, past `on_user_turn_completed`."""

    async def ask():
        await settle(0.1)  # until start() has returned
        if fails == "a refused handoff":
            call.session.update_agent(refused(faults))
        else:
            await (uncaught if fails == "a task" else with_a_slow_clean_up)(faults, pin)

    call, pin = Call(faults), broken(faults, Errand)
    microphone, heard = call.session.input.audio, events(call.session, "user_input_transcribed")
    faults.call("a.on_enter", ask)
    faults.delay("a.on_exit", 10)
    await call.start(Clerk(faults, "a"))
    for _ in range(8):
        microphone.say("1234")
        await settle(2)
    await settle(10)
    assert said(call.session.history) == []
    assert heard == [] or fails == "a refused handoff"  # which stock transcribes too


@regression
async def test_a_handler_can_hand_off_when_a_task_has_ended_a_hook(faults):
    faults.call("a.on_enter", lambda: broken(faults, Errand))
    call = await Call(faults, rescue=True).start(Clerk(faults, "a"))
    await call.assert_closed_or_rescued()
    assert call.hooks("a") == (1, 1)


@regression
async def test_a_hook_that_catches_the_error_can_speak_and_the_call_goes_on(faults):
    async def survey():
        try:
            await broken(faults, Errand)
        except ValueError:
            await call.session.say("No survey today.")

    faults.call("a.on_enter", survey)
    call = Call(faults)
    await call.start(Clerk(faults, "a"))
    await settle(30)
    assert (said(call.session.history), call.recoverable) == (["No survey today."], [True])
    await call.assert_goes_on()


async def test_a_hook_that_catches_the_error_can_await_another_task(faults):
    async def verify():
        try:
            await broken(faults, Errand)
        except ValueError:
            await keypad
        raise KeyError("a later bug, which ends no call")

    keypad = Errand(faults, "keypad")
    faults.call("a.on_enter", verify)
    call = await Call(faults).start(Clerk(faults, "a"))
    await reached(faults, "keypad.on_enter")
    await assert_answers(call.session)
    keypad.complete(None)
    await settle(30)
    assert (call.session.current_agent.name, all(call.recoverable)) == ("a", True)
    await call.assert_goes_on()


async def test_a_task_that_started_and_then_failed_ends_no_call(faults):
    faults.call("a.on_enter", lambda: task)
    task = Errand(faults, "task")
    call = await Call(faults).start(Clerk(faults, "a"))
    task.complete(ToolError("the caller would rather not say"))
    await settle(30)
    assert call.errors == []
    await call.assert_goes_on()


async def fail_on_the_way_back(faults, point, *, rescue=False, around=awaiting):
    task = Errand(faults, "task", llm=fakes.RealtimeModel(faults))
    model = fakes.RealtimeModel(faults, [fakes.ToolCall("errand")])
    call = Call(faults, rescue=rescue)
    await call.start(Clerk(faults, "a", llm=model, tools=[around(task)]))
    await call.say("go on")
    visits = faults.visits(point)
    faults.fail(point, times=1)
    task.complete("the result")
    await reached(faults, point, visits + 1)
    return call


@regression
@with_and_without_rescue
@pytest.mark.parametrize("point", ["realtime.open", "realtime.close"])
async def test_a_parent_that_cannot_come_back_leaves_no_dead_call(faults, point, rescue):
    call = await fail_on_the_way_back(faults, point, rescue=rescue)
    await call.assert_closed_or_rescued()
    assert (max(call.hooks("a")), call.hooks("task")) == (1, (1, 1))


async def test_a_slow_tool_that_catches_the_error_can_hand_off_instead(faults):
    def rescuing(task):
        async def run():
            try:
                await task
            except Exception:
                await settle(10)
                call.session.update_agent(Clerk(faults, "b"))

        return tool("errand", run)

    call = await fail_on_the_way_back(faults, "realtime.open", around=rescuing)
    await settle(30)
    assert call.hooks("b") == (1, 0)
    await call.assert_goes_on()


async def test_or_await_another_task_after_which_the_parent_does_come_back(faults):
    def retrying(task):
        async def run():
            with contextlib.suppress(Exception):
                await task
            return await second

        return tool("errand", run)

    second = Errand(faults, "second")
    call = await fail_on_the_way_back(faults, "realtime.open", around=retrying)
    await reached(faults, "second.on_enter")
    second.complete("the result")
    await settle(30)
    await call.assert_goes_on()
