"""What docs/failover.md and docs/stt-failover.md say, where no other test holds it."""

import math

import pytest
from livekit.agents import Agent, APIConnectOptions, APIError, function_tool, llm
from livekit.agents.voice.agent_session import SessionConnectOptions
from livekit.plugins import faults as fakes

from failover.rigs import REQUESTS, Rig
from failover.test_health import fail_then
from failover.test_race import seconds_to_answer
from failover.test_race_streams import models
from failover.test_realtime import texts, three_models
from livekit_hardened import set_hedge_delay
from support import ROOT, before, events, now, python, reached, settle
from teardown.test_promises import note_cancellation, run_sample

DOWN = ("primary", False)
PLAIN = {}
has_realtime = pytest.mark.skipif(before("1.6.5"), reason="the adapter came in 1.6.5")


@pytest.fixture(params=REQUESTS, ids="-".join)
def rig(request, faults):
    return Rig(faults, *request.param)


async def keep_receiving():
    while True:
        await settle(0.5)


# The race


async def test_the_sample_for_an_llm(faults):
    rig = Rig(faults, "llm", "request")
    primary, backup = rig.providers
    app = await run_sample("failover.md", "set_hedge_delay(", primary=primary, backup=backup)
    rig.adapter = app.adapter
    faults.go_silent(rig.primary)
    assert await seconds_to_answer(rig) == 1.5


async def test_with_a_delay_of_0_the_providers_are_asked_50_ms_apart(faults, rig):
    rig = Rig(faults, rig.kind, rig.path, names=("primary", "backup", "third"))
    set_hedge_delay(rig.adapter, 0)
    faults.go_silent(rig.primary)
    faults.go_silent(rig.backup)
    assert await seconds_to_answer(rig) == 2 * 0.05


async def test_with_an_infinite_delay_twelve_silent_timeouts_are_a_failure(faults, rig):
    set_hedge_delay(rig.adapter, math.inf)
    faults.go_silent(rig.primary)
    assert await seconds_to_answer(rig) == 12 * rig.timeout
    assert rig.changes == [DOWN]


@pytest.mark.parametrize("delay", [None, 1])
async def test_when_a_provider_that_is_receiving_is_raced(faults, rig, delay):
    set_hedge_delay(rig.adapter, delay)
    faults.call(rig.primary, keep_receiving)
    assert await seconds_to_answer(rig) == (delay or 6 * rig.timeout)


async def test_a_sessions_tts_timeout_is_that_of_its_connect_options(faults):
    rig = Rig(faults, "tts", "stream")
    options = SessionConnectOptions(tts_conn_options=APIConnectOptions(timeout=3))
    async with fakes.offline_session(faults, tts=rig.adapter, conn_options=options) as session:
        await session.start(Agent(instructions=""))
        faults.go_silent(rig.primary)
        session.say("Hello.")
        await reached(faults, rig.backup)
        assert now() == pytest.approx(3, abs=0.1)


async def test_twelve_timeouts_of_nothing_end_an_answer(faults):
    rig = Rig(faults, "llm", "request")
    faults.delay("primary.chunk", 1000, times=1)
    with pytest.raises(APIError):
        await rig.request()
    assert 0 <= now() - 12 * rig.timeout <= 0.5


async def test_an_llms_empty_chunks_wait_for_its_first_content(faults):
    faults.delay("a.request", 3)
    async with models(faults, 10).chat(chat_ctx=llm.ChatContext.empty()) as stream:
        first = await anext(stream)
        assert (first.delta.content, now()) == (None, pytest.approx(3))


async def test_a_failed_stream_does_not_hold_the_backup_up_and_gets_60_s_to_close(faults):
    rig = Rig(faults, "llm", "request")
    faults.fail(rig.primary, times=1)
    cancelled = note_cancellation(faults, "primary.close")
    assert (await rig.request(), now()) == (True, 0)
    await settle(100)
    assert cancelled == [pytest.approx(60)]


# Probes


async def test_with_every_provider_down_each_is_still_asked(faults, rig):
    await rig.take_both_down()
    faults.recover(rig.primary)
    assert await rig.request()


