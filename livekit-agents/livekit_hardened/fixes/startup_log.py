"""Not a defect: the worker logs one line, so that an operator can see which fixes it runs with."""

from livekit.agents import AgentServer, __version__

from ..patching import Patch
from ..runtime.logs import logger
from ..runtime.status import states


def _log_fixes(*_: object, **__: object) -> None:
    by_state: dict[str, list[str]] = {}
    for fix in states.values():
        by_state.setdefault(fix.state, []).append(fix.name)
    lists = "; ".join(f"{state}: {', '.join(names)}" for state, names in by_state.items())
    logger.info("livekit-agents-hardened on livekit-agents %s; %s", __version__, lists)


def plan(patch: Patch) -> None:
    patch.before(AgentServer, "run", _log_fixes)
