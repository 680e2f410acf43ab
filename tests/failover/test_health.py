"""Availability, silence and probes: the same for every adapter and request path."""

import asyncio
import random
import re

import pytest
from livekit.agents import Agent, APIError, llm, tts
from livekit.plugins import faults as fakes

from failover.rigs import REQUESTS, Rig
from livekit_hardened import close_report
from livekit_hardened.confirm.support import speak
from support import before, ends_within, events, now, other_tasks, our_logs, reached, settle

regression = pytest.mark.regression
DOWN, UP = ("primary", False), ("primary", True)


@pytest.fixture(params=REQUESTS, ids="-".join)
def rig(request, faults):
    return Rig(faults, *request.param)


def fail_then(faults, point, fault):
    """The next request fails, and the probe that follows meets `fault`."""

    async def fail():
        getattr(faults, fault)(point, times=1)
        raise RuntimeError("down")

    faults.call(point, fail)


async def test_an_answer_just_in_time_is_waited_for(faults, rig):
    faults.delay(rig.primary, rig.patience - 0.1)
    assert await rig.request()
    assert (rig.changes, faults.visits(rig.backup)) == ([], 0)


@regression
@pytest.mark.parametrize("fault", ["hang", "swallow_cancellation"])
async def test_a_probe_that_never_answers_is_followed_by_another(faults, rig, fault):
    fail_then(faults, rig.primary, fault)
    assert await rig.request()
    await reached(faults, rig.primary, times=2)
    await settle(rig.timeout + 1)
    assert await rig.request()
    await settle()
    assert rig.changes == [DOWN, UP]


@regression
async def test_a_silent_provider_has_two_probes_at_most_and_aclose_ends_both(faults):
    rig = Rig(faults, "llm", "request")

    async def fail():
        faults.hang(rig.primary)
        raise RuntimeError("down")

    faults.call(rig.primary, fail)
    for _ in range(5):
        assert await rig.request()
        await settle(rig.timeout + 1)
    assert (faults.visits(rig.primary), faults.still_open) == (6, ["primary"] * 2)
    await ends_within(0.1, rig.adapter.aclose())
    assert faults.still_open == []


@pytest.mark.skipif(before("1.6.9"), reason="stock has one slot, so never two probes")
@regression
async def test_two_probes_announce_one_recovery(faults):
    rig = Rig(faults, "tts", "stream")
    faults.fail("primary.open", times=1)
    for path in ("synthesize", "stream"):
        faults.delay(f"primary.{path}", 3)
        await speak(rig.adapter, path, "hello")
    await settle(5)
    assert rig.changes == [DOWN, UP]


@regression
async def test_a_probe_older_than_the_latest_failure_proves_nothing(faults):
    rig = Rig(faults, "llm", "request")

    async def fail_after(seconds):
        await settle(seconds)
        raise RuntimeError("down")

    behaviours = iter([fail_after(0.5), fail_after(1.5), settle(2)])  # two requests, then the probe
    faults.call(rig.primary, lambda: next(behaviours))
    assert await asyncio.gather(rig.request(), rig.request()) == [True, True]
    await settle(10)
    assert (faults.visits(rig.primary), rig.changes) == (3, [DOWN])


@regression
async def test_a_failure_older_than_the_latest_recovery_proves_nothing(faults, rig):
    async def fail_after(seconds):
        await settle(seconds)
        raise RuntimeError("down")

    behaviours = [fail_after(1.8), fail_after(0.5)]
    faults.call(rig.primary, lambda: behaviours.pop(0), times=2)
    assert await asyncio.gather(rig.request(), rig.request()) == [True, True]
    await settle()
    assert (faults.visits(rig.primary), rig.changes) == (3, [DOWN, UP])


async def test_a_tts_that_paces_itself_is_not_silent(faults):
    async def pause_until_the_audio_runs_low():
        await settle(25)

    rig = Rig(faults, "tts", "stream")
    faults.call("primary.disconnect", pause_until_the_audio_runs_low)
    assert await speak(rig.adapter, "stream", "word " * 300) == pytest.approx(30, abs=0.1)
    assert rig.changes == []


@regression
async def test_a_probe_that_gets_no_audio_proves_nothing(faults):
    rig = Rig(faults, "tts", "synthesize")
    faults.fail(rig.primary, times=2)
    await rig.request()
    await settle()
    await speak(rig.adapter, "synthesize", " ")
    await reached(faults, rig.primary, times=3)
    await settle()
    assert rig.changes == [DOWN]


