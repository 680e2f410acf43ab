"""Audio and signalling work, and nothing that the agent sends as data is acknowledged."""

import pytest

from room.call import PATIENCE, SHORT_BUDGET, SHORT_CLOSE
from worker.cloud import until


async def stalled_call(stage, during, **plan):
    call = await stage.greeted_call(
        "and " * 200 if during == "a reply" else ["wait_for_ever"], **plan
    )
    call.room.network.drops_data = True
    await call.cue("fill_data_channel")
    await call.reach("data channel full")
    heard = call.room.heard
    await call.speak()
    if during == "a reply":
        await call.hear_audio_since(heard + 0.5)
    else:
        await call.reach("tool began")
    return call


async def test_the_caller_leaves(stage):
    call = await stalled_call(stage, "a reply", budget=SHORT_BUDGET, ends_with_session=True)
    await call.hang_up()
    await call.assert_closes("participant_disconnected", within=SHORT_CLOSE)
    await call.assert_ends_and_delivers()


@pytest.mark.parametrize(
    "during", ["a reply", pytest.param("a stuck tool", marks=pytest.mark.regression)]
)
async def test_the_session_is_closed_and_started_again(stage, during):
    """The tool uses up `drain`, so the session host is cut short while it waits to send."""
    call = await stalled_call(stage, during, budget=(8, 3))
    await call.cue("restart")
    await until(lambda: call.noted("restart"), PATIENCE)
    assert call.noted("restart") == ["ok"], "\n".join(call.noted("close report"))
    await call.room.delete()
    await call.assert_ends_and_delivers(sessions=2)
