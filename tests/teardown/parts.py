"""Makes upstream's own parts scriptable: the room, the recorder, AMD, IVR and an MCP server."""

import asyncio
import contextlib
import contextvars
import functools
import threading

import anyio
from livekit import rtc
from livekit.agents import JobContext, JobExecutorType, JobProcess, job
from livekit.agents.llm import mcp
from livekit.agents.voice.amd import AMD
from livekit.agents.voice.ivr import IVRActivity
from livekit.agents.voice.recorder_io import RecorderIO
from livekit.agents.voice.remote_session import RoomSessionTransport
from livekit.agents.voice.transcription import TranscriptSynchronizer
from livekit.plugins.faults.script import Handle
from livekit.protocol import agent
from mcp.shared.message import SessionMessage
from mcp.types import JSONRPCMessage
from pydantic import TypeAdapter

from mcp_server import answer

PARTS = {
    "amd": (AMD, "aclose"),
    "ivr": (IVRActivity, "aclose"),
    "recorder": (RecorderIO, "aclose"),
    "host": (RoomSessionTransport, "close"),
    "synchronizer": (TranscriptSynchronizer, "aclose"),
    "track": (rtc.AudioSource, "aclose"),
}


def script_parts(monkeypatch, faults):
    """Each part is recorded under its name in PARTS, and visits `<name>.close`."""

    def script(name, cls, method):
        real_init, real_close = cls.__init__, getattr(cls, method)

        def init(self, *args, **kwargs):
            real_init(self, *args, **kwargs)
            self.handle = Handle(faults, name)
            if name == "host":  # holds nothing until it is started
                faults.opened[name] -= 1
                self.start = functools.partial(start, self)

        async def start(self):
            faults.opened[name] += 1
            await cls.start(self)

        async def close(self):
            await self.handle.close(lambda: in_real_time(real_close(self)))

        monkeypatch.setattr(cls, "__init__", init)
        monkeypatch.setattr(cls, method, close)

    for name, (cls, method) in PARTS.items():
        script(name, cls, method)


async def in_real_time(work):
    """The recorder waits for a thread; virtual time stands still while an executor is busy."""
    done = threading.Event()
    asyncio.get_running_loop().run_in_executor(None, done.wait, 10)
    try:
        await work
    finally:
        done.set()


def job_context():
    """A context in which sessions see a job, as they must to record or to detect menus."""
    accepted = job.JobAcceptArguments(name="", identity="", metadata="")
    context = JobContext(
        proc=JobProcess(executor_type=JobExecutorType.THREAD, user_arguments=None, http_proxy=None),
        info=job.RunningJobInfo(accepted, agent.Job(), "ws://127.0.0.1", "", "", fake_job=False),
        room=rtc.Room(),
        on_connect=lambda: None,
        on_shutdown=lambda reason: None,
        inference_executor=None,
    )
    variables = contextvars.copy_context()
    variables.run(job._JobContextVar.set, context)
    return variables


class MCPServer(mcp.MCPServer):
    """The real client, talking through memory. Points: `mcp.setup`, `mcp.call`, `mcp.close`."""

    def __init__(self, faults):
        super().__init__(client_session_timeout_seconds=10_000)
        self.faults = faults

    @contextlib.asynccontextmanager
    async def client_streams(self):
        to_client, from_server = anyio.create_memory_object_stream(10)
        to_server, from_client = anyio.create_memory_object_stream(10)
        self.faults.opened["mcp"] += 1
        serving = asyncio.create_task(self.serve(from_client, to_client))
        try:
            await self.faults.at("mcp.setup")
            yield from_server, to_server
        finally:
            serving.cancel()
            self.faults.closed["mcp"] += 1
            await self.faults.at("mcp.close")

    async def serve(self, requests, responses):
        async for request in requests:
            message = request.message.model_dump(by_alias=True, exclude_none=True)
            if message["method"] == "tools/call" and not self.faults.passes("mcp.call"):
                continue
            if reply := answer(message):
                await responses.send(
                    SessionMessage(TypeAdapter(JSONRPCMessage).validate_python(reply))
                )