async def test_one_probe_at_a_time_which_ends_after_twelve_timeouts(faults, rig):
    ended = []

    async def probe():
        try:
            await settle(1000)
        finally:
            ended.append(now())

    async def fail():
        faults.call(rig.primary, probe)
        raise RuntimeError("down")

    faults.call(rig.primary, fail)
    for _ in range(3):
        assert await rig.request()
    await settle(200)
    assert ended == [pytest.approx(12 * rig.timeout, abs=0.1)]


@pytest.mark.parametrize(("budget", "seconds"), [("1", 5), ("9", 9)])
async def test_how_long_aclose_waits_for_a_probe(faults, monkeypatch, budget, seconds):
    monkeypatch.setenv("LIVEKIT_HARDENED_CLOSE_TIMEOUT", budget)
    rig = Rig(faults, "tts", "stream")
    fail_then(faults, rig.primary, "swallow_cancellation")
    await rig.request()
    await reached(faults, rig.primary, times=2)
    await rig.adapter.aclose()
    assert now() == pytest.approx(seconds, abs=0.5)


WITHOUT_TEARDOWN = """
import asyncio, logging
from livekit.agents import Agent
from livekit.plugins import faults as fakes
from failover.rigs import Rig
from failover.test_health import fail_then

async def main(kind, path):
    faults = fakes.Faults()
    rig = Rig(faults, kind, path)
    session = fakes.offline_session(faults, **{kind: rig.adapter}, stt=None)
    await session.start(Agent(instructions=""))
    fail_then(faults, rig.primary, "hang")
    await session.generate_reply(user_input="hello")
    await faults.reached(rig.primary, times=2)
    await session.aclose()
    for seconds in (1, 12 * rig.timeout):
        await asyncio.sleep(seconds)
        print(faults.still_open)

logging.disable()
fakes.run(main("llm", "request"))
"""


def test_without_the_teardown_fix_an_llms_probe_ends_after_twelve_timeouts():
    result = python("-c", WITHOUT_TEARDOWN, cwd=ROOT / "tests", DISABLE="teardown")
    assert result.stdout.split() == ["['primary']", "[]"], result.stderr


# Realtime swaps


@has_realtime
async def test_a_swap_keeps_new_tools_and_drops_audio(faults):
    @function_tool
    async def pay():
        """Charge the card."""

    adapter, a, b, _ = three_models(faults)
    session = adapter.session()
    faults.delay("a.close", 0.5)
    a.disconnect()
    await reached(faults, "a.close")
    await session.update_tools([pay])
    session.push_audio(fakes.speech("lost"))
    await settle(2)
    session.push_audio(fakes.speech("heard"))
    assert (list(b.sessions[0].tools.function_tools), texts(b.sessions[0])) == (["pay"], ["heard"])


@has_realtime
@pytest.mark.parametrize(("seconds", "serving"), [(9.9, "b"), (10.1, "c")])
async def test_a_model_has_10_s_to_accept_the_context(faults, seconds, serving):
    adapter, a, _, _ = three_models(faults)
    session = adapter.session()
    faults.delay("b.update", seconds, times=1)
    a.disconnect()
    await settle(30)
    assert faults.still_open == [serving]
    await session.aclose()


@has_realtime
@pytest.mark.parametrize(("lasts", "opened"), [(3, 7), (14, 2), (16, 10)])
async def test_a_model_that_never_comes_up_is_retried_for_20_s(faults, lasts, opened):
    model = fakes.RealtimeModel(faults)
    session = llm.RealtimeModelFallbackAdapter([model], cooldown=0).session()
    errors = events(session, "error")
    for _ in range(9):
        await settle(lasts)
        if all(error.recoverable for error in errors):
            model.disconnect()
    await settle()
    assert faults.opened["realtime"] == opened


@has_realtime
async def test_the_session_closes_when_no_model_is_left(faults):
    adapter, a, _, _ = three_models(faults)
    session = fakes.offline_session(faults, llm=adapter, stt=None)
    closes = events(session, "close")
    await session.start(Agent(instructions=""))
    faults.fail("b.open")
    faults.fail("c.open")
    a.disconnect()
    await settle(10)
    assert ([close.reason.value for close in closes], faults.still_open) == (["error"], [])


@has_realtime
async def test_a_model_that_is_silent_without_an_error_is_not_swapped(faults):
    adapter, *_ = three_models(faults)
    session = adapter.session()
    faults.hang("a.reply")
    session.generate_reply()
    await settle(300)
    assert faults.still_open == ["a"]
