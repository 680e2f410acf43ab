"""Calls that a fix could easily harm, which a hundred seeds might miss."""

import pytest

from differential.plans import CARD, Plan

TWINS, PREWARM = "two tools share a name", "prewarm raises"
BOOKING = {"moves": [[2, "say", "book"]], "ends_during": "tool book", "ends_after": 1.003}
GOODBYE = {"seconds": {"on_exit first": 3.007}}
DETOUR = [[2, "say", "detour"], [4, "say", "yes"]]
TALKS_INTO_A_HANDOFF = [[2, "hand_off", ""], [0.503, "say", f"card {CARD}"]]

# The plan, and an entry of stock's which shows that the call went as its name says.
CALLS = {
    "a hang-up during a booking": (
        Plan(**BOOKING, seconds={"tool book": 25}, toolsets=["own", "session"]),
        "effects: tool book ends",
    ),
    "the room ends during a long tool": (
        Plan(**BOOKING, seconds={"tool book": 70}, in_job=True, ending="hang up"),
        "effects: tool book ends",
    ),
    "the room is deleted after a long goodbye": (
        Plan(
            moves=[[2, "say", "goodbye"]],
            seconds={"tool goodbye": 25},
            in_job=True,
            deletes_room=True,
        ),
        "effects: DeleteRoom *",
    ),
    "a slow text reply is drained": (
        Plan(
            text_only=True,
            moves=[[4, "type", "story"]],
            latency={"llm.chunk": 0.403},
            ending="drain",
            ends_after=1,
        ),
        "history: assistant: And so on.*on.",
    ),
    "a close during a slow setup": (
        Plan(toolsets=["own"], seconds={"setup first": 44}, ends_after=13),
        "effects: on_enter first ends",
    ),
    "work outlasts the limit": (
        Plan(**BOOKING, seconds={"tool book": 130}),
        "effects: tool book ends",
    ),
    "a second session takes notes": (
        Plan(in_job=True, takes_notes=True, ending="end job"),
        "effects: notes are taken",
    ),
    "a backup replaces a session that cannot start": (
        Plan(broken={"first": TWINS}, toolsets=["own"], in_job=True, deletes_room=True),
        "effects: on_enter backup ends",
    ),
    "words during a handoff": (
        Plan(**GOODBYE, moves=TALKS_INTO_A_HANDOFF),
        "events: user_input_transcribed card *",
    ),
    "words during a handoff to a mask in stt_node": (
        Plan(**GOODBYE, moves=TALKS_INTO_A_HANDOFF, next_agent="stt mask"),
        "events: user_input_transcribed card *",
    ),
    "words during a handoff from a mask in the turn hook": (
        Plan(**GOODBYE, moves=TALKS_INTO_A_HANDOFF, first_agent="turn mask"),
        "events: user_input_transcribed card *",
    ),
    "words after drain()": (
        Plan(moves=[[2, "drain", ""], [1, "say", f"card {CARD}"]]),
        "events: user_input_transcribed card *",
    ),
    "a yes before the question": (
        Plan(
            moves=[[2, "type", "pay"], [0.203, "say", "yes please"]],
            toolsets=["own"],
            seconds={"setup task": 1},
        ),
        "effects: on_enter task ends",
    ),
    "the PIN task cannot start": (
        Plan(first_agent="gated", broken={"task": TWINS}, moves=[[2, "say", "withdraw"]]),
        "tasks: task in a hook raises *",
    ),
    "the consent task cannot start": (
        Plan(broken={"task": PREWARM}, moves=[[2, "say", "pay"], [3, "say", "yes"]], in_job=True),
        "tasks: task in a tool raises *",
    ),
    "the next agent cannot start": (
        Plan(broken={"next": PREWARM}, moves=[[2, "say", "transfer"]], in_job=True),
        "script: handoff fails",
    ),
    "a hang-up while a task that shares a toolset is starting": (
        Plan(
            toolsets=["own", "shared"],
            moves=[[2, "say", "ask"]],
            seconds={"setup task": 3},
            ends_during="setup task",
            ends_after=1,
        ),
        "effects: shared toolset gains a user",
    ),
    "a realtime parent resumes while the caller gives the PIN": (
        Plan(
            providers="differential.providers:realtime",
            first_agent="gated",
            broken={"task": PREWARM},
            moves=[[1.788, "say", "pin 1234"]],
            latency={"realtime.update": 0.45},
        ),
        "tasks: task in a hook raises *",
    ),
    "a task that shares a toolset hands off to an agent that cannot start": (
        Plan(broken={"next": PREWARM}, toolsets=["shared"], moves=DETOUR),
        "script: handoff fails",
    ),
    "a close meets the handoff of a task that shares a toolset": (
        Plan(toolsets=["own", "shared"], moves=DETOUR, seconds={"aclose task": 28}, ends_after=9),
        "effects: aclose task ends",
    ),
    "a task hands off and completes": (
        Plan(moves=DETOUR, in_job=True, ending="hang up"),
        "effects: on_enter next ends",
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_goes_as_on_stock(compare, name):
    plan, evidence = CALLS[name]
    call = compare(plan)
    assert call.stock.find(evidence)
    assert not call.differences, str(call)
