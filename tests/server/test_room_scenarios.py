"""The tests of tests/room that need no fault inside the server."""

# ruff: noqa: F401, F403
import pytest

from room.test_call import *
from room.test_example import *
from room.test_hang_up import (
    test_a_slow_card_charge_is_paid_and_reported,
    test_delete_room_on_close_ends_the_job,
    test_delete_room_on_close_waits_for_a_slow_tool,
    test_during_a_stuck_tool,
    test_while_the_agent_speaks,
    test_while_the_caller_speaks,
)
from room.test_job_end import *
from room.test_job_end import test_a_tool_disconnects_from_the_room
from room.test_outage import *

# This server ends the job itself once the agent has left, which can rescue stock.
pytest.mark.fixes_on(test_a_tool_disconnects_from_the_room)
