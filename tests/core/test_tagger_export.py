"""What the OpenTelemetry session report says about the outcome."""

import dataclasses

import pytest
from livekit.agents import Agent
from livekit.agents.observability import Tagger
from livekit.agents.telemetry import traces
from livekit.agents.voice.report import SessionReport
from livekit.plugins.faults import offline_session
from opentelemetry._logs import SeverityNumber
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor

RECORD = {"audio": False, "transcript": False, "traces": True, "logs": False}


@pytest.fixture
def export(monkeypatch, faults):
    exporter, provider = InMemoryLogRecordExporter(), LoggerProvider()
    provider.add_log_record_processor(SimpleLogRecordProcessor(exporter))
    monkeypatch.setattr(traces, "get_logger_provider", lambda: provider)

    async def export(tagger):
        async with offline_session(faults) as session:
            await session.start(Agent(instructions=""), record=RECORD)
        values = {"job_id": "job", "room_id": "room", "room": "room", "events": []}
        values |= {"options": session.options, "chat_history": session.history}
        if "recording_options" in {field.name for field in dataclasses.fields(SessionReport)}:
            values["recording_options"] = RECORD
        # No public call uploads a report outside a job. Without audio or a transcript, this one
        # only writes log records.
        await traces._upload_session_report(
            agent_name="agent",
            observability_url="http://127.0.0.1",
            report=SessionReport(**values),
            tagger=tagger,
            http_session=None,
        )
        return {log.log_record.body: log.log_record for log in exporter.get_finished_logs()}

    return export


@pytest.mark.regression(until="1.9.0")
async def test_a_call_that_fails_late_is_exported_as_an_error(export):
    tagger = Tagger()
    tagger.success("booked")
    tagger.add("lk.fail")
    records = await export(tagger)
    assert records["outcome"].attributes["outcome"] == {"outcome": "fail"}
    assert records["outcome"].severity_number == SeverityNumber.ERROR
    assert list(records["session report"].attributes["session.tags"]) == ["lk.fail"]


@pytest.mark.regression(until="1.9.0")
async def test_a_success_is_not_exported_with_the_reason_of_a_failure(export):
    tagger = Tagger()
    tagger.fail("no answer")
    tagger.add("lk.success")
    records = await export(tagger)
    assert records["outcome"].attributes["outcome"] == {"outcome": "success"}
    assert records["outcome"].severity_number == SeverityNumber.UNSPECIFIED


async def test_metadata_joins_an_outcome_and_its_reason(export):
    tagger = Tagger()
    tagger.fail("no answer")
    tagger.add("lk.fail", metadata={"rings": 9})
    records = await export(tagger)
    assert records["outcome"].attributes["outcome"] == {"outcome": "fail", "reason": "no answer"}
    assert records["tag"].attributes["tag"] == {"name": "lk.fail", "metadata": {"rings": 9}}
