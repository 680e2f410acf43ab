"""Tasks that await the one before them."""

import asyncio

import pytest
from livekit.agents.voice.transcription import TranscriptSynchronizer
from livekit.plugins import faults as fakes

from call_rig import said, say
from midcall.turns import Clerk, assert_answers, await_cancelled_task
from support import ends_within, events, reached, settle


async def overlap(session, faults):
    faults.delay("a.on_turn", 3, times=1)
    await say(session, "first", 1)
    await say(session, "overlapping", 1)


@pytest.mark.regression
async def test_each_failed_turn_is_reported_once_and_none_closes_the_session(faults):
    session = fakes.offline_session(faults)
    errors, closes = events(session, "error"), events(session, "close")
    await session.start(agent := Clerk(faults, "a", allow_interruptions=False))
    for _ in range(5):
        await overlap(session, faults)
        await settle(5)

    assert [(e.source, e.error.type, e.error.recoverable) for e in errors] == 5 * [
        (agent, "turn_error", True)
    ]
    assert errors[0].model_dump(mode="json")["error"]["label"] == agent.label
    assert closes == []
    await assert_answers(session)
    await session.aclose()


@pytest.mark.regression
async def test_a_wait_for_idle_does_not_inherit_a_turns_error(faults):
    session = fakes.offline_session(faults)
    await session.start(Clerk(faults, "a", allow_interruptions=False))
    await overlap(session, faults)
    [outcome] = await asyncio.gather(session.wait_for_idle(), return_exceptions=True)
    assert not isinstance(outcome, BaseException)
    await session.aclose()


@pytest.mark.regression
async def test_an_error_handler_that_raises_harms_nothing(faults):
    session = fakes.offline_session(faults)
    session.on("error", lambda event: len(None))
    await session.start(Clerk(faults, "a", allow_interruptions=False))
    await overlap(session, faults)
    await settle(5)
    await assert_answers(session)
    await session.aclose()


@pytest.mark.regression(until="1.7.0")
async def test_a_cancelled_turn_does_not_cancel_the_later_ones(faults):
    session = fakes.offline_session(faults)
    await session.start(Clerk(faults, "a"))
    faults.call("a.on_turn", await_cancelled_task, times=1)
    await say(session, "first")
    await reached(faults, "a.on_turn")
    await assert_answers(session)
    await session.aclose()


@pytest.mark.regression
async def test_a_cancelled_end_of_a_pause_does_not_cancel_a_later_handoff(faults):
    session = fakes.offline_session(faults)
    await session.start(Clerk(faults, "a"))
    # As when a turn is cancelled while it awaits this task. No public call has that timing.
    session._activity._cancel_speech_pause_task = cancelled = asyncio.Future()
    cancelled.cancel()
    await say(session, "first")
    session.update_agent(Clerk(faults, "b"))
    await settle()
    assert faults.visits("b.on_enter") == 1
    await assert_answers(session)
    await session.aclose()


@pytest.mark.regression(until="1.8.3")
async def test_a_cancelled_wait_for_the_transcript_does_not_stop_it_for_good(faults):
    synchronizer = TranscriptSynchronizer(
        next_in_chain_audio=fakes.AudioOutput(faults), next_in_chain_text=None
    )
    waiting = asyncio.create_task(synchronizer.barrier())
    asyncio.get_running_loop().call_soon(waiting.cancel)  # once it waits for the rotation
    synchronizer.rotate_segment()
    await settle()

    waiting = asyncio.gather(synchronizer.barrier(), return_exceptions=True)
    synchronizer.rotate_segment()
    assert await waiting == [None]
    await ends_within(5, synchronizer.aclose())


async def test_overlapping_turns_still_run_one_at_a_time_in_order(faults):
    session = fakes.offline_session(faults)
    errors = events(session, "error")
    await session.start(Clerk(faults, "a"))
    await overlap(session, faults)
    assert faults.visits("a.on_turn") == 1
    await settle(10)
    assert said(session.history) == ["first", "overlapping", "All right then."]
    assert errors == []
    await session.aclose()
