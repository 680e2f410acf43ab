"""A worker whose inference process has died takes no more calls."""

import contextlib
from types import SimpleNamespace

import pytest
from livekit.agents import AgentServer
from livekit.agents.ipc.inference_proc_executor import InferenceProcExecutor


@pytest.mark.regression
async def test_the_worker_is_unavailable_once_the_process_is_dead():
    server = AgentServer()
    process = SimpleNamespace(started=False, is_alive=lambda: True)
    with contextlib.suppress(RuntimeError):  # a call needs it
        await InferenceProcExecutor.do_inference(process, "turns", b"")
    process.started = True
    # What `run()` sets.
    vars(server).update(_inference_executor=process, _proc_pool=SimpleNamespace(processes=[]))
    vars(server).update(_closed=False, _devmode=False, _worker_load=0.0, _reserved_slots=0)
    if not server._is_available():
        raise RuntimeError("it should begin as available")
    process.is_alive = lambda: False

    assert not server._is_available()
