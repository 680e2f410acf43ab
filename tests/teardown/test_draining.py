"""The speech that `shutdown(drain=True)` waits for is whole, at the default budgets."""

import asyncio

import pytest
from livekit.agents import Agent, llm, utils
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall, offline_session

from livekit_hardened import TeardownBudget, close_report, set_teardown_budget
from support import ends_within, now, our_logs, reached, settle
from teardown.contract import assert_nothing_left, closes_in_time, hang_up
from teardown.sites import Caller, Phone, calls


def words(seconds):
    return " ".join(["word"] * int(seconds * 10))


async def assert_drains_whole(session, text, *, takes):
    began = now()
    await closes_in_time(session, drain=True, work=True)
    last = [item for item in session.history.items if item.type == "message"][-1]
    assert (last.text_content.strip(), last.interrupted) == (text, False)
    assert now() - began > takes - 0.01
    assert not close_report(session).degraded


@pytest.mark.parametrize("seconds", [30, 110])
async def test_a_long_goodbye(faults, seconds, caplog):
    phone = Phone(faults)
    await phone.start()
    phone.session.say(words(seconds))
    await assert_drains_whole(phone.session, words(seconds), takes=seconds)
    assert (our_logs(caplog), close_report(phone.session).slow) == ([], False)


@pytest.mark.parametrize("pause", [0.5, 15])
async def test_a_text_reply_that_streams_for_a_long_time(faults, pause):
    text = " ".join(["word"] * int(45 / pause))
    session = offline_session(faults, [text])
    session.output.set_audio_enabled(False)
    await session.start(Agent(instructions=""))
    faults.delay("llm.chunk", pause)
    session.generate_reply(user_input="Go on.")
    await assert_drains_whole(session, text, takes=30)


async def test_a_reminder_while_the_phone_rings(faults):
    phone = Phone(faults)
    await phone.start()
    faults.delay("audio_output.frame", 25, times=1)  # as the room's output waits for a listener
    phone.session.say("Your appointment is tomorrow.")
    await assert_drains_whole(phone.session, "Your appointment is tomorrow.", takes=25)


async def test_a_reminder_that_waits_for_the_caller_to_stop_talking(faults):
    phone = Phone(faults)
    await phone.start()
    quiet = phone.session._activity._user_silence_event
    quiet.clear()
    asyncio.get_running_loop().call_later(25, quiet.set)
    phone.session.say("Your appointment is tomorrow.")
    await assert_drains_whole(phone.session, "Your appointment is tomorrow.", takes=25)


async def test_the_receipt_of_a_slow_payment(faults):
    phone = Phone(faults)
    await phone.start()
    faults.delay("agent.tool", 25)
    phone.script += [ToolCall("pay"), "That is paid."]

    @llm.function_tool
    async def pay():
        """Take the payment."""
        await faults.at("agent.tool")
        return "Paid."

    await phone.agent.update_tools([pay])
    phone.session.generate_reply(user_input="Pay.")
    await reached(faults, "agent.tool")
    await assert_drains_whole(phone.session, "That is paid.", takes=25)


@pytest.mark.parametrize("adapted", [False, True])
async def test_a_model_of_the_applications_own_that_is_silent_while_it_works(faults, adapted):
    class Graph(fakes.LLM):
        """It might be taking a payment."""

    model = Graph(faults, ["That is paid."])
    model = llm.FallbackAdapter([model], attempt_timeout=100) if adapted else model
    session = offline_session(faults, llm=model)
    await session.start(Agent(instructions=""))
    faults.delay("llm.request", 40)
    session.generate_reply(user_input="Pay.")
    await assert_drains_whole(session, "That is paid.", takes=40)


async def test_a_goodbye_from_on_exit_leaves_the_budget_for_the_rest(faults):
    phone = Phone(faults)
    faults.call("agent.on_exit", lambda: phone.session.say(words(40)).wait_for_playout())
    faults.delay("stt.close", 15)
    await phone.start()
    await hang_up(phone.session, drain=True)
    assert not close_report(phone.session).degraded


async def test_a_handoff_that_a_slow_tool_asks_for_starts_no_agent(faults):
    phone = Phone(faults)
    await phone.start()

    async def hand_off():
        await settle(21)
        phone.session.update_agent(Caller(faults, "next"))

    faults.call("agent.tool", hand_off)
    await calls("look_up")(phone)
    await reached(faults, "agent.tool")
    await closes_in_time(phone.session, drain=True, work=True)
    await assert_nothing_left(phone)
    assert faults.visits("next.on_enter") == 0


@pytest.mark.regression
@pytest.mark.parametrize(("budget", "seconds"), [(TeardownBudget(), 120), (TeardownBudget(8), 68)])
async def test_an_endless_goodbye_is_cut_and_reaches_the_transcript(faults, budget, seconds):
    phone = Phone(faults)
    await phone.start()
    set_teardown_budget(phone.session, budget)
    speaker = phone.session.output.audio
    phone.session.say(words(200), allow_interruptions=False)
    await ends_within(seconds + 5.5, hang_up(phone.session, drain=True))
    assert speaker.played == pytest.approx(seconds, abs=0.5)
    assert phone.session.history.items[-1].text_content.startswith("word word")
    await assert_nothing_left(phone)


@pytest.mark.regression
async def test_a_voice_that_has_stalled_earns_no_time(faults):
    phone = Phone(faults)
    await phone.start()
    faults.hang("tts.disconnect")
    phone.session.say(words(3))
    await closes_in_time(phone.session, drain=True, playing=3)
    assert close_report(phone.session).forced


@pytest.mark.regression
async def test_an_output_that_has_stalled_earns_no_time(faults):
    phone = Phone(faults)
    await phone.start()
    phone.session.say(words(3))
    await reached(faults, "audio_output.frame", times=2)
    faults.hang("audio_output.frame")
    await closes_in_time(phone.session, drain=True, playing=3)
    assert close_report(phone.session).forced


async def test_the_receipt_of_a_payment_that_blocks_the_loop(faults):
    @llm.function_tool
    async def pay():
        """Take the payment with a client that is not async."""
        await faults.at("bank")
        await settle()
        asyncio.get_running_loop()._clock.now += 25
        return "Paid."

    session = offline_session(faults, [ToolCall("pay"), "That is paid."])
    await session.start(Agent(instructions="", tools=[pay]))
    session.generate_reply(user_input="Pay.")
    await reached(faults, "bank")
    await assert_drains_whole(session, "That is paid.", takes=25)


@pytest.mark.parametrize("source", ["llm_node", "say"])
async def test_text_that_the_application_sends_through_a_channel(faults, source):
    text, agent, session = utils.aio.Chan(), Agent(instructions=""), offline_session(faults)

    async def pay():
        text.send_nowait("One moment. ")
        text.send_nowait(await asyncio.sleep(40, "That is paid."))
        text.close()

    agent.llm_node = lambda *_: text
    await session.start(agent)
    paying = asyncio.create_task(pay())
    session.say(text) if source == "say" else session.generate_reply()
    await assert_drains_whole(session, "One moment. That is paid.", takes=40)
    await paying


async def test_a_reply_that_on_exit_asks_of_the_applications_own_model(faults):
    class Graph(fakes.LLM):
        """It might be taking a payment."""

    session = offline_session(faults, llm=Graph(faults, ["That is paid."]))
    faults.call("agent.on_exit", lambda: session.generate_reply().wait_for_playout())
    faults.delay("llm.request", 40)
    await session.start(Caller(faults))
    await closes_in_time(session, work=True)
    assert session.history.items[-1].text_content.strip() == "That is paid."
