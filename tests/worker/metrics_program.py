"""A worker whose every call gives each metric something to count. Started like program.py."""

import asyncio
import json
import os

from livekit.agents import Agent, AgentServer, JobExecutorType, cli, function_tool, llm
from livekit.plugins.faults import LLM, Faults, ToolCall, offline_session
from opentelemetry import metrics
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

from livekit_hardened import TeardownBudget, on_stall, set_hedge_delay, set_teardown_budget


def export_only_when_flushed(url):
    reader = PeriodicExportingMetricReader(OTLPMetricExporter(url), export_interval_millis=1e9)
    metrics.set_meter_provider(MeterProvider([reader], shutdown_on_exit=False))


async def entrypoint(context):
    plan, faults = json.loads(context.job.metadata), Faults()
    if collector := plan.get("collector"):
        export_only_when_flushed(collector)

    @function_tool
    async def charge():
        """Charge the card."""
        await faults.at("bank")

    models = [LLM(faults, [ToolCall("charge")], name=name) for name in ("dead", "slow", "backup")]
    set_hedge_delay(adapter := llm.FallbackAdapter(models), 0.2)
    session = offline_session(faults, llm=adapter, session_close_transcript_timeout=0)
    stalled = asyncio.Event()
    on_stall(session, lambda stall: stall.cause == "tool" and stalled.set())
    if plan.get("troubled"):
        set_teardown_budget(session, TeardownBudget(drain=0.5))
        faults.fail("stt.open", ConnectionResetError(), times=1)
        faults.fail("dead.request")
        faults.hang("slow.request")
        faults.hang("bank")
    await session.start(Agent(instructions="", tools=[charge]), record=False)
    if plan.get("troubled"):
        await faults.reached("stt.open")
        session.input.audio.say("Pay.")
        await stalled.wait()
    else:
        await session.say("Hello.")
    context.shutdown()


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
server.rtc_session(entrypoint)

if __name__ == "__main__":
    cli.run_app(server)
