"""What both worker programs need in order to run under a test."""

import json
import os
from pathlib import Path

from livekit.agents import get_job_context

SERVER_OPTIONS = {
    "host": "127.0.0.1",
    "port": 0,
    "num_idle_processes": 1,
    "initialize_process_timeout": 120,
    "load_fnc": lambda: 0.0,
}


def job_plan():
    return json.loads(get_job_context().job.metadata)


def note(what, detail=None):
    """Tell the test, which reads it with `noted(what)`."""
    with Path(os.environ["WORKER_FOLDER"], get_job_context().job.id).open("a") as file:
        print(json.dumps([what, detail]), file=file)


def note_turns(session):
    session.on("user_state_changed", lambda event: note("caller", event.new_state))
    session.on("agent_state_changed", lambda event: note("agent", event.new_state))
