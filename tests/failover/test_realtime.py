import asyncio
import itertools
import random
import time

import pytest
from livekit.agents import Agent, llm
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.realtime_models import context, texts, three_models
from support import before, ends_within, events, other_tasks, reached, settle

regression = pytest.mark.regression
pytestmark = pytest.mark.skipif(before("1.6.5"), reason="the adapter came in 1.6.5")


@regression
@pytest.mark.parametrize("pause", [0.0004, 0.05])
async def test_models_that_hang_each_get_one_long_wait_and_then_the_error_is_fatal(
    faults, monkeypatch, pause
):
    # Cooldowns go by the wall clock, which moves on between any two reads.
    monkeypatch.setattr(time, "time", itertools.count(time.time(), pause).__next__)
    adapter, a, _, _ = three_models(faults, cooldown=0.001)
    session = adapter.session()
    errors = events(session, "error")
    for name in "abc":
        faults.hang(f"{name}.update")
    a.disconnect()
    await settle(10 + 2 * 120 + 5)
    assert [error.recoverable for error in errors] == [True, False]
    assert (faults.opened["b"], faults.opened["c"], faults.still_open) == (2, 1, [])


@pytest.mark.parametrize("third", ["fails", "is as slow"])
async def test_a_slow_start_is_waited_for_when_no_model_is_quicker(faults, third):
    adapter, a, _, _ = three_models(faults)
    session = adapter.session()
    errors, reconnects = events(session, "error"), events(session, "session_reconnected")
    faults.delay("b.update", 25)
    faults.fail("c.open") if third == "fails" else faults.delay("c.update", 25)
    a.disconnect()
    await settle(40)
    assert ([error.recoverable for error in errors], len(reconnects)) == ([True], 1)
    assert len(faults.still_open) == 1


@pytest.fixture
def wall_clock(monkeypatch):
    """Upstream's cooldown is on `time.time`, which this ties to virtual time once it is called."""

    def follow_the_loop():
        loop, began = asyncio.get_running_loop(), time.time()
        monkeypatch.setattr(time, "time", lambda: began + loop.time())

    return follow_the_loop


