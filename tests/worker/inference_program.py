"""A worker with an inference process, which writes its id to a file."""

import contextlib
import os
from pathlib import Path

from livekit.agents import AgentServer, cli
from livekit.agents.inference_runner import _InferenceRunner


class Runner(_InferenceRunner):
    INFERENCE_METHOD = "test"

    def initialize(self):
        Path(os.environ["WORKER_FOLDER"], "inference").write_text(str(os.getpid()))

    def run(self, data):
        return data


class Server(AgentServer):
    async def _queue_msg(self, msg):
        await super()._queue_msg(msg)
        if msg.HasField("availability"):
            Path(os.environ["WORKER_FOLDER"], f"answered {msg.availability.job_id}").touch()


async def entrypoint(context):
    raise NotImplementedError


async def note_and_reject(request):
    Path(os.environ["WORKER_FOLDER"], f"offered {request.id}").touch()
    if request.id == "uses it":
        with contextlib.suppress(Exception):
            await server._inference_executor.do_inference("test", b"")
    await request.reject()


if __name__ == "__main__":
    _InferenceRunner.register_runner(Runner)
    server = Server(
        num_idle_processes=0,
        initialize_process_timeout=120,
        host="127.0.0.1",
        port=0,
        load_fnc=lambda: 0.0,
    )
    server.rtc_session(entrypoint, on_request=note_and_reject)
    cli.run_app(server)
