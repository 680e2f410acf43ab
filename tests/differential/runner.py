"""A process that holds calls. It reads a plan from each line, and answers with its ledger."""

import asyncio
import contextlib
import json
import logging
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor

from differential.plans import Plan


def virtual_wall_clock():
    with contextlib.suppress(RuntimeError):
        return 1e9 + asyncio.get_running_loop().time()
    return 1e9


class NoThreads(ThreadPoolExecutor):
    """Virtual time passes at the real pace while a thread works, which differs between runs."""

    def submit(self, function, *args):
        future = Future()
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)
        return future


class LoggedOnly(logging.Handler):
    """Writes down what shows nowhere else: our own bugs, and on stock a failed handoff."""

    call = None

    def emit(self, record):
        if record.getMessage().startswith("internal error"):
            self.call.ledger.note("log", self.format(record))
        elif record.getMessage() == "Error in _update_activity_task":
            self.call.ledger.note("script", "handoff fails")


def main():
    # Upstream times turns and orders the history by the wall clock, which it binds at import.
    time.time = virtual_wall_clock
    from livekit.plugins import faults as fakes

    from differential.call import Call

    logging.getLogger().addHandler(log := LoggedOnly())

    async def hold(plan):
        asyncio.get_running_loop().set_default_executor(NoThreads())
        log.call = Call(plan)
        print(json.dumps(await log.call.hold()), flush=True)

    for line in sys.stdin:
        # Stock can leave tasks that wait for one another, and cancelling those never ends.
        with contextlib.suppress(RecursionError):
            fakes.run(hold(Plan(**json.loads(line))))


if __name__ == "__main__":
    main()
