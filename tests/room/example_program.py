"""Runs examples/worker.py unchanged, with offline providers in place of LiveKit Inference."""

import importlib

from livekit import agents

from room.harness import LocalServer, job_plan, note_turns
from room.providers import session_options


class OfflineSession(agents.AgentSession):
    def __init__(self, **options):
        super().__init__(**options | session_options(job_plan()["replies"]))
        note_turns(self)

    async def start(self, agent, **options):
        """Only LiveKit Cloud asks for the report by itself."""
        return await super().start(agent, **options, record=True)


# At module level, so that job processes do it too.
agents.AgentSession, agents.AgentServer = OfflineSession, LocalServer
example = importlib.import_module("examples.worker")

if __name__ == "__main__":
    agents.cli.run_app(example.server)
