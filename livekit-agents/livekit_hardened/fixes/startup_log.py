"""Not a defect: the worker logs one line, so that an operator can see which fixes it runs with."""

from typing import Any

from livekit.agents import AgentServer, __version__

from .. import status
from ..patching import Original, Patch
from ..settings import logger


def plan(patch: Patch) -> None:
    @patch.wrap(AgentServer, "run")
    async def run(original: Original, self: Any, **kwargs: Any) -> None:
        by_state: dict[str, list[str]] = {}
        for fix in status():
            by_state.setdefault(fix.state, []).append(fix.name)
        states = "; ".join(f"{state}: {', '.join(names)}" for state, names in by_state.items())
        logger.info("livekit-agents-hardened on livekit-agents %s; %s", __version__, states)
        await original(self, **kwargs)
