"""What both worker programs need in order to run under a test."""

import json
import math
import os
from pathlib import Path

from livekit.agents import AgentServer, get_job_context
from livekit.protocol.agent import JobStatus

SERVER_OPTIONS = {
    "host": "127.0.0.1",
    "port": 0,
    "num_idle_processes": 1,
    "initialize_process_timeout": 120,
    "load_fnc": lambda: 0.0,
    # Or it declines a job while it launches another, and no server offers a job twice.
    "load_threshold": math.inf,
}


class LocalServer(AgentServer):
    """Notes what passes between the worker and its server, which a real one does not show."""

    def __init__(self, **options):
        super().__init__(**options | SERVER_OPTIONS)

    async def _queue_msg(self, message):
        if message.HasField("update_job"):
            note("status", JobStatus.Name(message.update_job.status), message.update_job.job_id)
        await super()._queue_msg(message)

    async def _handle_termination(self, message):
        note("terminated", job_id=message.job_id)
        await super()._handle_termination(message)


def job_plan():
    return json.loads(get_job_context().job.metadata)


def note(what, detail=None, job_id=None):
    """Tell the test, which reads it with `noted(what)`."""
    with Path(os.environ["WORKER_FOLDER"], job_id or get_job_context().job.id).open("a") as file:
        print(json.dumps([what, detail]), file=file)


def note_turns(session):
    session.on("user_state_changed", lambda event: note("caller", event.new_state))
    session.on("agent_state_changed", lambda event: note("agent", event.new_state))