async def never_connect(*models, seconds):
    """As OpenAI's plugin does: the session opens, redials in vain, and gives up after 44 s."""
    for _ in range(seconds // 44):
        await settle(10)
        dialling = [model for model in models if model.sessions]
        for model in dialling:
            error = llm.RealtimeModelError(
                timestamp=0, label=model.label, error=TimeoutError(), recoverable=True
            )
            model.sessions[0].emit("error", error)
        await settle(34)
        for model in dialling:
            model.disconnect()
    await settle()


@regression
async def test_a_swap_gets_past_models_that_open_and_never_connect(faults, wall_clock):
    wall_clock()
    adapter, a, b, _ = three_models(faults)
    session = adapter.session()
    await session.update_chat_ctx(context("hello"))
    await never_connect(a, b, seconds=300)
    assert (faults.still_open, faults.opened["a"], faults.opened["b"]) == (["c"], 1, 1)
    assert texts(session) == ["hello"]


@regression
async def test_when_no_model_connects_the_error_is_fatal(faults, wall_clock):
    wall_clock()
    adapter, *models = three_models(faults)
    session = adapter.session()
    errors = events(session, "error")
    await never_connect(*models, seconds=3 * 44 + 1)
    assert [error.recoverable for error in errors] == [True] * 5 + [False]


@pytest.mark.parametrize("backup", ["has answered", "was never needed"])
async def test_a_primary_gets_another_turn_once_the_backup_has_been_up(faults, wall_clock, backup):
    wall_clock()
    a, b = (fakes.RealtimeModel(faults, name=name) for name in "ab")
    session = llm.RealtimeModelFallbackAdapter([a, b]).session()
    errors = events(session, "error")
    await settle(10)
    a.disconnect()
    await settle(12 if backup == "has answered" else 600)
    if backup == "has answered":
        await session.generate_reply()
        await settle()
    b.disconnect()
    await settle()
    assert (faults.still_open, [error.recoverable for error in errors]) == (["a"], [True, True])


async def test_a_primary_that_has_worked_is_tried_again_after_a_dead_backup(faults, wall_clock):
    wall_clock()
    a, b = (fakes.RealtimeModel(faults, name=name) for name in "ab")
    session = llm.RealtimeModelFallbackAdapter([a, b]).session()
    await session.generate_reply()
    await settle()
    a.disconnect()
    await never_connect(b, seconds=44)
    assert faults.still_open == ["a"]


async def test_with_no_cooldown_a_brief_outage_is_ridden_out(faults):
    model = fakes.RealtimeModel(faults)
    session = llm.RealtimeModelFallbackAdapter([model], cooldown=0).session()
    errors = events(session, "error")
    for _ in range(5):
        model.disconnect()
        await settle(2)
    assert ([error.recoverable for error in errors], len(model.sessions)) == ([True] * 5, 1)


@regression
async def test_a_reply_that_was_cut_is_given_by_the_first_model_that_works(faults):
    adapter, a, b, _ = three_models(faults)
    async with fakes.offline_session(faults, llm=adapter, stt=None) as session:
        await session.start(Agent(instructions=""))
        faults.hang("a.frame")
        faults.fail("b.reply", llm.RealtimeError("timed out"))
        session.generate_reply(user_input="one")
        await reached(faults, "a.frame")
        await settle(0.05)
        a.disconnect()
        await reached(faults, "b.reply")
        await settle(5)
        b.disconnect()
        await settle(5)
        assert faults.visits("c.reply") == 1


@regression
@pytest.mark.parametrize("moment", ["a.close", "b.update"])
async def test_updates_during_a_swap_are_kept(faults, moment):
    adapter, a, b, _ = three_models(faults)
    session = adapter.session()
    await session.update_chat_ctx(context("old"))
    faults.delay(moment, 0.5, times=1)
    faults.hang("a.update")
    a.disconnect()
    await reached(faults, moment)
    await ends_within(1, session.update_chat_ctx(context("old", "new")))
    await ends_within(1, session.update_instructions("Be brief."))
    await settle(2)
    assert (texts(b.sessions[0]), b.sessions[0].instructions) == (["old", "new"], "Be brief.")


@regression
@pytest.mark.parametrize("restart", ["during the close", "after the close"])
async def test_a_restart_around_a_close_leaves_nothing_open(faults, restart):
    adapter, *_ = three_models(faults)
    session = adapter.session()
    faults.delay("a.close", 0.5, times=1)
    if restart == "after the close":
        await session.aclose()
    restarting = asyncio.create_task(adapter.restart_session())
    await reached(faults, "a.close")
    if restart == "during the close":
        await session.aclose()
    await ends_within(2, restarting)
    assert (faults.still_open, other_tasks()) == ([], set())


@regression
async def test_a_primary_that_cannot_open_is_skipped(faults):
    adapter, *_ = three_models(faults)
    changes = events(adapter, "realtime_availability_changed")
    faults.fail("a.open")
    async with fakes.offline_session(faults, llm=adapter, stt=None) as session:
        [outcome] = await asyncio.gather(
            session.start(Agent(instructions="")), return_exceptions=True
        )
        assert outcome is None
        assert "b" in faults.still_open
    assert [(c.realtime_model.label, c.available) for c in changes] == [("a", False)]


async def test_an_update_that_the_backup_refuses_does_not_discard_it(faults):
    adapter, a, _, _ = three_models(faults)
    session = adapter.session()
    faults.delay("b.update", 0.5)
    a.disconnect()
    await reached(faults, "b.update")
    faults.fail("b.update", llm.RealtimeError("timed out"))
    await session.update_chat_ctx(context("new"))
    await settle(2)
    assert faults.still_open == ["b"]


async def test_a_healthy_restart_closes_before_it_opens(faults):
    adapter, a, _, _ = three_models(faults)
    session = adapter.session()
    reconnects = events(session, "session_reconnected")
    faults.delay("a.close", 0.5)
    await adapter.restart_session()
    assert (len(a.sessions), faults.closed["a"], len(reconnects)) == (1, 1, 1)


async def test_a_call_carries_on_after_a_swap(faults):
    adapter, a, b, _ = three_models(faults)
    async with fakes.offline_session(faults, llm=adapter, stt=None) as session:
        await session.start(Agent(instructions=""))
        await session.generate_reply(user_input="one")
        a.disconnect()
        await settle()
        await session.generate_reply(user_input="two")
        assert [text for text in texts(b.sessions[0]) if len(text) == 3] == ["one", "two"]
    assert (faults.still_open, other_tasks()) == ([], set())


@pytest.mark.parametrize("seed", range(40))
async def test_random_outages_restarts_and_updates(faults, seed):
    rng = random.Random(seed)
    adapter, *models = three_models(faults, cooldown=0)
    session, said, tasks = adapter.session(), [], []
    errors = events(session, "error")
    for n in range(12):
        model, move = rng.choice(models), rng.random()
        if move < 0.3:
            model.disconnect()
        elif move < 0.5:
            point = f"{model.label}.{rng.choice(['update', 'close'])}"
            faults.delay(point, rng.choice([0.3, 3]), times=1)
        elif move < 0.7:
            tasks.append(asyncio.create_task(adapter.restart_session(switch_model=move < 0.6)))
        else:
            said.append(str(n))
            await session.update_chat_ctx(context(*said))
        await settle(rng.choice([0, 0.1, 2]))
    if seed % 2:
        await settle(60)
        if all(error.recoverable for error in errors):
            assert len(faults.still_open) == 1
            assert texts(session) == said
    await ends_within(10, session.aclose(), *tasks)
    assert (faults.still_open, other_tasks()) == ([], set())


async def test_a_reply_that_was_interrupted_is_not_asked_for_again_at_a_later_swap(faults):
    adapter, *_ = three_models(faults)
    session = fakes.offline_session(faults, llm=adapter)
    await session.start(Agent(instructions=""))
    faults.delay("a.reply", 2)
    faults.delay("a.frame", 1)
    session.generate_reply()
    await settle(2.5)
    await adapter.restart_session()
    await settle(0.5)
    session.interrupt()
    await settle(30)
    replies = faults.visits("a.reply")
    await adapter.restart_session()
    await settle(30)
    assert faults.visits("a.reply") == replies
    await session.aclose()


@pytest.mark.parametrize("point", ["a.close", "a.update"])
async def test_a_slow_restart_stays_on_its_model_with_one_session_at_a_time(faults, point):
    adapter, *_ = three_models(faults)
    session = adapter.session()
    faults.delay(point, 15, times=1)
    restart = asyncio.create_task(adapter.restart_session())
    await settle(14)
    assert faults.still_open == ["a"]
    await restart
    assert (faults.still_open, faults.unvisited) == (["a"], [])
    await session.aclose()
