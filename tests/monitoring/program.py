"""A worker whose jobs each hold one call. A job's metadata lists what goes wrong in it."""

import asyncio
import json
import os
import signal

from livekit.agents import (
    Agent,
    AgentServer,
    APIStatusError,
    JobExecutorType,
    cli,
    function_tool,
    llm,
)
from livekit.agents.voice.agent_session import SessionConnectOptions
from livekit.plugins.faults import LLM, Faults, ToolCall, offline_session
from opentelemetry import metrics
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

from livekit_hardened import TeardownBudget, on_stall, set_hedge_delay, set_teardown_budget


async def entrypoint(context):
    troubles, faults = json.loads(context.job.metadata), Faults()
    if "crash" in troubles:
        raise KeyError("a setting is missing")

    @function_tool
    async def charge():
        """Charge the card."""
        await faults.at("bank")
        return "Paid."

    # A provider's name is new to the worker if it is given here.
    primary = "newcomer" if "new provider" in troubles else "primary"
    models = [LLM(faults, [ToolCall("charge")], name=name) for name in (primary, "backup")]
    session = offline_session(
        faults,
        llm=(adapter := llm.FallbackAdapter(models)),
        session_close_transcript_timeout=0,
        conn_options=SessionConnectOptions(max_unrecoverable_errors=0),
    )
    over = asyncio.Event()
    session.on("close", lambda: over.set())
    session.on("agent_state_changed", lambda event: event.new_state == "speaking" and over.set())

    if "provider down" in troubles:
        faults.fail(f"{primary}.request")
    if "slow provider" in troubles:
        set_hedge_delay(adapter, 0.2)
        faults.delay("primary.request", 60, times=1)
    if "no voice" in troubles:
        faults.fail("tts.stream", APIStatusError("no credit", status_code=402))
    if "restart" in troubles:
        faults.fail("stt.open", ConnectionResetError(), times=1)
    if "stall" in troubles:
        faults.hang("bank")
        on_stall(session, lambda stall: stall.cause == "tool" and faults.recover("bank"))
    if "stuck tool" in troubles:
        set_teardown_budget(session, TeardownBudget(finish=0.2))
        faults.hang("bank")

    await session.start(Agent(instructions="", tools=[charge]), record=False)
    if "killed" in troubles:
        os.kill(os.getpid(), signal.SIGKILL)
    await faults.reached("stt.open")
    session.input.audio.say("Pay.")
    await (faults.reached("bank") if "stuck tool" in troubles else over.wait())
    context.shutdown()


options = json.loads(os.environ["WORKER_OPTIONS"])
options["job_executor_type"] = JobExecutorType(options.pop("executor"))
if collector := options.pop("collector", None):
    reader = PeriodicExportingMetricReader(OTLPMetricExporter(collector), 200)
    metrics.set_meter_provider(MeterProvider([reader]))
server = AgentServer(
    host="127.0.0.1",
    port=0,
    num_idle_processes=1,
    initialize_process_timeout=120,
    load_fnc=lambda: 0.0,
    **options,
)
server.rtc_session(entrypoint)

if __name__ == "__main__":
    cli.run_app(server)
