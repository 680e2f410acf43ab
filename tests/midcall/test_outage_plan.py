"""What a caller on the phone hears with an outage plan, and how the call ends."""

import asyncio
import math

import pytest
from livekit import api
from livekit.agents import Agent, AgentTask, APIStatusError, function_tool, get_job_context
from livekit.plugins.faults import Call, ToolCall, speech

from driver.apps import CHARGE, SIP, Teller, messages, realtime_session, serve, session_of
from livekit_hardened import OutagePlan, call_report, set_outage_plan
from support import our_logs

pytestmark = pytest.mark.asyncio
HOLD, APOLOGY, REPLY = "One moment.", "Sorry, we cannot go on.", "We close at ten."
PLAN = OutagePlan(hold=HOLD, apology=APOLOGY, transfer_to="+1 (555) 010-0199")
RECORDED = OutagePlan(hold=[speech(HOLD)], apology=[speech(APOLOGY)], transfer_to="+15550100199")
REFUSED = APIStatusError("out of credit", status_code=402, retryable=False)


def phone(agent=Teller, plan=PLAN, *, also=None, session=session_of, caller=SIP, **options):
    async def extra(ctx, session):
        set_outage_plan(session, plan)
        if also:
            also(session)

    app = serve(agent, make_session=session, extra=extra)
    return Call(app, caller_attributes=caller, **options)


def steps(call):
    return list(call_report(call.session).plan_steps)


async def keep_asking(call):
    await call.say("When do you close?", REPLY)


@pytest.mark.parametrize(
    ("session", "plan", "provider"),
    [
        (session_of, PLAN, "stt"),
        (session_of, PLAN, "llm"),
        (session_of, PLAN, "tts"),
        (realtime_session, RECORDED, "realtime"),
    ],
)
async def test_a_lasting_outage_ends_in_an_apology_and_a_transfer(session, plan, provider):
    result = await phone(plan=plan, session=session, max_dead_air=15).sweep_faults(
        keep_asking, providers=provider, for_good=True, moments="caller speaks"
    )
    assert len(result) == 3
    for call in result.values():
        assert call.heard[-1] == APOLOGY
        assert (call.ending, call.transferred_to) == ("transferred", "tel:+15550100199")
        assert not {HOLD, APOLOGY} & set(messages(call))


async def test_a_healthy_call_hears_nothing_of_it():
    async with phone() as call:
        call.faults.delay("llm.request", 2.5)
        await call.say("When do you close?", REPLY)
        await call.wait(90)
        await call.say("Tell me more.", "word " * 400)
    assert (len(call.heard), steps(call), call.api_requests) == (2, [], [])


async def test_a_slow_booking_gets_the_holding_phrase_and_then_its_answer():
    paid = []
    async with phone(lambda: Teller(paid, seconds=33)) as call:
        await call.say("Pay.", CHARGE, "Paid.")
        assert call.ending is None
    assert (call.heard, paid) == ([HOLD] * 3 + ["Paid."], [500])
    assert messages(call)[-2:] == ["Pay.", "Paid."]
    assert not call_report(call.session).in_outage


async def test_a_slow_reply_follows_the_holding_phrase_whole():
    async with phone() as call:
        call.faults.delay("tts.stream", 3.9)
        await call.say("When do you close?", REPLY)
    assert (call.heard, messages(call)[-1]) == ([HOLD, REPLY], REPLY)


@pytest.mark.parametrize("first", ["fails", "is empty"])
async def test_the_second_try(first):
    async with phone() as call:
        if first == "fails":
            call.faults.fail("llm.request", REFUSED, times=1)
        await call.say("When do you close?", *[""] * (first == "is empty"), REPLY)
        await call.wait(60)
        assert call.ending is None
    assert (call.heard, steps(call)) == ([REPLY], ["retry"])
    assert messages(call)[-2:] == ["When do you close?", REPLY]


async def test_a_tool_is_never_run_twice():
    paid = []
    async with phone(lambda: Teller(paid, seconds=1)) as call:
        call.break_at("tool charge", "llm", "fails", for_good=True)
        await call.say("Pay.", CHARGE)
    assert (paid, call.heard[-1]) == ([500], APOLOGY)
    assert "retry" not in steps(call)