@pytest.mark.parametrize(
    "rig",
    [
        pytest.param(r, marks=regression(until="1.6.9" if r[0] == "tts" else None), id="-".join(r))
        for r in REQUESTS
    ],
    indirect=True,
)
async def test_no_probe_starts_after_aclose(faults, rig):
    async def close_and_fail():
        await rig.adapter.aclose()
        raise RuntimeError("down")

    faults.call(rig.primary, close_and_fail)
    assert await rig.request()
    await settle()
    assert faults.visits(rig.primary) == 1


@pytest.mark.parametrize("fault", ["hang", pytest.param("swallow_cancellation", marks=regression)])
async def test_aclose_ends_or_reports_every_probe_within_the_budget(faults, rig, fault, caplog):
    fail_then(faults, rig.primary, fault)
    await rig.request()
    await reached(faults, rig.primary, times=2)
    await ends_within(5.1, rig.adapter.aclose())
    await settle(0.01)
    if fault == "hang":
        assert (other_tasks(), faults.still_open) == (set(), [])
    else:
        assert re.search(r"primary.* did not end when cancelled, at ", caplog.text)


@regression
@pytest.mark.parametrize("kind", ["tts", "llm"])
@pytest.mark.parametrize("fault", ["hang", "swallow_cancellation"])
async def test_a_sessions_probes_end_with_it_and_the_adapter_serves_on(faults, kind, fault):
    rig = Rig(faults, kind, "stream" if kind == "tts" else "request")
    session = fakes.offline_session(faults, **{kind: rig.adapter}, stt=None)
    await session.start(Agent(instructions=""))
    fail_then(faults, rig.primary, fault)
    await session.generate_reply(user_input="hello")
    await reached(faults, rig.primary, times=2)

    await ends_within(0.1 if fault == "hang" else 5.5, session.aclose())
    assert len(other_tasks()) == (fault != "hang")
    assert close_report(session).degraded == (fault != "hang")
    assert await rig.request()
    await settle()
    assert rig.changes == [DOWN, UP]


@regression
@pytest.mark.parametrize("kind", ["tts", "llm"])
async def test_a_probes_metrics_belong_to_no_turn(faults, kind):
    rig = Rig(faults, kind, "stream" if kind == "tts" else "request")
    async with fakes.offline_session(faults, **{kind: rig.adapter}) as session:
        metrics = events(rig.adapter, "metrics_collected")
        await session.start(Agent(instructions=""))
        fail_then(faults, rig.primary, "hang")
        speech = await session.generate_reply(user_input="hello")
        await reached(faults, rig.primary, times=2)
        faults.recover()
        await settle()
    assert {m.label: m.speech_id for m in metrics} == {"backup": speech.id, "primary": None}


@regression
@pytest.mark.parametrize("rig", [r for r in REQUESTS if r[0] != "stt"], indirect=True, ids="-".join)
async def test_a_failed_provider_that_closes_slowly_costs_no_time(faults, rig):
    fail_then(faults, rig.primary, "hang")
    faults.delay("primary.close", 3)
    assert await ends_within(0.1, rig.request())
    await rig.adapter.aclose()
    assert faults.still_open == []


@pytest.mark.parametrize("streaming", [True, False])
async def test_a_slow_llm_feeding_the_tts_is_not_silence(faults, streaming):
    primary = fakes.TTS(faults, name="primary", streaming=streaming)
    adapter = tts.FallbackAdapter([primary, fakes.TTS(faults, name="backup")])
    errors = events(primary, "error")
    async with adapter.stream() as stream:
        for word in ("This is the first sentence of it. ", "And", " this is the second."):
            await settle(25)
            stream.push_text(word)
        stream.end_input()
        seconds = sum([audio.frame.duration async for audio in stream])
    assert (errors, seconds) == ([], pytest.approx(1.2, abs=0.05))


@pytest.mark.parametrize("rig", [r for r in REQUESTS if r[0] != "stt"], indirect=True, ids="-".join)
async def test_a_long_steady_answer_is_not_silence(faults, rig):
    faults.delay("primary.chunk" if rig.kind == "llm" else "primary.frame", rig.timeout - 1)
    assert await rig.request()
    assert (rig.changes, now() > rig.timeout) == ([], True)


