"""A worker that runs two overlapping jobs in threads, and registers with no server.

It has a process of its own, because a worker changes its environment and the global telemetry
providers. The jobs upload their records to a server in that process, on loopback.
"""

import asyncio
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from pathlib import Path

from aiohttp import web
from livekit.agents import Agent, AgentServer, JobExecutorType, get_job_context
from livekit.plugins.faults import Faults, offline_session
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

import livekit_hardened
from livekit_hardened.runtime.settings import DISABLE

PATIENCE = 60  # for a busy machine: nothing here waits for it to run out
# These would send data elsewhere, or have the worker empty a folder of the user's.
NOT_INHERITED = ("LIVEKIT_", "LK_", "OTEL_", "PROMETHEUS_")
RECORD = {"audio": False, "transcript": False, "traces": False, "logs": True}

noted = defaultdict(list)


def run_in_a_process():
    """The lists that the worker noted, by name."""
    env = {k: v for k, v in os.environ.items() if not k.upper().startswith(NOT_INHERITED)}
    env = {k: v for k, v in env.items() if not k.upper().endswith("_PROXY")} | {"no_proxy": "*"}
    env[DISABLE] = ",".join(f.name for f in livekit_hardened.status() if f.state == "disabled")
    env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "record.json")
        command = [sys.executable, "-W", "ignore", "-m", __name__, record]
        result = subprocess.run(
            command, env=env, cwd=folder, capture_output=True, timeout=3 * PATIENCE
        )
        if not record.exists():
            raise RuntimeError(f"the worker failed:\n{result.stderr.decode(errors='replace')}")
        worker = defaultdict(list, json.loads(record.read_text()))
    if errors := [line for line in worker["log"] if line.startswith("internal error")]:
        raise RuntimeError(errors)
    return worker


async def until(condition):
    """Polls, since the jobs have loops of their own."""
    while not condition():
        await asyncio.sleep(0.01)


first_has_ended = threading.Event()


async def entrypoint(context):
    name = context.job.room.name
    for number in range(2):
        session = offline_session(Faults(), session_close_transcript_timeout=0)
        session.on("close", lambda event: noted[f"{name} closes"].append(event.reason.value))
        await session.start(Agent(instructions=""), record=RECORD if number == 0 else False)
    context.tagger.success()
    noted["started"].append(context.job.id)

    if name == "first":
        await until(lambda: len(noted["started"]) == 2)
    else:
        await until(first_has_ended.is_set)
        context.add_shutdown_callback(send_webhook)
        context.add_shutdown_callback(bill)
    context.shutdown()


async def send_webhook():
    noted["callbacks"].append("webhook raised")
    raise ConnectionError


async def bill():
    """It needs the job's files, or a slow clean-up would let it finish by luck."""
    folder = get_job_context().session_directory
    for _ in range(50):  # in steps, so that a pause of the whole process does not count
        await asyncio.sleep(0.01)
    noted["callbacks"].append("billed" if os.path.isdir(folder) else "the job had ended")


async def receive_upload(request):
    if "/logs/" in request.path:
        for resource in ExportLogsServiceRequest.FromString(await request.read()).resource_logs:
            for scope in resource.scope_logs:
                about = {a.key: a.value.string_value for a in scope.scope.attributes}
                bodies = [record.body.string_value for record in scope.log_records]
                noted["outcomes"] += [about.get("job_id")] * bodies.count("outcome")
    return web.Response()


async def work():
    app = web.Application()
    app.router.add_post("/{path:.*}", receive_upload)
    uploads = web.AppRunner(app)
    await uploads.setup()
    await web.TCPSite(uploads, "127.0.0.1", 0).start()
    address = f"127.0.0.1:{uploads.addresses[0][1]}"
    os.environ["LIVEKIT_OBSERVABILITY_URL"] = f"http://{address}"

    server = AgentServer(
        job_executor_type=JobExecutorType.THREAD,
        num_idle_processes=0,
        initialize_process_timeout=PATIENCE,
        host="127.0.0.1",
        port=0,
        load_fnc=lambda: 0.0,
        ws_url=f"ws://{address}",
        api_key="key",
        api_secret="a secret of thirty-two characters",
    )
    server.rtc_session(entrypoint)
    started = asyncio.get_running_loop().create_future()
    server.on("worker_started", lambda: started.set_result(None))
    running = asyncio.create_task(server.run(unregistered=True))
    for first in (await asyncio.wait([running, started], return_when="FIRST_COMPLETED"))[0]:
        first.result()

    for count, name in enumerate(["first", "second"], 1):
        await server.simulate_job(name, fake_job=True)
        await until(lambda count=count: len(noted["started"]) == count)
    await until(lambda: len(server.active_jobs) == 1)
    first_has_ended.set()
    await until(lambda: not server.active_jobs)


def main(record):
    # The tests' process has the fixes, but may have got them from a call like this one.
    livekit_hardened.install()
    handler = logging.Handler()
    handler.emit = lambda entry: noted["log"].append(entry.getMessage())
    logging.basicConfig(level=logging.INFO, handlers=[handler, logging.StreamHandler()])
    try:
        asyncio.new_event_loop().run_until_complete(asyncio.wait_for(work(), PATIENCE))
        Path(record).write_text(json.dumps(noted))
    except Exception:
        logging.exception("the jobs did not end")
    os._exit(0)  # without the fixes, threads may be left


if __name__ == "__main__":
    main(sys.argv[1])
