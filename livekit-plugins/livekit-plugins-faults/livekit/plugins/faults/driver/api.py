"""Stands in for the LiveKit server's API, and for the phones that it dials."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from livekit import api, rtc
from livekit.agents import APIConnectionError, APITimeoutError
from livekit.api.twirp_client import TwirpClient

from ..script import Faults
from .moments import Moments
from .patches import Patches
from .server import ROOM, Participant, Server

_ROUND_TRIP_SECONDS = 0.05
_RINGING_TIMEOUT = 30.0  # the server's, for a dial that sets none
_STATUS = "sip.callStatus"
_Reason = rtc.DisconnectReason


class Phone(NamedTuple):
    ring: float
    answers: bool


class Refusal(api.TwirpError):
    """An error that follows from what the test has scripted, such as its hang-up."""

    @classmethod
    def by_phone(cls, code: str, status: int, sip_code: int, sip_status: str) -> Refusal:
        metadata = {"sip_status_code": str(sip_code), "sip_status": sip_status}
        return cls(code, f"INVITE failed: {sip_status}", status=status, metadata=metadata)


class Api:
    def __init__(self, server: Server, faults: Faults, moments: Moments, phone: Phone | None):
        self.requests: list[Any] = []
        self.transferred_to: str | None = None
        self.is_dialling = False
        """The caller's phone is being dialled, or is ringing."""
        self._server, self._faults, self._moments, self._phone = server, faults, moments, phone

    def install(self, patches: Patches) -> None:
        self._patches = patches
        patches.wrap(TwirpClient, "request", self._request)

    async def _request(
        self,
        _: object,
        client: TwirpClient,
        service: str,
        method: str,
        data: Any,
        headers: object,
        response_class: Callable[..., Any],
        **options: Any,
    ) -> Any:
        self.requests.append(data)
        if method == "CreateSIPParticipant":
            return await self._dial(data, options)
        await self._send(method, options)
        if self._is_too_late(method, data):
            raise Refusal("not_found", "it does not exist", status=404)
        response = response_class()
        if method == "TransferSIPParticipant":
            self._accept_transfer(data, response)
        # A room's events come after the answer, as they do from a server.
        asyncio.get_running_loop().call_later(0.001, self._carry_out, method, data)
        return response

    async def _send(self, method: str, options: dict[str, Any]) -> None:
        """A scripted fault raises what the real client would."""
        timeout = getattr(options.get("timeout"), "total", None)
        try:
            await self._faults.at(f"api.{method}", timeout=timeout)
        except APITimeoutError as error:
            raise asyncio.TimeoutError from error
        except APIConnectionError as error:
            raise Refusal("unavailable", error.message, status=503) from error
        await asyncio.sleep(_ROUND_TRIP_SECONDS)

    def _is_too_late(self, method: str, request: Any) -> bool:
        """It is about a room that has closed, or about a caller who has gone."""
        server = self._server
        if method == "DeleteRoom":
            return request.room in server.closed_rooms
        if method == "RemoveParticipant":
            return server.ending is not None and request.identity == server.caller
        if method == "TransferSIPParticipant":
            return server.ending is not None and request.participant_identity == server.caller
        return False

    def _accept_transfer(self, request: api.TransferSIPParticipantRequest, response: Any) -> None:
        identity = request.participant_identity
        if (person := self._server.find(request.room_name, identity)) is None:
            raise api.TwirpError("not_found", "participant does not exist", status=404)
        if person.kind != rtc.ParticipantKind.PARTICIPANT_KIND_SIP:
            text = "not a SIP participant: give the caller a sip.* key in caller_attributes"
            raise api.TwirpError("invalid_argument", text, status=400)
        if hasattr(response, "status"):
            response.status = api.SIPTransferStatus.STS_TRANSFER_SUCCESSFUL

    def _carry_out(self, method: str, request: Any) -> None:
        server = self._server
        if method == "DeleteRoom":
            server.note_release(request.room, None, "room deleted")
            server.close_room(request.room, _Reason.ROOM_DELETED)
        elif method == "RemoveParticipant":
            server.note_release(request.room, request.identity, "removed")
            server.remove(request.identity, _Reason.PARTICIPANT_REMOVED)
            server.remove_agent(request.room, request.identity)
        elif method == "TransferSIPParticipant":
            identity = request.participant_identity
            server.note_release(request.room_name, identity, "transferred")
            if server.remove(identity) and identity == server.caller:
                self.transferred_to = request.transfer_to
        elif method == "MoveParticipant":
            if person := server.remove(request.identity, _Reason.MIGRATION):
                server.join(request.destination_room, person)
        elif method == "UpdateRoomMetadata":
            server.set_metadata(request.room, request.metadata)

    async def _dial(self, request: api.CreateSIPParticipantRequest, options: dict[str, Any]) -> Any:
        server = self._server
        identity = request.participant_identity or f"sip_{request.sip_call_to}"
        is_first = server.caller is None and request.room_name == ROOM
        self.is_dialling |= is_first
        try:
            await self._send("CreateSIPParticipant", options)
        finally:
            self.is_dialling &= not is_first
        attributes = {"sip.phoneNumber": request.sip_call_to, _STATUS: "active"}
        person = Participant(identity, attributes, sip=True)
        if is_first and self._phone is not None:
            server.caller = identity
            refusal = self._ring(person, self._phone, request)
            if request.wait_until_answered and (error := await asyncio.shield(refusal)):
                raise error
        else:
            server.join(request.room_name, person)
        return api.SIPParticipantInfo(participant_identity=identity, room_name=request.room_name)

    def _ring(
        self, person: Participant, phone: Phone, request: api.CreateSIPParticipantRequest
    ) -> asyncio.Future[Refusal | None]:
        """The result comes when the ringing stops, and is None if the caller has answered."""
        server, loop = self._server, asyncio.get_running_loop()
        result: asyncio.Future[Refusal | None] = loop.create_future()
        limit = request.ringing_timeout.ToTimedelta().total_seconds() or _RINGING_TIMEOUT
        busy = Refusal.by_phone("resource_exhausted", 429, 486, "Busy Here")

        def stop(_: object = None) -> None:
            if result.done():
                return
            self.is_dialling = False
            if server.find(ROOM, person.identity) is None:  # hung up on, or has hung up
                result.set_result(busy)
            elif phone.ring >= limit:
                self._refuse(person, _Reason.USER_UNAVAILABLE)
                result.set_result(Refusal.by_phone("canceled", 408, 408, "Request Timeout"))
            elif not phone.answers:
                self._refuse(person, _Reason.USER_REJECTED)
                result.set_result(busy)
            else:
                self._answer(person)
                result.set_result(None)
            server.stop_ringing()

        assert server.picked_up is not None
        server.picked_up.add_done_callback(stop)
        if server.ending is not None:
            return result
        if phone.ring or not phone.answers:
            person.is_ringing, person._info.attributes[_STATUS] = True, "dialing"
        self.is_dialling = True
        server.join(ROOM, person)
        if person.is_ringing:
            self._moments.reach("ringing")
            self._patches.callback(loop.call_later(min(phone.ring, limit), stop).cancel)
        else:
            stop()
        return result

    def _answer(self, person: Participant) -> None:
        if person.is_ringing:
            person.is_ringing, person._info.attributes[_STATUS] = False, "active"
            self._server.emit(ROOM, "participant_attributes_changed", {_STATUS: "active"}, person)
            self._moments.reach("answered")

    def _refuse(self, person: Participant, reason: int) -> None:
        self._server.note_release(ROOM, person.identity, "not answered")
        self._server.remove(person.identity, reason)