async def test_a_slow_consumer_is_not_silence(faults):
    rig = Rig(faults, "llm", "request")
    async with rig.adapter.chat(chat_ctx=llm.ChatContext.empty()) as stream:
        words = [await asyncio.sleep(60, chunk.delta.content) async for chunk in stream]
    assert ("".join(words), rig.changes) == ("All right then.", [])


@pytest.mark.parametrize(("seconds", "backups"), [(20, 0), (1000, 1)])
async def test_an_llm_that_is_receiving_without_yielding_gets_longer(faults, seconds, backups):
    async def receive_tool_arguments():
        for _ in range(seconds * 10):
            await asyncio.sleep(0.1)

    rig = Rig(faults, "llm", "request")
    faults.call(rig.primary, receive_tool_arguments)
    assert await ends_within(30.5, rig.request())
    assert (faults.visits(rig.backup), rig.changes) == (backups, [])


async def test_a_provider_outside_an_adapter_is_not_timed(faults):
    faults.delay("tts.synthesize", 100)
    assert await speak(fakes.TTS(faults), "synthesize", "hello") > 0


@pytest.mark.parametrize("seed", range(15))
async def test_random_outages_recoveries_requests_and_closes(faults, rig, seed, caplog):
    rng, broken, closed = random.Random(seed), set(), False
    for _ in range(40):
        move, name = rng.random(), rng.choice(["primary", "backup"])
        point = f"{name}.{rig.path}"
        if move < 0.2:
            rng.choice([faults.fail, faults.go_silent])(point)
            broken.add(name)
        elif move < 0.4:
            faults.recover(point)
            broken.discard(name)
        elif move < 0.42:
            await rig.adapter.aclose()
            closed = True
        else:
            [answer] = await ends_within(
                12 * rig.timeout + 1, asyncio.gather(rig.request(), return_exceptions=True)
            )
            assert answer is True or (isinstance(answer, APIError) and len(broken) == 2)
        await settle(rng.choice([0.01, 1, 12]))

    faults.recover()
    for _ in range(2):
        await settle(12)
        assert await rig.request()
    await settle()
    for name in ("primary", "backup"):
        states = [available for label, available in rig.changes if label == name]
        assert states == [n % 2 == 1 for n in range(len(states))]
        assert closed or name == "backup" or states[-1:] != [False]
    await rig.adapter.aclose()
    warnings = [log for log in our_logs(caplog, 30) if "was silent for" not in log.getMessage()]
    assert (other_tasks(), faults.still_open, warnings) == (set(), [], [])


@pytest.mark.parametrize("kind", ["tts", "llm"])
async def test_a_closing_session_starts_no_probe(faults, kind):
    rig = Rig(faults, kind, "stream" if kind == "tts" else "request")
    session = fakes.offline_session(faults, **{kind: rig.adapter}, stt=None)
    await session.start(Agent(instructions=""))
    faults.fail(rig.primary)
    session.generate_reply(user_input="hello")
    session.shutdown()
    await settle(10)
    assert (faults.visits(rig.primary), faults.visits(rig.backup)) == (1, 1)


@pytest.mark.skipif(before("1.9.0"), reason="added in 1.9.0")
async def test_a_probes_notices_are_not_passed_on(faults):
    rig = Rig(faults, "tts", "stream")
    notices = events(rig.adapter, "fallback_activated")

    async def give_notice():
        await settle(0.5)
        rig.providers[0].emit("fallback_activated", "notice")
        await settle(1)

    async def fail_once():
        faults.call(rig.primary, give_notice)
        raise RuntimeError("down")

    faults.call(rig.primary, fail_once)
    faults.fail(rig.backup)
    with pytest.raises(APIError):
        await rig.request()
    assert await rig.request()  # with all down it goes to the primary, beside the probe
    assert (faults.visits(rig.primary), notices) == (3, ["notice"])


@regression
async def test_a_probe_ends_with_its_session_when_no_voice_streams(faults):
    voices = [fakes.TTS(faults, name=name, streaming=False) for name in ("primary", "backup")]
    async with fakes.offline_session(faults, tts=tts.FallbackAdapter(voices)) as session:
        await session.start(Agent(instructions=""))
        fail_then(faults, "primary.synthesize", "hang")
        await session.say("Hello.")
        await reached(faults, "primary.synthesize", times=2)
    assert (other_tasks(), faults.still_open) == (set(), [])
