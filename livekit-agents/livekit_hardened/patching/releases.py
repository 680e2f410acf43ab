"""Upstream's release numbers."""

import functools
import re
import sys


def parse_release(release: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", release)[:3])


@functools.cache
def upstream_is_at_least(release: str) -> bool:
    return parse_release(sys.modules["livekit.agents"].__version__) >= parse_release(release)
