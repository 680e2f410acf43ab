"""A worker whose inference process has died takes no more calls."""

from types import SimpleNamespace

import pytest
from livekit.agents import AgentServer


@pytest.mark.regression
def test_the_worker_is_unavailable_once_the_process_is_dead():
    server = AgentServer()
    process = SimpleNamespace(started=True, is_alive=lambda: True)
    # What `run()` sets.
    vars(server).update(_inference_executor=process, _proc_pool=SimpleNamespace(processes=[]))
    vars(server).update(_closed=False, _devmode=False, _worker_load=0.0, _reserved_slots=0)
    if not server._is_available():
        raise RuntimeError("it should begin as available")
    process.is_alive = lambda: False

    assert not server._is_available()
