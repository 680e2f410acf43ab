"""A fix that harms a healthy call is worse than the bug. All at the default budgets."""

import asyncio
import contextvars

import pytest
from livekit.agents import Agent, llm, stt
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall, offline_session

from livekit_hardened import close_report
from support import ends_within, events, now, our_logs, reached, settle
from teardown.contract import BOUND, closes_in_time
from teardown.sites import Caller, Phone


def words(seconds):
    return " ".join(["word"] * int(seconds * 10))


def said(session):
    return [item.text_content for item in session.history.items if item.type == "message"]


@pytest.mark.parametrize("point", ["agent.on_exit", "agent.tool", "agent_tools.close", "stt.close"])
async def test_fifteen_seconds_of_work_finishes(faults, point, caplog):
    phone, finished = Phone(faults), []

    async def work():
        await settle(15)
        finished.append(len(phone.closes))

    faults.call(point, work)
    await phone.start()
    await phone.reply(ToolCall("look_up"))
    await reached(faults, "agent.tool")
    await closes_in_time(phone.session)
    assert finished == [0]
    assert our_logs(caplog) == []


async def test_a_forced_close_keeps_the_callers_last_words(faults):
    class Interim(Caller):
        async def stt_node(self, audio, model_settings):
            data = stt.SpeechData(language="en", text="one more thing")
            yield stt.SpeechEvent(stt.SpeechEventType.INTERIM_TRANSCRIPT, alternatives=[data])
            await asyncio.Event().wait()

    transcripts = []
    for hang in (False, True):
        phone = Phone(faults, agent=Interim)
        await phone.start()
        if hang:
            faults.hang("agent.on_exit")
        await closes_in_time(phone.session, work=hang)
        transcripts.append(said(phone.session))
    assert set(transcripts[0]) <= set(transcripts[1])  # old releases drop them in any close


@pytest.mark.parametrize("started_in", ["on_enter", "tool", "on_exit", "handler", "toolset"])
@pytest.mark.parametrize("forced", [False, True])
async def test_the_applications_tasks_survive(faults, started_in, forced):
    phone, tasks = Phone(faults), []
    summariser = fakes.LLM(faults, ["A fine call."], name="summariser")
    faults.delay("summariser.request", 200)

    def save(*_):
        # The stream is opened in the session's task, and only read in the application's.
        stream = summariser.chat(chat_ctx=llm.ChatContext.empty())
        tasks.append(asyncio.create_task(stream.collect()))

    async def hook():
        save()

    if started_in == "handler":
        phone.session.once("user_input_transcribed", save)
    else:
        point = "agent_tools.close" if started_in == "toolset" else f"agent.{started_in}"
        faults.call(point, hook)
    if forced:
        faults.swallow_cancellation("session_tools.close")
    phone.script.append(ToolCall("look_up"))
    await phone.start()
    await phone.speak()
    await reached(faults, "agent.tool")
    await closes_in_time(phone.session, work=forced)
    assert close_report(phone.session).forced == forced
    assert (await tasks[0]).text == "A fine call."


async def test_an_applications_task_survives_the_hook_that_awaits_it(faults):
    phone = Phone(faults)
    await phone.start()
    save = asyncio.create_task(asyncio.sleep(200, "saved"))
    faults.call("agent.on_exit", lambda: save)
    await closes_in_time(phone.session, work=True)
    assert await save == "saved"


async def test_a_cancelled_tool_has_time_for_its_finally_block(faults, either_budget):
    phone, rolled_back = Phone(faults), []

    async def transaction():
        try:
            await asyncio.Event().wait()
        finally:
            await settle(1)
            rolled_back.append(True)

    faults.call("agent.tool", transaction)
    await phone.start()
    await phone.reply(ToolCall("look_up"))
    await reached(faults, "agent.tool")
    await closes_in_time(phone.session, work=True)
    assert rolled_back == [True]


@pytest.mark.parametrize("started_by_a_tool", [False, True])
async def test_a_second_session_on_the_same_providers_keeps_talking(
    faults, started_by_a_tool, drain_given
):
    phone = Phone(faults)
    first = phone.session
    second = offline_session(faults, stt=first.stt, vad=first.vad, llm=first.llm, tts=first.tts)
    closes = events(second, "close")

    async def talk():
        await second.start(Agent(instructions=""))
        await second.say(words(60))

    faults.call("agent.tool", talk if started_by_a_tool else asyncio.Event().wait)
    await phone.start()
    await phone.reply(ToolCall("look_up"))
    await reached(faults, "agent.tool")
    talking = None if started_by_a_tool else asyncio.create_task(talk())
    await closes_in_time(first)
    assert close_report(first).forced

    await settle(60)
    assert second.output.audio.played == pytest.approx(60, abs=0.1)
    second.input.audio.say("still there?")
    await settle(10)
    assert said(second)[-2] == "still there?"
    assert closes == []
    assert talking is None or talking.done()
    await second.aclose()
    assert faults.still_open == []


