"""examples/worker.py, as it is shipped."""

from room.call import PATIENCE

BOOKING = ["book", {"day": "Friday", "guests": 2}]
CONFIRMATION = "Your table is booked."


def assert_delivered(call, verdict):
    assert (call.reports, call.outcomes) == (1, 1), call.log
    assert call.cloud.verdicts[call.id] == verdict
    assert call.log.count("the transcript has") == 1
    assert call.log.count("usage to bill") == 1
    assert "Traceback" not in call.log


async def test_it_takes_a_booking_and_stops_within_its_grace_period(stage):
    worker = await stage.start_worker("example_program.py")
    booked = await stage.greeted_call(BOOKING, CONFIRMATION, worker=worker)
    await booked.speak()
    await booked.hear(CONFIRMATION)
    await booked.room.leave("caller")
    await booked.ends_within(PATIENCE)
    assert booked.status == "JS_SUCCESS", booked.log
    assert_delivered(booked, "success")
    [result] = booked.history("function_call_output")
    assert result["output"] == "Booked for 2 on Friday."

    cut_short = await stage.greeted_call(worker=worker)
    assert await worker.stops_within(30), worker.log
    assert_delivered(cut_short, "fail")
