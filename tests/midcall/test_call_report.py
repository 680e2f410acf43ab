"""A call's report says why its caller waited, and holds none of their words."""

import json
import runpy

import pytest
from livekit.agents import APIStatusError, llm, stt, tts
from livekit.plugins import faults as fakes
from livekit.plugins.faults import Call, ToolCall

from call_rig import OpenMicrophone
from driver.apps import SIP
from livekit_hardened import call_report
from midcall.stall_rig import Line
from support import ROOT, settle

SECRET = "4111 1111 1111 1111"


async def test_before_the_start_and_after_a_healthy_call(faults):
    call = Line(faults)
    before = call_report(call.session).to_json()
    assert not any(before.values())
    await call.start()
    await call.say()
    assert call_report(call.session).close is None
    await call.end()
    after = call_report(call.session).to_json()
    assert {name for name, value in after.items() if value} == {"dead_air", "close"}
    assert after["close"]["degraded"] is False


async def test_a_bad_call_is_explained_without_its_words(faults):
    call = await Line(faults, [ToolCall("look_up"), ToolCall(SECRET), SECRET]).start()
    faults.fail("tool", ValueError(SECRET))
    await call.say(SECRET)
    faults.fail("llm.request", APIStatusError(SECRET, status_code=402, retryable=False))
    await call.say(SECRET)
    assert call_report(call.session).in_outage
    await call.end()
    report = call_report(call.session)
    assert (report.failed_tools, report.unanswered_turns) == (("look_up", "unknown"), 1)
    assert [(stall.cause, stall.error) for stall in report.stalls] == [("llm", "APIStatusError")]
    assert [(error.label, error.status_code) for error in report.errors] == [("llm", 402)]
    assert (report.in_outage, report.dead_air[-1]) == (True, pytest.approx(60, abs=1))
    assert SECRET not in json.dumps(report.to_json()) + repr(report)


async def test_an_outage_that_the_call_survives(faults):
    call = await Line(faults).start()
    faults.hang("llm.request")
    await call.say(wait=15)
    faults.recover()
    await call.say()
    report = call_report(call.session)
    assert (len(report.stalls), report.in_outage, report.extra_requests) == (1, False, ("llm",))


@pytest.mark.parametrize(
    ("kind", "adapter", "point"),
    [("LLM", llm, "request"), ("TTS", tts, "stream"), ("STT", stt, "frame")],
)
async def test_a_failover_is_charged_to_the_call_that_had_it(faults, kind, adapter, point):
    providers = [getattr(fakes, kind)(faults, name=name) for name in ("first", "second")]
    call = await Line(faults, **{kind.lower(): adapter.FallbackAdapter(providers)}).start()
    other = await Line(fakes.Faults()).start()
    faults.fail(f"first.{point}")
    await call.say()
    assert call_report(call.session).failovers == ("first",)
    assert call_report(other.session).failovers == ()
    await call.end()
    await other.end()


async def test_an_stt_that_is_asked_again(faults):
    call = await Line(faults, microphone=OpenMicrophone).start()
    faults.hang("stt.frame", times=1)
    call.microphone.words.extend(["hello"] * 20)
    await settle(15)
    assert call_report(call.session).extra_requests == ("stt",)
    await call.end()


async def test_a_restarted_loop(faults):
    call = await Line(faults).start()
    faults.fail("vad.frame", ValueError(), times=1)
    await call.say()
    await call.make_noise(1)
    assert call_report(call.session).restarts == ("vad",)


async def test_each_list_has_a_limit_and_each_start_a_new_report(faults):
    call = await Line(faults).start()
    for _ in range(205):
        await call.session.say("Yes.")
    assert len(call_report(call.session).dead_air) <= 200 < len(call.replies)
    await call.end()
    await call.start()
    report = call_report(call.session)
    assert (report.dead_air, report.close) == ((), None)


@pytest.mark.parametrize("outcome", ["success", "fail"])
async def test_the_example(monkeypatch, tmp_path, outcome):
    monkeypatch.setenv("FRONT_DESK", "+44 (0)20 7946 0000")
    monkeypatch.setenv("REPORTS", str(tmp_path))
    server = runpy.run_path(str(ROOT / "examples/outage.py"))["server"]
    async with Call(server, caller_attributes=SIP) as call:
        if outcome == "fail":
            call.faults.hang("tts.stream")
        await call.say("Are you open?")
    [stored] = [json.loads(path.read_text()) for path in tmp_path.iterdir()]
    assert (call.outcome, bool(stored["session"]["chat_history"])) == (outcome, True)
    if outcome == "fail":
        assert call.transferred_to == "tel:+442079460000"
        assert stored["call"]["plan_steps"] == ["hold", "hold", "apology", "transfer"]
        assert stored["call"]["stalls"][0]["cause"] == "tts"
