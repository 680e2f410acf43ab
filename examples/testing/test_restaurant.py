import pytest
from livekit import agents
from livekit.plugins.faults import Call, ToolCall

from restaurant import diary, server

pytestmark = pytest.mark.asyncio

# These two releases drop the result of a tool if the caller hangs up before the reply to it.
KNOWN = ["the history lacks its result"] if agents.__version__ in ("1.6.4", "1.6.5") else []


@pytest.fixture(autouse=True)
def empty_diary():
    diary.clear()


async def book_a_table(call):
    await call.say("A table on Monday, please.", ToolCall("book", {"day": "Monday"}), "What name?")
    await call.say("Ada.", ToolCall("record_name", {"name": "Ada"}), "See you on Monday.")


async def test_a_booking():
    async with Call(server, greeting="Good evening.") as call:
        await book_a_table(call)
    assert call.heard == ["Good evening.", "What name?", "See you on Monday."]
    assert max(call.dead_air) < 5
    assert diary == ["Ada on Monday"]
    assert call.outcome == "success"
    assert call.callbacks == ["on_session_end", "save_transcript"]


async def test_the_backup_model_answers():
    async with Call(server) as call:
        call.faults.fail("llm.request")
        assert await call.say("Are you open?", "Until ten.") == "Until ten."


async def test_hanging_up_keeps_the_booking():
    async with Call(server) as call:
        call.hang_up_at("tool record_name returned")
        await book_a_table(call)
    assert diary == ["Ada on Monday"]


async def test_beside_session_run():
    async with Call(server) as call:
        call.script("Until ten.")
        result = await call.session.run(user_input="Are you open?")
        result.expect.next_event().is_message(role="assistant")


async def test_hanging_up_at_every_moment():
    def check(call):
        if "tool record_name returned" in call.moments:
            assert diary == ["Ada on Monday"]

    await Call(server, allow=KNOWN).sweep(
        book_a_table, before=lambda call: diary.clear(), check=check
    )


async def test_the_backup_covers_for_the_first_model_at_every_moment():
    def check(call):
        assert diary == ["Ada on Monday"]

    await Call(server, max_dead_air=15).sweep_faults(
        book_a_table,
        before=lambda call: diary.clear(),
        check=check,
        providers="llm",
        how=["fails", "stalls"],
        for_good=True,
    )
