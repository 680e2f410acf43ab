"""An avatar takes the agent's audio, and never reports that it has played any."""

import pytest

from room.call import SHORT_BUDGET, SHORT_CLOSE
from room.stage import GREETING


async def call_with_avatar(stage):
    call = await stage.dispatch(
        replies=[GREETING],
        avatar="avatar",
        room_options={"audio_output": False},
        budget=SHORT_BUDGET,
        ends_with_session=True,
    )
    await call.reach("started")
    await call.room.join("avatar", microphone=False, kind="AGENT")
    await call.reach("audio for the avatar", lambda: call.room.streams["lk.audio_stream"])
    return call


async def test_the_caller_leaves(stage):
    call = await call_with_avatar(stage)
    await call.hang_up()
    await call.reach("the interruption", lambda: call.room.seen["lk.clear_buffer"])
    await call.assert_closes("participant_disconnected", within=SHORT_CLOSE)
    await call.assert_ends_and_delivers()


@pytest.mark.regression
async def test_the_session_shuts_down_once_the_agent_has_finished_speaking(stage):
    call = await call_with_avatar(stage)
    await call.cue("shut_down")
    await call.reach("shutting down")
    await call.assert_closes("user_initiated", within=SHORT_CLOSE)
    await call.assert_ends_and_delivers()
