"""Prints the events and history of a slow but healthy call. Run with the fixes off and on."""

import json
import sys
from pathlib import Path

from livekit.plugins.faults import Faults, ToolCall, run

sys.path.insert(0, str(Path(__file__).parent.parent))

from midcall.stall_rig import Line
from support import now

EVENTS = ("agent_state_changed", "user_state_changed", "speech_created", "function_tools_executed")


async def trace():
    faults, log = Faults(), []
    tools = [ToolCall(name) for name in ("look_up", "survey", "record", "transfer")]
    call = Line(faults, ["Yes.", tools[0], "Found.", *tools[1:3], "Thanks.", tools[3]])
    for name in (*EVENTS, "conversation_item_added", "error"):
        call.session.on(name, lambda e: log.append([e.type, getattr(e, "new_state", ""), now()]))
    faults.delay("tool", 25)
    await call.start()
    for said in ("one", "ignore me", "two", "three", "Ann", "four"):
        await call.says(said)
    await call.session.aclose()
    history = [[i.type, getattr(i, "text_content", "")] for i in call.session.history.items]
    # Upstream takes real time off its endpointing delay.
    return {"events": [[*event, round(at / 5)] for *event, at in log], "history": history}


print(json.dumps(run(trace())))
