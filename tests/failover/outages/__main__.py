"""Searches seeds for a broken invariant, or explains one. In `tests/`:

python -m failover.outages 0 2000    # the seeds from 0 to 1999
python -m failover.outages 17        # one call, without the outages that its breach does not need
"""

import asyncio
import contextlib
import sys
import time


def virtual_clock():
    with contextlib.suppress(RuntimeError):
        return 1e9 + asyncio.get_running_loop().time()
    return 1e9


def main(*numbers):
    # Upstream times turns and orders the history by these, which it binds at import.
    time.time = time.perf_counter = virtual_clock
    from failover.outages.search import explain, search

    return explain(*numbers) if len(numbers) == 1 else search(range(*numbers))


sys.exit(main(*map(int, sys.argv[1:])))
