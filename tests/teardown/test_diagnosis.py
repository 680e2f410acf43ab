"""An operator learns what was stuck from the report, the log, the spans and the metrics."""

import dataclasses
import gc
import json
import logging

import pytest
from livekit.agents import Agent, function_tool, telemetry
from livekit.plugins.faults import ToolCall, Toolset, offline_session
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from livekit_hardened import close_report
from support import our_logs, reached, settle

pytestmark = pytest.mark.usefixtures("drain_given")

SECRET = "4111 1111 1111 1111"


class Teller(Agent):
    def __init__(self, faults):
        super().__init__(instructions="", tools=[Toolset(faults, name="crm")])
        self.faults = faults

    @function_tool
    async def charge(self, card: str):
        """Charge a card."""
        await self.ask_the_bank(card)

    async def ask_the_bank(self, card):
        await self.faults.at("bank")


WAITING_LINE = Teller.ask_the_bank.__code__.co_firstlineno + 1


async def charging(faults):
    session = offline_session(faults, [ToolCall("charge", {"card": SECRET})])
    await session.start(Teller(faults))
    session.generate_reply(user_input=f"my card is {SECRET}")
    await reached(faults, "bank")
    return session


def step_named(report, name):
    [step] = [step for step in report.steps if step.name == name]
    return step


async def test_the_report_and_one_warning_name_the_tool_and_its_line(faults, caplog):
    faults.hang("bank")
    session = await charging(faults)
    assert close_report(session) is None
    await session.aclose()

    report = close_report(session)
    tool = step_named(report, "tool 'charge'")
    assert (report.forced, report.degraded, report.complete) == (True, True, True)
    assert (tool.outcome, tool.attempts, tool.duration) == ("cancelled", 1, pytest.approx(20))
    assert dataclasses.astuple(tool.location) == (__file__, WAITING_LINE, "ask_the_bank")
    assert step_named(report, "toolset 'crm'").outcome == "ok"

    [warning] = our_logs(caplog)
    assert warning.levelno == logging.WARNING
    assert warning.getMessage() == f"session close was degraded: {tool}"
    assert f"tool 'charge': cancelled after 20.00 s, at {__file__}:{WAITING_LINE}" in str(report)


async def test_the_report_is_immutable_deterministic_and_free_of_user_data(faults):
    faults.hang("bank")
    faults.fail("crm.close", ValueError(SECRET))
    texts = []
    for visit in (1, 2):
        session = await charging(faults)
        await reached(faults, "bank", times=visit)
        await session.aclose()
        texts.append((report := close_report(session)).to_json())
    assert texts[0] == texts[1]
    assert SECRET not in texts[0] + str(report) + repr(report)
    data = json.loads(texts[0])
    assert (data["complete"], data["degraded"], data["reason"]) == (False, True, "user_initiated")
    assert {"name": "toolset 'crm'", "error": "ValueError", "pending": True}.items() <= next(
        step for step in data["steps"] if step["outcome"] == "failed"
    ).items()
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.forced = False


async def test_a_close_handler_sees_the_report_so_far(faults):
    faults.hang("bank")
    session, seen = await charging(faults), []
    session.on("close", lambda: seen.append(close_report(session)))
    await session.aclose()
    assert (seen[0].finished, seen[0].degraded) == (False, True)
    assert step_named(seen[0], "tool 'charge'").outcome == "cancelled"


async def test_a_retry_counts_its_attempts(faults, caplog):
    faults.fail("crm.close", times=2)
    session = await charging(faults)
    for attempts, outcome in [(1, "failed"), (2, "failed"), (3, "ok"), (3, "ok")]:
        await session.aclose()
        step = step_named(close_report(session), "toolset 'crm'")
        assert (step.attempts, step.outcome) == (attempts, outcome)
    assert step_named(close_report(session), "Teller.on_exit").attempts == 1
    assert len(our_logs(caplog)) == 2


async def test_a_task_that_will_not_die_is_held_and_its_error_is_logged(faults, caplog):
    async def fail_in_the_end():
        await faults.at("stuck")
        raise ValueError("at last")

    faults.swallow_cancellation("stuck")
    faults.call("crm.close", fail_in_the_end)
    session = await charging(faults)
    await session.aclose()
    assert step_named(close_report(session), "toolset 'crm'").outcome == "stuck"
    del session
    gc.collect()
    faults.recover()
    await settle()
    record = our_logs(caplog)[-1]
    assert "toolset 'crm'" in record.getMessage()
    assert record.exc_info[1].args == ("at last",)


@pytest.fixture
def spans():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    telemetry.set_tracer_provider(provider)
    yield exporter
    telemetry.set_tracer_provider(trace.NoOpTracerProvider())


async def test_degraded_steps_are_error_spans_under_the_close(faults, spans):
    faults.hang("bank")
    faults.fail("crm.close", ValueError(SECRET))
    await (await charging(faults)).aclose()

    finished = spans.get_finished_spans()
    names = {span.context.span_id: span.name for span in finished}
    [close] = [span for span in finished if span.name == "session_close"]
    steps = [span for span in finished if span.name == "teardown_step"]
    assert names[close.parent.span_id] == "agent_session"
    assert {span.parent.span_id for span in steps} == {close.context.span_id}
    assert {span.status.status_code for span in steps} == {trace.StatusCode.ERROR}
    assert [span.attributes["lk.hardened.step"] for span in steps] == [
        "tool 'charge'",
        "toolset 'crm'",
    ]
    assert steps[0].attributes["code.line.number"] == WAITING_LINE
    assert SECRET not in "".join(span.to_json() for span in steps)


async def test_a_healthy_close_adds_no_span_and_no_log_line(faults, spans, caplog):
    caplog.set_level(logging.INFO)
    session = await charging(faults)
    await settle(5)
    caplog.clear()
    await session.aclose()
    finished = spans.get_finished_spans()
    [root] = [span for span in finished if span.name == "agent_session"]
    [on_exit] = [span for span in finished if span.name == "on_exit"]
    assert on_exit.context.trace_id == root.context.trace_id
    assert "teardown_step" not in {span.name for span in finished}
    assert caplog.records == []


async def test_metrics_count_closes_and_degraded_steps(faults):
    reader = InMemoryMetricReader()
    metrics.set_meter_provider(MeterProvider([reader]))  # a process can do this only once
    await (await charging(faults)).aclose()
    faults.fail("crm.close")
    await (await charging(faults)).aclose()

    points = {
        metric.name: metric.data.data_points
        for scope in reader.get_metrics_data().resource_metrics[0].scope_metrics
        for metric in scope.metrics
    }
    durations = points["lk.hardened.close.duration"]
    assert {point.attributes["degraded"]: point.count for point in durations} == {False: 1, True: 1}
    [degraded] = points["lk.hardened.close.degraded_steps"]
    assert (degraded.value, degraded.attributes["step"]) == (1, "toolset 'crm'")
