"""A room on the real server, with the methods of the stand-in in room/server.py."""

from collections import Counter

from livekit import api

from room.sound import Ear
from server.caller import Caller
from server.process import KEY, SECRET


class RealRoom:
    def __init__(self, client, url, info):
        self.info, self.others, self.ear = info, {}, Ear()
        self.seen = Counter()  # "leave" and "DeleteRoom", from the server's webhooks
        self._client, self._url = client, url
        self._callers, self._deleted_by_test = [], False

    @property
    def heard(self):
        return self.ear.total

    @property
    def transcript(self):
        return "".join(caller.transcript for caller in self._callers)

    async def join(self, identity):
        grants = api.VideoGrants(room_join=True, room=self.info.name)
        token = api.AccessToken(KEY, SECRET).with_identity(identity).with_grants(grants)
        caller = self.others[identity] = Caller(self.ear)
        self._callers.append(caller)
        await caller.join(self._url, token.to_jwt())

    async def leave(self, identity):
        await self.others.pop(identity).leave()

    async def set_metadata(self, metadata):
        request = api.UpdateRoomMetadataRequest(room=self.info.name, metadata=metadata)
        await self._client.room.update_room_metadata(request)

    async def delete(self):
        self._deleted_by_test = True
        await self._client.room.delete_room(api.DeleteRoomRequest(room=self.info.name))

    async def remove_agent(self):
        [agent] = self.others["caller"].company
        request = api.RoomParticipantIdentity(room=self.info.name, identity=agent)
        await self._client.room.remove_participant(request)

    async def aclose(self):
        for identity in list(self.others):
            await self.leave(identity)

    def on_agent_event(self, event):
        if event.event == "participant_left":
            reason = api.DisconnectReason.Name(event.participant.disconnect_reason)
            self.seen["leave"] += reason == "CLIENT_INITIATED"
            self.seen["DeleteRoom"] += reason == "ROOM_DELETED" and not self._deleted_by_test
