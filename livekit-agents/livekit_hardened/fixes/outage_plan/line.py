"""Frees the caller's line, which a session's close alone leaves open."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from livekit import api, rtc
from livekit.agents import AgentSession, JobContext, get_job_context

from ...aio.waiting import now, wait_until
from ...runtime.logs import logger
from ...session.record import PlanStep
from ...session.silence import owed
from .bounded import within

TRANSFER_TAKES = 40.0
"""The server lets the other phone ring for 30 s."""
HANG_UP_TAKES = 10.0
LEAVING_TAKES = 2.0

_Kind = rtc.ParticipantKind
_PEOPLE = (_Kind.PARTICIPANT_KIND_STANDARD, _Kind.PARTICIPANT_KIND_SIP)
_TRANSFER_FAILED = 1  # `STS_TRANSFER_FAILED`, which older releases do not name


async def release(
    session: AgentSession[Any], transfer_to: str | None, note: Callable[[PlanStep], object]
) -> None:
    if (room_io := session._room_io) is None:
        return
    if (job := get_job_context(required=False)) is None:
        logger.warning("outside a job the outage plan cannot hang up: do so on the close event")
        return
    room, caller = room_io.room, owed.caller(session)
    is_on_the_phone = caller and caller.kind == _Kind.PARTICIPANT_KIND_SIP
    if transfer_to and caller and is_on_the_phone and not owed.caller_is_absent(session):
        note("transfer")
        if await _transfer(job, room.name, caller.identity, transfer_to):
            return await _let_leave(session)
        note("transfer_failed")

    note("hang_up")
    people = {p.identity for p in room.remote_participants.values() if p.kind in _PEOPLE}
    try:
        if not people - {caller and caller.identity}:
            await wait_until([job.delete_room(room.name)], now() + HANG_UP_TAKES)
        elif caller:  # the others may be talking to each other
            request = api.RoomParticipantIdentity(room=room.name, identity=caller.identity)
            await within(HANG_UP_TAKES, job.api.room.remove_participant(request))
    except Exception as error:
        logger.warning("the outage plan could not hang up (%s)", _name(error))
    await _let_leave(session)


async def _let_leave(session: AgentSession[Any]) -> None:
    """The room hears of it after the server has answered. `close` handlers expect them gone."""
    latest = now() + LEAVING_TAKES
    while owed.caller(session) and now() < latest:
        await asyncio.sleep(0.05)


async def _transfer(job: JobContext, room: str, identity: str, to: str) -> bool:
    request = api.TransferSIPParticipantRequest(
        room_name=room, participant_identity=identity, transfer_to=to, play_dialtone=True
    )
    try:
        answer = await within(TRANSFER_TAKES, job.api.sip.transfer_sip_participant(request))
        if getattr(answer, "status", None) == _TRANSFER_FAILED:
            raise ConnectionRefusedError
    except Exception as error:
        logger.warning("the outage plan's transfer failed (%s); hanging up", _name(error))
        return False
    return True


def _name(error: Exception) -> str:
    return error.code if isinstance(error, api.TwirpError) else type(error).__name__
