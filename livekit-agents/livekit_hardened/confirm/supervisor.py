"""A warm transfer, with stand-ins for the job, its API and the supervisor's room."""

import asyncio
import sys
from types import SimpleNamespace

from livekit import rtc
from livekit.agents import Agent, ToolError
from livekit.agents.beta.workflows import warm_transfer
from livekit.agents.voice.room_io import room_io
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.support import settle


class Transfer:
    """Points: `ring`, `move` and `delete`."""

    def __init__(self, faults, monkeypatch):
        self.faults, self.outcomes, self.deleted, self.rooms = faults, [], [], []
        self.session = fakes.offline_session(faults, session_close_transcript_timeout=0)
        transfer = self

        class Room(rtc.Room):
            name = "call-human-agent"

            async def connect(self, *_):
                transfer.rooms.append(self)

        api = SimpleNamespace(
            sip=SimpleNamespace(create_sip_participant=lambda _: faults.at("ring")),
            room=SimpleNamespace(move_participant=lambda _: faults.at("move")),
        )
        room = SimpleNamespace(
            name="call", local_participant=SimpleNamespace(identity="agent"), on=lambda *_: None
        )
        job = SimpleNamespace(
            api=api, room=room, delete_room=self._delete, _info=SimpleNamespace(url="")
        )
        monkeypatch.setenv("LIVEKIT_API_KEY", "key")
        monkeypatch.setenv("LIVEKIT_API_SECRET", "a secret of thirty-two characters")
        monkeypatch.setattr(rtc, "Room", Room)
        ours = sys.modules.get("livekit_hardened.fixes.warm_transfer")
        for module in filter(None, (warm_transfer, room_io, ours)):
            monkeypatch.setattr(module, "get_job_context", lambda: job)
        monkeypatch.setattr(warm_transfer, "AgentSession", self._new_session)

    def _new_session(self, **_):
        self.supervisor = fakes.offline_session(fakes.Faults())
        start = self.supervisor.start

        def start_without_captions(*, room_options, **options):
            room_options.text_output = False  # they need a connection
            return start(room_options=room_options, **options)

        self.supervisor.start = start_without_captions
        return self.supervisor

    def _delete(self, room_name):
        async def delete():
            await self.faults.at("delete")
            self.deleted.append(room_name)
            self.rooms[-1].emit("disconnected", rtc.DisconnectReason.ROOM_DELETED)

        return asyncio.ensure_future(delete())

    async def start(self, attempts=1):
        transfer = self

        class Desk(Agent):
            async def on_enter(self):
                while len(transfer.outcomes) < attempts:
                    transfer.task = warm_transfer.WarmTransferTask(
                        "+15550100", sip_trunk_id="trunk", hold_audio=None
                    )
                    try:
                        transfer.outcomes.append(await transfer.task)
                    except ToolError as error:
                        transfer.outcomes.append(error)

        self.desk = Desk(instructions="")
        await self.session.start(self.desk)
        await settle()
        return self
