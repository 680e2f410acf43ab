"""Our logger, and the one guard against our own bugs."""

import logging
from collections.abc import Callable

# Under upstream's logger, so that the worker's log level and handlers apply.
logger = logging.getLogger("livekit.agents.hardened")


def log_own_error(place: str) -> None:
    """For the `except` block that stands in for `guard` in what runs for every frame or task."""
    logger.exception("internal error in livekit-agents-hardened, in %s; carrying on", place)


class guard:
    """A bug of ours in this block is reported, and costs the call nothing."""

    def __init__(self, place: str, report: Callable[[str], object] = log_own_error) -> None:
        self._place, self._report = place, report

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if is_ours := isinstance(error, Exception):
            self._report(self._place)
        return is_ours
