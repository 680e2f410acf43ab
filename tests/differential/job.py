"""A call inside upstream's own job code, in a room that writes down all that it is sent."""

import asyncio
import json
from types import SimpleNamespace

from google.protobuf.json_format import MessageToDict
from livekit.agents import JobExecutorType, job, room_io, utils
from livekit.agents.ipc import proto
from livekit.agents.ipc.job_proc_lazy_main import _JobProc
from livekit.api.twirp_client import TwirpClient
from livekit.plugins.faults.driver.api import Api
from livekit.plugins.faults.driver.patches import Patches
from livekit.plugins.faults.driver.server import ROOM, URL, Server
from livekit.protocol import agent, models
from livekit.protocol.agent_pb import agent_session

DIFFERS_IN_ANY_RUN = ("id", "call_id", "speech_id", "update_ids", "created_at", "metrics", "usage")


class Job:
    def __init__(self, call):
        self.call, self.context = call, None
        self._server = RecordingServer(call)
        self._note_taker = None

    def start(self, exits):
        """The task ends where the job's process would exit."""
        self._server.install(exits.enter_context(Patches()))
        self._server.admit_caller({})
        runner = _JobProc(
            lambda process: None,
            self._entrypoint,
            self._on_session_end,
            session_end_timeout=300,
            executor_type=JobExecutorType.THREAD,
        )
        runner.initialize(proto.InitializeRequest(), self)
        request = proto.StartJobRequest()
        request.running_job = job.RunningJobInfo(
            accept_arguments=job.JobAcceptArguments(name="", identity="agent", metadata=""),
            job=agent.Job(id="AJ_job", room=models.Room(name=ROOM, sid=f"RM_{ROOM}")),
            url=URL,
            token=self._server.token(),
            worker_id="offline",
            fake_job=False,
        )
        messages = utils.aio.Chan()
        messages.send_nowait(request)
        return self.call.spawn(self._run(runner, messages))

    async def send(self, message):
        """To the worker, which has no reason to hurry this job."""

    async def lose_caller(self):
        self.call.ledger.note("script", "close is asked for", "by the caller")
        self._server.drop_caller()
        await asyncio.sleep(self.call.plan.room_lasts)
        self._server.close_room(ROOM)

    async def _run(self, runner, messages):
        await runner.entrypoint(messages)
        self.call.effect("job", f"ends as {self.context.tagger.outcome}")

    async def _entrypoint(self, context):
        call, self.context = self.call, context
        context.room.on("disconnected", lambda: call.ledger.note("script", "job begins to end"))
        context.add_shutdown_callback(lambda: call.work("shutdown callback 1"))
        context.add_shutdown_callback(lambda: call.work("shutdown callback 2"))
        options = room_io.RoomOptions(delete_room_on_close=call.plan.deletes_room)
        await call.run_application(room=context.room, room_options=options)
        if call.plan.takes_notes:
            self._note_taker = await call.start_note_taker()

    async def _on_session_end(self, context):
        await self.call.work("on_session_end")
        if self._note_taker is not None:
            await self._note_taker.run(user_input="Sum it up.")
            self.call.effect("notes", "are taken")


class RecordingServer(Server):
    def __init__(self, call):
        own_audio = SimpleNamespace(attach=lambda **_: None, speaker=SimpleNamespace())
        super().__init__(call.faults, lambda *_: own_audio, lambda identity: None)
        self._call = call

    async def _connect(self, original, room, *args, **kwargs):
        await super()._connect(original, room, *args, **kwargs)
        participant = room.local_participant
        participant.set_attributes.side_effect = self._note_attributes
        participant.send_bytes = self._send_bytes
        participant.stream_bytes = self._stream_bytes

    def install(self, patches):
        super().install(patches)
        Api(self, self._call.faults, moments=None, phone=None).install(patches)
        patches.wrap(TwirpClient, "request", self._request)

    def _request(self, original, client, service, method, *args, **kwargs):
        self._call.effect(method, "is requested")
        return original(client, service, method, *args, **kwargs)

    def _note_attributes(self, attributes):
        self._call.ledger.note("attributes", json.dumps(attributes))

    async def _send_bytes(self, data, **_):
        event = agent_session.AgentSessionMessage.FromString(data).event
        kind = event.WhichOneof("event")
        content = MessageToDict(getattr(event, kind), preserving_proto_field_name=True)
        channel = "metrics" if kind == "session_usage_updated" else "room"
        self._call.ledger.note(channel, kind, json.dumps(_comparable(content)))

    async def _stream_bytes(self, *args, **kwargs):
        """Older releases send each message as a stream."""
        return SimpleNamespace(write=self._send_bytes, aclose=lambda: asyncio.sleep(0))


def _comparable(value):
    if isinstance(value, dict):
        return {key: _comparable(v) for key, v in value.items() if key not in DIFFERS_IN_ANY_RUN}
    return list(map(_comparable, value)) if isinstance(value, list) else value
