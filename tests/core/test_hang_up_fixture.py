"""The fixture must fail, and say why, for each way that an agent can close badly."""

import asyncio

import pytest
from livekit.agents import Agent, function_tool
from livekit.plugins.faults import LLM, Faults

from receptionist import Receptionist


class Forgetful(Receptionist):
    async def on_exit(self):
        pass


class Stuck(Agent):
    def __init__(self, **options):
        super().__init__(instructions="", **options)

    async def on_user_turn_completed(self, turn_ctx, new_message):
        await asyncio.Event().wait()

    @function_tool
    async def query(self):
        """Query the database."""
        await asyncio.Event().wait()


def test_a_leaked_task_is_named_with_its_line(hang_up):
    line = Receptionist.ping_the_diary.__code__.co_firstlineno + 2
    leak = rf"leaked task Receptionist.ping_the_diary, waiting at .*receptionist.py:{line} "
    with pytest.raises(AssertionError, match=leak):
        hang_up.during_reply(Forgetful)


def test_a_stuck_tool_prints_the_report(hang_up):
    with pytest.raises(AssertionError, match=r"tool 'query': cancelled .*test_hang_up_fixture.py"):
        hang_up.during_tool(Stuck, "query")


def test_a_forced_close_can_be_allowed(hang_up):
    hang_up.allow_forced = True
    assert hang_up.during_hook(Stuck, "on_user_turn_completed").forced


def test_a_failing_hook_is_never_allowed(hang_up):
    class Failing(Stuck):
        async def on_exit(self):
            raise KeyError

    hang_up.allow_forced = True
    with pytest.raises(AssertionError, match=r"Failing.on_exit: failed \(KeyError\)"):
        hang_up.during_hook(Failing, "on_exit")


def test_a_moment_that_never_comes_fails(hang_up):
    with pytest.raises(AssertionError, match="never reached tool 'qeury'"):
        hang_up.during_tool(Stuck, "qeury")
    with pytest.raises(ValueError, match="on_enter"):
        hang_up.during_hook(Stuck, "on_entry")


def test_an_agents_own_models_are_not_used(hang_up):
    online = Faults()
    hang_up.during_reply(Stuck(llm=LLM(online)), userdata={})
    assert (online.visits("llm.open"), hang_up.faults.visits("llm.open")) == (0, 1)


class Booking(Receptionist):
    @function_tool
    async def cancel(self, day: str = "today"):
        """Cancel a booking."""
        self.bookings.remove(day)
        await asyncio.sleep(1)

    @function_tool
    async def hours(self):
        """Give the opening hours."""
        return "Until ten."


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [
        ("book", {"dya": "Monday"}, "tool 'book' has no argument 'dya'"),
        ("book", {}, "tool 'book' refused its arguments"),
        ("cancel", {"dya": "Monday"}, "tool 'cancel' has no argument 'dya'"),
        ("cancel", {}, r"raised ValueError.* before its first wait, at .*fixture.py:\d+ in cancel"),
    ],
)
def test_a_tool_that_never_got_to_work_fails(hang_up, tool, arguments, cause):
    with pytest.raises(AssertionError, match=cause):
        hang_up.during_tool(Booking, tool, arguments)


def test_a_tool_that_has_no_need_to_wait_passes(hang_up):
    assert hang_up.during_tool(Booking, "hours").complete


@pytest.mark.parametrize("hook", ["on_enter", "on_user_turn_completed"])
def test_a_hook_that_raised_before_its_first_wait_fails(hang_up, hook):
    async def fail(*_, **__):
        raise KeyError

    with pytest.raises(AssertionError, match=rf"Failing.{hook} raised KeyError.. before its first"):
        hang_up.during_hook(type("Failing", (Stuck,), {hook: fail}), hook)


def test_a_scripted_point_must_be_visited(hang_up):
    hang_up.faults.hang("stt.clsoe")
    with pytest.raises(AssertionError, match=r"'stt.clsoe' was never .* did you mean 'stt.close'"):
        hang_up.during_reply(Receptionist)
    hang_up.faults.delay("stt.close", 1)
    assert hang_up.during_reply(Receptionist).complete
