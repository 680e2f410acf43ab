"""A call on the fakes, for tests of what goes wrong in the middle of one."""

import asyncio
import logging

from livekit.plugins import faults as fakes

from call_rig import NO_TIMERS, CallRig
from support import our_logs


class Line(CallRig):
    def __init__(self, faults, replies=(), **options):
        super().__init__(faults, replies, **NO_TIMERS | options)


class EndingSTT(fakes.STT):
    """`hang_up()` ends its newest stream without an error, as a server's goodbye may."""

    def stream(self, **options):
        self.newest = stream = super().stream(**options)
        return stream

    def hang_up(self):
        self.newest._task.cancel()


async def cancelled_future():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


def restarts(caplog):
    lines = (record.getMessage() for record in our_logs(caplog, logging.WARNING))
    return [line for line in lines if " loop " in line]