async def test_a_fatal_error_waits_for_a_running_tool():
    paid = []
    options = {"plan": RECORDED, "session": realtime_session, "caller": None}
    async with phone(lambda: Teller(paid, seconds=40), **options) as call:
        call.faults.call("api.DeleteRoom", lambda: asyncio.sleep(0, paid.append("hung up")))
        call.break_at("tool charge", "realtime", "fails", for_good=True)
        await call.say("Pay.", CHARGE)
    assert (paid, call.heard[0], call.heard[-1]) == ([500, "hung up"], HOLD, APOLOGY)


async def test_an_outage_inside_an_agent_task():
    class Asker(Agent):
        @function_tool
        async def ask(self):
            """Ask for a name."""
            await Form(instructions="")

    class Form(AgentTask):
        async def on_enter(self):
            self.session.say("Your name?")

    async with phone(lambda: Asker(instructions="")) as call:
        await call.say("Hello.", ToolCall("ask"))
        call.faults.hang("llm.request")
        await call.say("Ada.")
    assert (call.heard[-1], call.ending) == (APOLOGY, "transferred")


@pytest.mark.parametrize("transfer", ["is refused", "hangs", "is not for a browser"])
async def test_without_a_transfer_the_caller_is_hung_up_on(transfer):
    async with phone(caller=None if "browser" in transfer else SIP, allow=["silence"]) as call:
        if transfer == "is refused":
            call.faults.fail("api.TransferSIPParticipant")
        elif transfer == "hangs":
            call.faults.hang("api.TransferSIPParticipant")
        call.faults.hang("llm.request")
        await call.say("Hello.")
        if not call.ending:
            await call.wait(45)
    assert (call.heard, call.ending) == ([HOLD] * 2 + [APOLOGY], "room deleted")
    assert isinstance(call.api_requests[-1], api.DeleteRoomRequest)
    assert (call.close_reason, call_report(call.session).in_outage) == ("error", True)


async def test_a_caller_who_hangs_up_during_the_plan_leaves_nothing_behind(monkeypatch):
    monkeypatch.setenv("LIVEKIT_HARDENED_HEDGE_DELAY", "inf")  # each call has the same moments

    async def script(call):
        call.faults.hang("llm.request")
        await call.say("Hello.")

    assert await phone(plan=OutagePlan(hold=HOLD, apology=APOLOGY, give_up_after=8)).sweep(script)


async def test_a_phone_that_rings_for_long_is_no_dead_air():
    class Caller(Teller):
        async def on_enter(self):
            self.session.say("Hello.")
            request = api.CreateSIPParticipantRequest(
                room_name=get_job_context().room.name, sip_call_to="+15550100", sip_trunk_id="ST"
            )
            await get_job_context().api.sip.create_sip_participant(request)

    async with phone(Caller, outbound=True, ring=28, caller=None) as call:
        await call.wait(40)
        assert call.ending is None
    assert (call.heard, steps(call)) == (["Hello."], [])


@pytest.mark.parametrize("handler", ["sets recoverable", "swaps the agent"])
async def test_an_error_handler_keeps_the_call(handler):
    class Spare(Agent):
        async def on_enter(self):
            self.session.say("I am back.")

    def handle(session):
        def on_error(event):
            if event.error.recoverable:
                return
            if handler == "sets recoverable":
                event.error.recoverable = True
                session.say("I am back.", audio=recording("I am back."))
            else:
                models = {"llm": "openai/gpt-4.1", "tts": "cartesia/sonic-3", "stt": "deepgram"}
                session.update_agent(Spare(instructions="", **models))

        session.on("error", on_error)

    async def recording(words):
        yield speech(words)

    async with phone(plan=RECORDED, session=realtime_session, also=handle) as call:
        call.break_at("caller speaks", "realtime", "fails", for_good=True)
        await call.say("Hello.")
        await call.wait(60)
        assert (call.ending, call.close_reason) == (None, None)
    assert "I am back." in call.heard
    assert APOLOGY not in call.heard


async def test_text_with_no_tts_gets_a_clear_message_and_still_a_transfer(caplog):
    async with phone(session=realtime_session, allow=["unanswered", "error"]) as call:
        assert "apology is text, and the agent has no TTS" in our_logs(caplog)[0].getMessage()
        call.faults.hang("realtime.reply")
        await call.say("Hello.")
    assert (call.heard, call.ending) == ([], "transferred")


async def test_a_plan_that_never_gives_up_on_silence():
    plan = OutagePlan(hold=HOLD, give_up_after=math.inf)
    async with phone(plan=plan, timeout=60, allow=["unanswered"]) as call:
        call.faults.fail("llm.request", REFUSED)
        await call.say("Hello.")
        assert call.ending is None
    assert call.heard == [HOLD] * 6
