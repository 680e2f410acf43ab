"""The other end of a worker, on loopback: the job protocol, and the observability uploads.

The real server also ends a job whose agent has left its room. Jobs that join one are in tests/room.
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections import defaultdict
from pathlib import Path

import psutil
from aiohttp import web
from livekit import api
from livekit.protocol import agent, metrics, models
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

KEY, SECRET = "key", "a secret of thirty-two characters"
PROGRAM = Path(__file__).with_name("program.py")


async def until(condition, seconds):
    """Poll, since the other side is a process. Returns whether the condition came true."""
    deadline = asyncio.get_running_loop().time() + seconds
    while not condition() and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(0.05)
    return bool(condition())


class Job:
    def __init__(self, cloud, name, room_sid=None):
        self.cloud, self.id, self.room_sid = cloud, name, room_sid or f"RM_{name}"

    def noted(self, what):
        path = self.cloud.folder / self.id
        lines = path.read_text().splitlines() if path.exists() else []
        return [detail for name, detail in map(json.loads, lines) if name == what]

    @property
    def status(self):
        return self.cloud.statuses.get(self.id)

    @property
    def reports(self):
        return self.cloud.reports.count(self.room_sid)

    @property
    def outcomes(self):
        return self.cloud.outcomes.count(self.id)

    @property
    def log(self):
        return "\n".join(line for line in self.cloud.log.splitlines() if self.id in line)

    async def terminate(self):
        await self.cloud.send(termination=agent.JobTermination(job_id=self.id))

    async def ends_within(self, seconds):
        return await until(lambda: self.status in ("JS_SUCCESS", "JS_FAILED"), seconds)


class Cloud:
    key, secret = KEY, SECRET

    def __init__(self, folder):
        self.folder, self.statuses = folder, {}
        self.reports, self.outcomes, self.spans = [], [], defaultdict(list)
        self.report_parts = {}  # by room sid, then by the part's name
        self.verdicts = {}  # "success" or "fail", by job
        self.room_urls = {}  # by job; without one, a job is sent to this server
        self.socket = self.worker = None

    @property
    def log(self):
        return (self.folder / "worker.log").read_text()

    @property
    def registrations(self):
        return int(self.socket is not None)

    @contextlib.asynccontextmanager
    async def serving(self, env=(), program=PROGRAM, **options):
        app = web.Application(client_max_size=2**26)
        app.router.add_get("/agent", self.on_worker)
        app.router.add_post("/{path:.*}", self.on_upload)
        runner = web.AppRunner(app, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        try:
            async with self.running_worker(runner.addresses[0][1], env, program, options):
                yield self
        finally:
            await runner.cleanup()

    @contextlib.asynccontextmanager
    async def running_worker(self, port, env, program, options):
        address = f"127.0.0.1:{port}"
        settings = {
            "LIVEKIT_URL": f"ws://{address}",
            "LIVEKIT_OBSERVABILITY_URL": f"http://{address}",
            "LIVEKIT_API_KEY": self.key,
            "LIVEKIT_API_SECRET": self.secret,
            "WORKER_OPTIONS": json.dumps(options),
            "WORKER_FOLDER": str(self.folder),
            "PYTHONUNBUFFERED": "1",
        }
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        with (self.folder / "worker.log").open("w") as log:
            self.worker = await asyncio.create_subprocess_exec(
                *(sys.executable, program, "start"),
                env=inherited | settings | dict(env),
                stdout=log,
                stderr=log,
            )
        try:
            if not await until(lambda: self.registrations, 120):
                raise RuntimeError(f"the worker did not register:\n{self.log}")
            yield
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                parent = psutil.Process(self.worker.pid)
                for process in [*parent.children(recursive=True), parent]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
            await self.worker.wait()

    async def offer_job(self, name, plan, **details):
        room = models.Room(sid=f"RM_{name}", name=name)
        offer = agent.Job(id=name, room=room, metadata=json.dumps(plan), **details)
        await self.send(availability=agent.AvailabilityRequest(job=offer))
        return Job(self, name)

    async def start_job(self, name, plan):
        job = await self.offer_job(name, plan)
        if not await until(lambda: job.noted("ready"), 60):
            raise RuntimeError(f"job {name} did not start:\n{job.log}")
        return job

    async def stops_within(self, seconds):
        self.worker.send_signal(signal.SIGTERM)
        return await until(lambda: self.worker.returncode is not None, seconds)

    async def send(self, **message):
        with contextlib.suppress(ConnectionError):  # the worker has exited
            await self.socket.send_bytes(agent.ServerMessage(**message).SerializeToString())

    async def on_worker(self, request):
        api.TokenVerifier(KEY, SECRET).verify(request.headers["Authorization"].split()[1])
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for frame in socket:
            message = agent.WorkerMessage.FromString(frame.data)
            if message.HasField("register"):
                self.socket = socket
                await self.send(register=agent.RegisterWorkerResponse(worker_id="W_test"))
            elif message.availability.available:
                job = agent.Job(id=message.availability.job_id)
                grants = api.VideoGrants(room_join=True, room=job.id, agent=True)
                token = api.AccessToken(KEY, SECRET).with_identity("agent").with_grants(grants)
                url = self.room_urls.get(job.id)
                await self.send(
                    assignment=agent.JobAssignment(job=job, token=token.to_jwt(), url=url)
                )
            elif message.HasField("update_job"):
                update = message.update_job
                self.statuses[update.job_id] = agent.JobStatus.Name(update.status)
            elif message.HasField("ping"):
                await self.send(pong=agent.WorkerPong(last_timestamp=message.ping.timestamp))
        return socket

    async def on_upload(self, request):
        if "recordings" in request.path:
            parts = {p.name: bytes(await p.read()) async for p in await request.multipart()}
            room = metrics.MetricsRecordingHeader.FromString(parts["header"]).room_id
            self.reports.append(room)
            self.report_parts[room] = parts
        elif "traces" in request.path:
            for resource in ExportTraceServiceRequest.FromString(
                await request.read()
            ).resource_spans:
                for span in (span for scope in resource.scope_spans for span in scope.spans):
                    step = text_attributes(span).get("lk.hardened.step")
                    self.spans["own" if "/own/" in request.path else "cloud"].append(step)
        elif "logs" in request.path:
            for resource in ExportLogsServiceRequest.FromString(await request.read()).resource_logs:
                for scope in resource.scope_logs:
                    for record in scope.log_records:
                        if record.body.string_value == "outcome":
                            job = text_attributes(scope.scope)["job_id"]
                            self.outcomes.append(job)
                            self.verdicts[job] = verdict(record)
        return web.Response()


def text_attributes(message):
    return {attribute.key: attribute.value.string_value for attribute in message.attributes}


def verdict(record):
    [outcome] = [entry.value for entry in record.attributes if entry.key == "outcome"]
    return {entry.key: entry.value.string_value for entry in outcome.kvlist_value.values}["outcome"]