async def test_a_toolset_that_keeps_its_child_open_is_obeyed(faults):
    class Borrowing(llm.Toolset):
        async def aclose(self):
            pass

    tools = [Borrowing(id="borrowing", tools=[fakes.Toolset(faults, name="shared")])]
    session = offline_session(faults, tools=tools)
    await session.start(Agent(instructions=""))
    await session.aclose()
    assert faults.still_open == ["shared"]
    assert close_report(session).complete


async def test_a_toolset_shared_by_two_others_is_closed_by_each(faults):
    shared = fakes.Toolset(faults, name="shared")
    session = offline_session(faults, tools=[llm.Toolset(id=n, tools=[shared]) for n in "ab"])
    await session.start(Agent(instructions=""))
    await session.aclose()
    assert faults.visits("shared.close") == faults.visits("shared.setup") == 2


async def test_a_toolset_that_failed_at_a_handoff_is_not_closed_under_another_session(faults):
    first, second = Phone(faults), Phone(faults)
    await first.start()
    faults.fail("agent_tools.close", times=1)
    await first.hand_off()
    await settle()
    await second.session.start(Agent(instructions="", tools=first.agent.tools))
    await first.session.aclose()
    assert "agent_tools" in faults.still_open


async def test_a_tool_in_a_toolset_that_stays_open_runs_on(faults, caplog):
    phone, summaries = Phone(faults), []
    summariser = fakes.LLM(faults, ["A fine call."], name="summariser")
    faults.delay("summariser.request", 40)

    async def summarise():
        summaries.append(await summariser.chat(chat_ctx=llm.ChatContext.empty()).collect())

    faults.call("background.tool", summarise)
    await phone.start()
    await phone.reply(ToolCall("in_background"))
    await settle(10)
    phone.session.tools.pop()
    await ends_within(3, phone.session.aclose())
    await settle(40)
    assert [summary.text for summary in summaries] == ["A fine call."]
    assert our_logs(caplog) == []


async def test_a_vad_stream_that_a_handler_opened_stays_open(faults):
    phone, detector = Phone(faults), fakes.VAD(faults, name="own_vad")
    phone.session.once("user_state_changed", lambda _: detector.stream())
    await phone.start()
    await phone.speak()
    await settle(5)
    await phone.session.aclose()
    assert faults.still_open == ["own_vad"]


async def test_a_task_that_a_tool_awaits_briefly_waits_for_the_whole_close(faults):
    phone, tasks = Phone(faults), []

    async def supervise():
        await phone.session.aclose()
        return len(phone.closes)

    async def ask_the_supervisor():
        tasks.append(asyncio.create_task(supervise()))
        await asyncio.wait(tasks, timeout=2)

    faults.call("agent.tool", ask_the_supervisor)
    await phone.start()
    await phone.reply(ToolCall("look_up"))
    await reached(faults, "agent.tool")
    assert await tasks[0] == 1


async def test_hooks_and_handlers_see_the_callers_context(faults):
    phone, seen = Phone(faults), []
    request_id = contextvars.ContextVar("request_id")

    async def look():
        seen.append(request_id.get())

    faults.call("agent.on_exit", look)
    faults.call("agent_tools.close", look)
    phone.session.on("close", lambda: seen.append(request_id.get()))
    await phone.start()
    request_id.set("r1")
    await phone.session.aclose()
    assert seen == ["r1"] * 3


async def test_many_stuck_sessions_close_together(faults, drain_given):
    faults.swallow_cancellation("agent.tool")
    phones = [Phone(faults) for _ in range(200)]
    for phone in phones:
        await phone.session.start(phone.agent)
        await phone.reply(ToolCall("look_up"))
    await reached(faults, "agent.tool", times=200)
    began = now()
    await asyncio.gather(*(phone.session.aclose() for phone in phones))
    assert now() - began <= BOUND
    assert [len(phone.closes) for phone in phones] == [1] * 200
    assert faults.still_open == []
