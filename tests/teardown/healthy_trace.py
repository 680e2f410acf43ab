"""Prints what happens, and when, in several healthy closes. Run with the fix off and on."""

import json
import sys
from pathlib import Path

from livekit.plugins.faults import Faults, run

sys.path.insert(0, str(Path(__file__).parent.parent))

from support import now, settle
from teardown.contract import hang_up
from teardown.sites import Phone, calls

SCENES = {
    "idle": ([], False, {}),
    "speaking": ([Phone.playing], False, {}),
    "goodbye": ([Phone.goodbye], True, {}),
    "tool": ([calls("look_up")], True, {}),
    "nested task": ([Phone.delegated], False, {}),
    "handoff": ([Phone.hand_off], False, {}),
    "realtime": ([Phone.playing], False, {"realtime": True}),
}
POINTS = [
    *(f"{name}.on_exit" for name in ("agent", "task", "next")),
    *(f"{name}_tools.close" for name in ("agent", "task", "next", "session")),
    *("stt.close", "vad.close", "realtime.close", "agent.tool"),
]


async def trace(moves, drain, options):
    faults, log = Faults(), []
    phone = Phone(faults, **options)

    def note(what):
        log.append([what, round(now(), 2)])

    async def visit(point):
        note(point)
        await settle(1)

    for point in POINTS:
        faults.call(point, lambda point=point: visit(point))
    for event in ("close", "conversation_item_added", "agent_state_changed"):
        phone.session.on(event, lambda _, event=event: note(event))
    await phone.start()
    for move in moves:
        await move(phone)
    await settle(0.25)
    await hang_up(phone.session, drain=drain)
    note("returned")
    return log


print(json.dumps({name: run(trace(*scene)) for name, scene in SCENES.items()}))
