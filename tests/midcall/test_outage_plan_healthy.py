"""Programs that work on stock, and that an outage plan could take for an outage or repeat."""

import asyncio
import contextlib
from unittest.mock import patch

import pytest
from livekit.agents import Agent, APIStatusError, StopResponse
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall

from livekit_hardened import OutagePlan, call_report, set_outage_plan
from midcall.plan_rig import PLAN, planned, steps
from midcall.stall_rig import Clerk, PausingOutput, words
from midcall.turns import tool
from support import events, settle

REFUSED = APIStatusError("too many requests", status_code=429, retryable=False)


async def refuse_slowly():
    await settle(0.5)
    raise REFUSED


class Payer(Clerk):
    async def llm_node(self, *args):
        await self.faults.at("llm_node")
        async for chunk in Agent.default.llm_node(self, *args):
            yield chunk


class Graph(fakes.LLM):
    """Not known to be repeatable, so it may run tools of its own."""


@pytest.mark.parametrize("slow", ["turn", "clerk.on_exit", "llm_node", "llm.request"])
async def test_slow_work_outside_a_tool_is_no_outage(faults, slow):
    replies = [ToolCall("transfer") if "on_exit" in slow else "Paid."]
    call = await planned(faults, agent=Payer(faults), llm=Graph(faults, replies))
    faults.delay(slow, 40, times=1)
    await call.say()
    assert (set(steps(call)), call.closes) == ({"hold"}, [])
    assert call.replies == ["Hello." if "on_exit" in slow else "Paid."]
    await call.end()


async def test_a_hook_that_never_ends_is_given_up_in_the_end(faults):
    call = await planned(faults)
    faults.hang("turn")
    await call.say(wait=140)
    assert "apology" not in steps(call)
    await settle(10)
    assert steps(call)[-1] == "apology"
    await call.end()


async def test_an_unknown_model_that_keeps_timing_out_is_an_outage(faults):
    async def time_out():
        await asyncio.sleep(10)
        raise APIStatusError("timed out", status_code=504)

    call = await planned(faults, llm=Graph(faults))
    faults.call("llm.request", time_out)
    await call.say(wait=38)
    assert steps(call)[-1] == "apology"


async def test_the_applications_llm_node_is_not_run_twice(faults):
    by_default = {"preemptive_generation": {"enabled": True}}
    call = await planned(faults, agent=Payer(faults), turn_handling=by_default)
    faults.fail("llm.request", REFUSED, times=1)
    call.session.generate_reply(user_input="Pay.")
    await settle(8)
    assert (faults.visits("llm_node"), steps(call)) == (1, ["hold"])
    await call.end()


async def test_a_reply_that_a_node_has_refused_is_not_asked_for_again(faults):
    class Censor(Clerk):
        async def tts_node(self, text, model_settings):
            raise PermissionError

    call = await planned(faults, agent=Censor(faults))
    await call.say(wait=8)
    assert (faults.visits("llm.request"), steps(call)) == (1, ["hold"])
    await call.end()


async def test_stop_response_from_a_node_is_meant(faults):
    call = await planned(faults, agent=Payer(faults))
    faults.fail("llm_node", StopResponse())
    await call.say()
    assert (faults.visits("llm_node"), steps(call), call.stalls) == (1, [], [])
    await call.end()


@pytest.mark.parametrize("reply", [["", ""], [ToolCall("look_up"), ""]], ids=["on hold", "menu"])
async def test_a_model_that_is_told_to_stay_silent_is_not_hung_up_on(faults, reply):
    call = await planned(faults, reply * 3)
    for _ in range(3):
        await call.say("your call matters to us", wait=40)
    assert (set(steps(call)) - {"retry"}, call.closes) == (set(), [])
    await call.end()


@pytest.mark.parametrize("speaker", [fakes.AudioOutput, PausingOutput])
async def test_long_hold_music_gives_way_to_the_reply(faults, speaker):
    plan = OutagePlan(hold=words(28))
    call = await planned(faults, ["Your table is booked."], plan, speaker=speaker)
    faults.delay("turn", 5)
    await call.say(wait=10)
    assert (steps(call), call.replies, call.stalls) == (["hold"], ["Your table is booked."], [])
    await call.end()


async def test_a_phones_report_that_the_music_has_stopped_does_not_end_the_reply(faults):
    class Phone(fakes.AudioOutput):
        """Its reports take a round trip."""

        def _end(self, interrupted):
            later = asyncio.get_running_loop().call_later
            with patch.object(self, "on_playback_finished") as held:
                super()._end(interrupted)
            later(0.4, lambda: self.on_playback_finished(**held.call_args.kwargs))

    call = await planned(faults, [words(10)], OutagePlan(hold=words(28)), speaker=Phone)
    faults.delay("turn", 5)
    await call.say(wait=13)
    assert (steps(call), call.session.agent_state) == (["hold"], "speaking")
    await call.end()


