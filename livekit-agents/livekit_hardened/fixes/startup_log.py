"""Not a defect: the worker logs one line, so that an operator can see which fixes it runs with."""

from livekit.agents import AgentServer

from ..patching import Patch
from ..settings import log_fixes


def plan(patch: Patch) -> None:
    patch.before(AgentServer, "run", lambda *args, **kwargs: log_fixes())
