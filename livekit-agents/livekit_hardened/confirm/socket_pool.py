"""A `ConnectionPool` of scripted sockets."""

import itertools

from livekit.agents import utils


def pool_of(faults):
    numbers = itertools.count()

    async def connect(timeout):
        await faults.at("handshake")
        faults.opened["socket"] += 1
        return next(numbers)

    async def close(socket):
        await faults.at("close")
        faults.closed["socket"] += 1

    return utils.ConnectionPool(connect_cb=connect, close_cb=close)
