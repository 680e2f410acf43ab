"""Seconds from SIGTERM to a worker's exit, at the settings in docs/deploying.md.

Every hook and callback of its one job ignores cancellation. Exits 1 if that takes 30 s or more.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from worker.cloud import Cloud

BUDGETS = {"LIVEKIT_HARDENED_DRAIN_TIMEOUT": "8", "LIVEKIT_HARDENED_CLOSE_TIMEOUT": "3"}
OPTIONS = {"drain_timeout": 5, "session_end_timeout": 3, "shutdown_process_timeout": 8}
STUBBORN = dict.fromkeys(("on_exit", "on_session_end", "billing"), "swallow_cancellation")


async def main(folder):
    async with Cloud(folder).serving(BUDGETS, executor="process", **OPTIONS) as cloud:
        job = await cloud.start_job("AJ_stubborn", {"faults": STUBBORN})
        began = time.perf_counter()
        await cloud.stops_within(60)
        seconds = time.perf_counter() - began
    delivered = bool(job.noted("close") and job.noted("webhook") and job.reports)
    print(
        f"{'SIGTERM to exit, worst case':36}{f'the rest delivered: {delivered}':46}{seconds:.1f} s"
    )
    return seconds >= 30 or not delivered


with tempfile.TemporaryDirectory() as name:
    sys.exit(asyncio.run(main(Path(name))))
