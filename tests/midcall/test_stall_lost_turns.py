"""Silences in which nothing is running: a deaf STT, and a reply that failed or was empty."""

import pytest
from livekit.agents import Agent, APIStatusError, llm
from livekit.plugins.faults import ToolCall

from livekit_hardened.runtime import metrics
from midcall.stall_rig import Clerk, Line, recorded, words
from support import now, settle

REFUSED = APIStatusError("out of credit", status_code=402, retryable=False)


@pytest.fixture
def unanswered(monkeypatch):
    return recorded(monkeypatch, metrics.UNANSWERED_TURNS)


class Gatekeeper(Clerk):
    """Lets no word in, or none out."""

    async def stt_node(self, audio, model_settings):
        async for event in Agent.default.stt_node(self, audio, model_settings):
            if event.alternatives[0].text == "wake up":
                yield event

    async def llm_node(self, *args):
        async for _ in Agent.default.llm_node(self, *args):
            yield ""


async def test_a_sentence_that_the_stt_never_transcribes(faults):
    call = await Line(faults).start()
    await call.hum(2)
    stopped = now()
    await settle(60)
    assert call.named == [("stt", "stt")]
    assert call.times == [pytest.approx(stopped + 10, abs=0.1)]


async def test_a_caller_who_keeps_trying_a_deaf_stt(faults, unanswered):
    call = await Line(faults).start()
    faults.go_silent("stt.transcript")
    for _ in range(4):
        await call.say("hello?", wait=6)
    assert (call.named, sum(unanswered)) == ([("stt", "stt")], 4)
    faults.recover()
    await call.say()
    assert call.replies
    assert len(call.stalls) == 1


async def test_one_word_to_an_stt_that_is_failing(faults):
    call = await Line(faults).start()
    faults.fail("stt.connect")
    faults.fail("stt.frame")
    await call.say("yes", wait=10.5)
    assert call.closes or call.named == [("stt", "stt")]


@pytest.mark.parametrize(("coughs", "pause"), [(2, 5), (6, 40), (4, 0.3)])
async def test_coughs(faults, monkeypatch, unanswered, coughs, pause):
    dead_air = recorded(monkeypatch, metrics.DEAD_AIR)
    call = await Line(faults).start()
    for _ in range(coughs):
        await call.hum(0.6)
        await settle(pause)
    await call.say()
    assert (len(call.replies), call.stalls, unanswered) == (1, [], [])
    assert max(dead_air) < 1


async def test_a_noise_and_then_words_are_no_dead_air(faults, monkeypatch, unanswered):
    dead_air = recorded(monkeypatch, metrics.DEAD_AIR)
    call = await Line(faults).start()
    await call.hum(3)
    await settle(9)
    faults.delay("llm.request", 1)
    await call.say()
    assert (call.stalls, unanswered, dead_air) == ([], [], [pytest.approx(1.5, abs=0.25)])


async def test_sounds_over_the_agents_speech(faults):
    call = await Line(faults).start()
    call.session.say(words(20), allow_interruptions=False)
    for _ in range(4):
        await call.hum(2)
        await settle(3)
    await settle(60)
    assert (len(call.replies), call.stalls) == (1, [])


@pytest.mark.parametrize("said", ["chatter", "wake up"])
async def test_nodes_that_hold_words_back(faults, unanswered, said):
    call = await Line(faults).start(Gatekeeper(faults))
    for _ in range(4):
        await call.say(said, wait=12)
    assert faults.visits("llm.request") == (4 if said == "wake up" else 0)
    assert (call.replies, call.stalls, unanswered) == ([], [], [])


async def test_a_draft_that_fails_before_the_turn_has_ended(faults):
    call = await Line(faults, turn_handling={"preemptive_generation": {"enabled": True}}).start()
    faults.fail("llm.request", REFUSED)
    await call.say()
    assert faults.visits("llm.request") == 1
    assert (call.named, call.stalls[0].error) == ([("llm", "llm")], "APIStatusError")


async def test_a_failed_draft_that_is_never_wanted(faults):
    call = await Line(faults, turn_handling={"preemptive_generation": {"enabled": True}}).start()
    faults.fail("llm.request", REFUSED)
    await call.say("ignore me")
    assert (faults.visits("llm.request"), call.stalls) == (1, [])


async def test_a_realtime_reply_that_fails_in_any_way(faults):
    call = await Line(faults, realtime={}).start()
    faults.fail("realtime.reply")
    await call.say()
    assert (call.named, call.stalls[0].error) == ([("realtime", "realtime")], "APIConnectionError")


@pytest.mark.parametrize(
    ("replies", "realtime", "cause"),
    [([""], None, "llm"), ([ToolCall("look_up"), ""], None, "llm"), ([""] * 2, {}, "realtime")],
)
async def test_an_empty_reply(faults, unanswered, replies, realtime, cause):
    call = await Line(faults, replies, realtime=realtime).start()
    await call.say()
    assert (call.named, call.stalls[0].error) == ([(cause, cause)], "empty reply")
    await call.session.aclose()
    assert unanswered == [1]


async def test_a_realtime_reply_that_is_empty_because_of_an_error(faults):
    async def report():
        cause = APIStatusError("out of credit")
        error = llm.RealtimeModelError(timestamp=0, label="", error=cause, recoverable=True)
        call.model.sessions[0].emit("error", error)

    call = await Line(faults, [""] * 2, realtime={}).start()
    faults.call("realtime.reply", report)
    await call.say()
    assert (call.named, call.stalls[0].error) == ([("realtime", "realtime")], "APIStatusError")


async def test_nothing_to_add_after_a_tool_that_has_spoken(faults):
    call = await Line(faults, [ToolCall("announce"), ""]).start()
    await call.say()
    assert (faults.visits("llm.request"), call.stalls) == (2, [])


async def test_a_failure_that_the_application_answers_itself(faults, unanswered):
    call = await Line(faults).start()
    call.session.on("error", lambda _: call.session.say("Say that again?"))
    faults.fail("llm.request", REFUSED)
    await call.say()
    await call.session.aclose()
    assert (call.replies, call.stalls, unanswered) == (["Say that again?"], [], [])


@pytest.mark.parametrize(("point", "count"), [("turn", 3), ("tool", 0)])
async def test_turns_are_unanswered_unless_a_tool_is_at_work(faults, unanswered, point, count):
    call = await Line(faults, [ToolCall("charge")] * 3).start()
    faults.hang(point)
    for _ in range(3):
        await call.say(wait=6)
    call.session.shutdown(drain=False)
    await settle()
    assert sum(unanswered) == count
    await call.end()
