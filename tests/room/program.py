"""The worker under test. Each job's metadata is its plan, with any of these keys:

replies                what the LLM answers, in order; the first is the greeting
budget                 `drain` and `close`, in seconds
room_options           arguments for `RoomOptions`
avatar                 the identity that is sent the agent's audio
waits_for_participant  the entrypoint does so before it starts the session
ends_with_session      the `close` handler ends the job
stuck                  the provider, `llm` or `tts`, that hangs after the cue `break_provider`
outage_plan            arguments for `OutagePlan`
billing_takes          seconds, in the shutdown callback
bad_callback           an earlier shutdown callback raises
race                   the name of a function in races.py

In mid-call, the test sets the room's metadata to the name of a cue, which the job then runs.
"""

import asyncio
import json
import os
import time

from livekit import rtc
from livekit.agents import (
    Agent,
    AgentSession,
    cli,
    function_tool,
    get_job_context,
    room_io,
)
from livekit.agents.voice.avatar import DataStreamAudioOutput

from livekit_hardened import (
    OutagePlan,
    TeardownBudget,
    close_report,
    set_outage_plan,
    set_teardown_budget,
)
from room import races
from room.harness import LocalServer, job_plan, note, note_turns
from room.providers import session_options


class Clerk(Agent):
    def __init__(self):
        super().__init__(instructions="")

    async def on_enter(self):
        self.session.generate_reply()

    @function_tool
    async def wait_for_ever(self):
        """Never returns."""
        note("tool began")
        await asyncio.Future()

    @function_tool
    async def charge_card(self):
        """Slow, but healthy."""
        note("tool began")
        await asyncio.sleep(30)
        note("paid")
        return "Paid, receipt 42."

    @function_tool
    async def leave_room(self):
        """Ends the call from the agent's side."""
        await get_job_context().room.disconnect()
        note("left the room")


async def start(session):
    options = room_io.RoomOptions(**job_plan().get("room_options", {}))
    await session.start(Clerk(), room=get_job_context().room, room_options=options, record=True)


async def restart(session):
    await session.aclose()
    note("close report", str(close_report(session)))
    if (report := close_report(session)) and not report.complete:
        await session.aclose()
        note("close report", str(close_report(session)))
    try:
        await start(session)
    except Exception as error:
        note("restart", repr(error))
    else:
        note("restart", "ok")


async def shut_down(session):
    session.shutdown(drain=True)
    note("shutting down")


async def fill_data_channel(session):
    """Sends succeed until the SDK's buffer is full, which a short call would not achieve."""
    agent = get_job_context().room.local_participant
    try:
        while True:
            await asyncio.wait_for(agent.publish_data(bytes(14_000)), 3)
    except asyncio.TimeoutError:
        note("data channel full")


async def break_provider(session):
    getattr(session, job_plan()["stuck"]).hang()
    note("provider broken")


CUES = {cue.__name__: cue for cue in (restart, shut_down, fill_data_channel, break_provider)}


def follow_cues(room, session):
    tasks = []

    @room.on("room_metadata_changed")
    def run(old, new):
        tasks.append(asyncio.create_task(CUES[new](session)))


def note_room_events(room):
    room.on("participant_disconnected", lambda _: note("caller left at", time.monotonic()))
    room.on("disconnected", lambda why: note("disconnected", rtc.DisconnectReason.Name(why)))
    room.on("track_subscribed", lambda *_: note("microphone"))
    room.on("reconnecting", lambda: note("reconnecting"))
    room.on("reconnected", lambda: note("reconnected"))


async def on_session_end(context):
    note("on_session_end")


async def bad_callback():
    raise RuntimeError("the callback is broken")


async def bill():
    note("billing began")
    await asyncio.sleep(job_plan().get("billing_takes", 0))
    note("billing")


async def entrypoint(context):
    plan, room = job_plan(), context.room
    session = AgentSession(**session_options(plan.get("replies", ())))
    if budget := plan.get("budget"):
        set_teardown_budget(session, TeardownBudget(*budget))
    if outage_plan := plan.get("outage_plan"):
        set_outage_plan(session, OutagePlan(**outage_plan))
    if race := plan.get("race"):
        getattr(races, race)(room)
    note("pid", os.getpid())
    note_turns(session)
    note_room_events(room)
    follow_cues(room, session)
    if plan.get("bad_callback"):
        context.add_shutdown_callback(bad_callback)
    context.add_shutdown_callback(bill)

    @session.on("close")
    def on_close(event):
        note("closed at", time.monotonic())
        note("close", event.reason.value)
        context.tagger.success("served")
        if plan.get("ends_with_session"):
            context.shutdown()

    if plan.get("waits_for_participant"):
        await context.connect()
        asyncio.get_running_loop().call_soon(note, "waiting for a participant")
        await context.wait_for_participant()
    if avatar := plan.get("avatar"):
        await context.connect()
        session.output.audio = DataStreamAudioOutput(room, destination_identity=avatar)
    await start(session)
    note("started")


server = LocalServer(**json.loads(os.environ["WORKER_OPTIONS"]))
server.rtc_session(entrypoint, on_session_end=on_session_end)

if __name__ == "__main__":
    cli.run_app(server)
