"""A warm transfer cleans up however it ends."""

import asyncio

import pytest

from livekit_hardened.confirm.supervisor import Transfer
from livekit_hardened.confirm.support import ends_within, reached, settle


@pytest.mark.regression
async def test_the_phone_stops_ringing_when_the_caller_hangs_up(faults, monkeypatch):
    faults.delay("ring", 60)
    transfer = await Transfer(faults, monkeypatch).start()
    await reached(faults, "ring")
    closing = asyncio.ensure_future(transfer.session.aclose())
    await settle(0.5)

    assert transfer.deleted == ["call-human-agent"]
    await ends_within(1, closing)
    await transfer.supervisor.aclose()