@pytest.mark.parametrize("why", ["the music has no words", "a second stream is refused"])
async def test_a_test_of_the_stt_that_proves_nothing_ends_no_call(faults, why):
    is_music = "music" in why
    plan = OutagePlan(hold=[fakes.audio.tone()]) if is_music else PLAN
    call = await planned(faults, plan=plan)
    if not is_music:
        faults.fail("stt.connect", REFUSED)
    for _ in range(4):
        await call.hum(2)
        await settle(15)
    assert (steps(call), call.closes) == ([], [])
    assert is_music or not faults.unvisited
    await call.end()


@pytest.mark.parametrize("use", [call_report, lambda agent: set_outage_plan(agent, PLAN)])
def test_an_agent_is_not_taken_for_its_session(use):
    with pytest.raises(TypeError, match="AgentSession, not Agent"):
        use(Agent(instructions=""))


async def test_the_second_try_gives_way_to_the_applications_own(faults):
    def ask_again(_):
        faults.delay("llm.request", 1.5)
        asyncio.get_running_loop().call_later(1, call.session.generate_reply)

    call = await planned(faults, [ToolCall("take_note")] * 3)
    call.session.on("error", ask_again)
    faults.fail("llm.request", REFUSED, times=1)
    await call.say(wait=15)
    assert (steps(call), faults.visits("tool")) == (["retry"], 1)
    await call.end()


async def test_a_second_try_that_only_runs_a_tool_has_answered(faults):
    call = await planned(faults, [ToolCall("take_note")] * 2)
    faults.fail("llm.request", REFUSED, times=1)
    await call.say()
    assert (steps(call), faults.visits("tool"), call.closes) == (["retry"], 1, [])
    await call.end()


@pytest.mark.parametrize("held_back", ["tools", "instructions", "history", "own context"])
async def test_what_was_held_back_from_a_reply_is_not_in_its_second_try(faults, held_back):
    call = await planned(faults, agent=Agent(instructions=""))
    agent, chat, requests = call.session.current_agent, call.session.llm.chat, []

    def noting(*, chat_ctx, tools, **options):
        requests.append([*(tool.id for tool in tools), *words_in(chat_ctx)])
        return chat(chat_ctx=chat_ctx, tools=tools, **options)

    def words_in(context):
        return [message.text_content for message in context.messages()]

    call.session.llm.chat, context = noting, agent.chat_ctx.copy()
    faults.call("llm.request", refuse_slowly, times=1)
    options = {"chat_ctx": context} if held_back == "own context" else {}
    call.session.generate_reply(instructions="Read the order back.", **options)
    await faults.reached("llm.request")
    context.add_message(role="user", content="secret")
    if held_back == "tools":
        await agent.update_tools([tool("secret")])
    elif held_back == "instructions":
        await agent.update_instructions("secret")
    elif held_back == "history":
        await agent.update_chat_ctx(context)
    await settle(3)
    assert requests
    assert "secret" not in str(requests)
    await call.end()


@pytest.mark.parametrize("told_by", ["await", "callback"])
async def test_a_reply_whose_end_lifts_a_gate_gets_no_second_try(faults, told_by):
    call = await planned(faults, [ToolCall("look_up")])
    faults.call("llm.request", refuse_slowly, times=1)
    created, lifted = events(call.session, "speech_created"), asyncio.Event()
    call.session.input.audio.say("A dry run.")
    await faults.reached("llm.request")
    if told_by == "await":
        with contextlib.suppress(APIStatusError):
            await created[0].speech_handle
    else:
        created[0].speech_handle.add_done_callback(lambda _: lifted.set())
        await lifted.wait()
    await settle(3)
    assert (faults.visits("llm.request"), faults.visits("tool")) == (1, 0)
    await call.end()


async def test_nor_does_one_that_the_application_asked_for_and_that_could_run_a_tool(faults):
    call = await planned(faults, [ToolCall("look_up")])
    faults.call("llm.request", refuse_slowly, times=1)
    call.session.generate_reply(instructions="A dry run.")
    await settle(8)
    assert (faults.visits("llm.request"), faults.visits("tool")) == (1, 0)
    await call.end()


@pytest.mark.parametrize("node", ["tts_node", "transcription_node"])
async def test_nor_one_that_passes_a_node_whose_mask_may_have_been_lifted(faults, node):
    def mask(self, *args):
        return getattr(Agent.default, node)(self, *args)

    call = await planned(faults, agent=type("Masked", (Agent,), {node: mask})(instructions=""))
    faults.call("llm.request", refuse_slowly, times=1)
    await call.say()
    await settle(8)
    assert (faults.visits("llm.request"), "retry" in steps(call)) == (1, False)
    await call.end()


@pytest.mark.parametrize("is_down", [False, True])
async def test_one_failed_greeting_is_no_outage_until_the_caller_goes_unanswered(faults, is_down):
    async def greet(session):
        with contextlib.suppress(APIStatusError):
            await session.generate_reply()

    faults.call("llm.request", refuse_slowly, times=None if is_down else 1)
    call = await planned(faults, agent=Clerk(faults, greeting=greet))
    await call.stay_quiet(60)
    assert (faults.visits("llm.request"), call.closes, set(steps(call))) == (1, [], {"hold"})
    await call.say()
    await call.stay_quiet(40)
    assert ("apology" in steps(call), len(call.closes)) == (is_down, is_down)
    await call.end()
