"""The worker under test. Each job's metadata says what goes wrong in it.

Usage: program.py start, with the server's options as JSON in WORKER_OPTIONS. Everything that a job
delivers becomes a line in the file `$WORKER_FOLDER/<job id>`.
"""

import asyncio
import json
import os
import threading
import time
from pathlib import Path

from livekit import rtc
from livekit.agents import (
    Agent,
    AgentServer,
    JobExecutorType,
    RunContext,
    cli,
    function_tool,
    get_job_context,
    telemetry,
)
from livekit.agents.voice.recorder_io import RecorderIO
from livekit.agents.voice.remote_session import RoomSessionTransport, SessionHost
from livekit.plugins.faults import Faults, ToolCall, offline_session
from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import livekit_hardened
from livekit_hardened.runtime import budgets


def note(context, what, detail=None):
    with Path(os.environ["WORKER_FOLDER"], context.job.id).open("a") as file:
        print(json.dumps([what, detail]), file=file)


class Clerk(Agent):
    def __init__(self, faults):
        super().__init__(instructions="")
        self.faults = faults

    @function_tool
    async def charge(self, context: RunContext, way: str):
        """Charge the card, in one of the ways that applications do."""
        job = get_job_context()

        async def pay():
            await self.faults.at("bank")
            note(job, "paid")
            return "Paid."

        if way == "uninterruptible":
            context.disallow_interruptions()
        if way in ("plain", "uninterruptible"):
            return await pay()
        payment = asyncio.create_task(pay())
        if way == "awaited by a callback":

            async def wait_for_payment():
                await payment

            job.add_shutdown_callback(wait_for_payment)
        return await asyncio.shield(payment)

    async def on_exit(self):
        note(get_job_context(), "on_exit")
        try:
            await self.faults.at("on_exit")
        finally:
            await self.faults.at("on_exit finally")


async def start_upload():
    context = get_job_context()
    threading.Thread(target=lambda: (time.sleep(7), note(context, "uploaded"))).start()


def script(faults, plan):
    for point, fault in plan.get("faults", {}).items():
        if isinstance(fault, (int, float)):
            faults.delay(point, fault)
        elif fault == "block a thread":
            faults.call(point, lambda: asyncio.to_thread(time.sleep, 1000))
        elif fault == "upload in a thread":
            faults.call(point, start_upload)
        elif fault == "cancelled":
            faults.fail(point, asyncio.CancelledError())
        else:
            getattr(faults, fault)(point)


class Transport(RoomSessionTransport):
    async def close(self):
        await get_job_context().proc.userdata["faults"].at("host")
        await super().close()


def unhashable(base, context, name):
    members = {"__hash__": None, "force_flush": lambda *_: note(context, "flushed", name)}
    return type("Unhashable", (base,), members)()


async def on_session_end(context):
    await context.proc.userdata["faults"].at("on_session_end")
    if second := context.proc.userdata.get("note taker"):
        note(context, "notes", (await second.say("Noted.")).chat_items[-1].text_content)
    items = context.make_session_report().chat_history.items
    note(context, "on_session_end", [i.output for i in items if i.type == "function_call_output"])


async def entrypoint(context):
    plan = json.loads(context.job.metadata)
    faults = context.proc.userdata["faults"] = Faults()
    note(context, "fixes", {fix.name: fix.state for fix in livekit_hardened.status()})
    note(context, "pid", os.getpid())
    if plan.get("own tracer"):
        provider = TracerProvider()
        exporter = OTLPSpanExporter(f"{os.environ['LIVEKIT_OBSERVABILITY_URL']}/own/traces")
        provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=1e6))
        telemetry.set_tracer_provider(provider)

    if plan.get("unhashable providers"):
        trace.set_tracer_provider(unhashable(trace.NoOpTracerProvider, context, "tracer"))
        metrics.set_meter_provider(unhashable(metrics.NoOpMeterProvider, context, "meter"))

    async def billing():
        await faults.at("billing")
        note(context, "billing")

    async def webhook(reason):
        await faults.at("webhook")
        note(context, "webhook")

    context.add_shutdown_callback(billing)
    context.add_shutdown_callback(webhook)
    context.tagger.success("booked")

    sessions = []
    for n in range(plan.get("sessions", 1)):
        replies = [ToolCall("charge", {"way": plan.get("charge")})]
        session = offline_session(faults, replies, session_close_transcript_timeout=0)
        sessions.append(session)
        if plan.get("bad close handler"):
            session.on("close", lambda event: len(event))
        session.on("close", lambda event: note(context, "close", event.reason.value))
        session.on("close", lambda: note(context, "closed at", time.time()))
        await session.start(Clerk(faults), record=n == 0 and plan.get("record", True))
        await session.say("Hello.")

    async def close_again():
        for _ in range(5):
            await sessions[0].aclose()
        note(context, "closed again")

    async def own_task():
        try:
            await faults.at("own task")
        finally:
            await faults.at("own task finally")
            note(context, "cleaned up")

    if plan.get("takes notes"):
        context.proc.userdata["note taker"] = sessions[-1]
    if plan.get("host"):  # a session starts one only in a connected room
        context._session_host = SessionHost(Transport(context.room))
        await context._session_host.start()
    if plan.get("close again"):
        context.add_shutdown_callback(close_again)
    script(faults, plan)
    if plan.get("charge"):
        sessions[0].generate_reply(user_input="Pay.")
        await faults.reached("bank")
        note(context, "hung up at", time.time())
        sessions[0].shutdown(drain=False)
    context.proc.userdata["task"] = asyncio.create_task(own_task())
    note(context, "ready")
    if plan.get("ends itself"):
        context.shutdown()
    await faults.at("entrypoint")


async def close_recorder(self, _close=RecorderIO.aclose):
    await get_job_context().proc.userdata["faults"].at("recorder")
    await _close(self)


def room_is_connected(self):
    """The first thing that disconnect() asks, and the way to make it fail without a server."""
    if context := get_job_context(required=False):
        context.proc.userdata["faults"].passes("room")
    return False


RecorderIO.aclose = close_recorder
budgets.UNASKED_PATIENCE = 18  # five minutes otherwise; a longer session_end_timeout still counts
rtc.Room.isconnected = room_is_connected

options = json.loads(os.environ["WORKER_OPTIONS"])
options["job_executor_type"] = JobExecutorType(options.pop("executor"))
server = AgentServer(
    host="127.0.0.1",
    port=0,
    num_idle_processes=1,
    initialize_process_timeout=120,
    load_fnc=lambda: 0.0,
    **options,
)
server.rtc_session(entrypoint, on_session_end=on_session_end)

if __name__ == "__main__":
    cli.run_app(server)
