"""Metrics from a real worker: on its Prometheus port, and at the application's own collector."""

import asyncio
import collections
import contextlib
import socket
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer, unused_port
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from worker.cloud import Cloud, until

pytestmark = pytest.mark.real_time

PROGRAM = Path(__file__).with_name("metrics_program.py")
SETTINGS = {"LIVEKIT_HARDENED_STALL_TIMEOUT": "3"}
TROUBLED = {"troubled": True}


async def run_job(cloud, name, plan):
    job = await cloud.offer_job(name, plan)
    if not await job.ends_within(60):
        raise RuntimeError(f"the job did not end:\n{job.log}")
    return job


async def scrape(port):
    """Each of our samples above 0, by its name and its labels' values in their names' order."""
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {
        (sample.name.removeprefix("lk_hardened_"), *dict(sorted(sample.labels.items())).values()): (
            sample.value
        )
        for family in families
        for sample in family.samples
        if sample.name.startswith("lk_hardened_") and sample.name.endswith(("_total", "_count"))
        if sample.value
    }


@pytest.mark.parametrize(
    ("executor", "directory"),
    [("process", "option"), ("process", "variable"), ("thread", "option"), ("thread", None)],
)
async def test_the_workers_port_adds_up_its_jobs(tmp_path, executor, directory):
    files, port = tmp_path / "prometheus", unused_port()
    files.mkdir()
    env = SETTINGS | ({"PROMETHEUS_MULTIPROC_DIR": str(files)} if directory == "variable" else {})
    options = {"prometheus_multiproc_dir": str(files)} if directory == "option" else {}
    async with Cloud(tmp_path).serving(
        env, PROGRAM, executor=executor, prometheus_port=port, **options
    ) as cloud:
        first = asyncio.create_task(run_job(cloud, "AJ_first", TROUBLED))
        await until(lambda: cloud.statuses, 60)  # a worker declines an offer while it starts a job
        await asyncio.gather(first, run_job(cloud, "AJ_second", TROUBLED))
        for n in range(3):
            await run_job(cloud, f"AJ_healthy{n}", {})
        served = await scrape(port)

    assert served == {
        ("calls_total",): 5,
        ("close_duration_seconds_count", "false", "job_shutdown", "false"): 3,
        ("close_duration_seconds_count", "true", "job_shutdown", "false"): 2,
        ("close_degraded_steps_total", "cancelled"): 2,
        ("work_cancelled_total", "tool"): 2,
        ("failovers_total", "llm", "0", "dead"): 2,
        ("races_total", "llm", "1", "slow", "lost"): 2,
        ("races_total", "llm", "2", "backup", "won"): 2,
        ("loop_restarts_total", "stt"): 2,
        ("stalls_total", "tool"): 2,
        ("dead_air_seconds_count",): 5,
    }
    # As many as there were processes at once, with the worker, not one for each call.
    assert len(list(files.glob("histogram_hardened*"))) <= 3
    assert "internal error" not in cloud.log


async def test_a_worker_with_a_port_and_no_directory_says_what_is_missing(tmp_path):
    options = {"executor": "process", "prometheus_port": unused_port()}
    async with Cloud(tmp_path).serving({}, PROGRAM, **options) as cloud:
        assert cloud.log.count("set prometheus_multiproc_dir") == 1


@contextlib.asynccontextmanager
async def collector():
    """Yields its address, and the names of our metrics that each path has received."""
    received = collections.defaultdict(set)

    async def receive(request):
        for resource in ExportMetricsServiceRequest.FromString(
            await request.read()
        ).resource_metrics:
            names = (metric.name for scope in resource.scope_metrics for metric in scope.metrics)
            ours = (name for name in names if name.startswith("lk.hardened."))
            received[request.path] |= {name.removeprefix("lk.hardened.") for name in ours}
        return web.Response()

    async with RawTestServer(receive, host="127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.port}", received


@pytest.mark.regression
async def test_every_job_process_exports_before_it_exits(tmp_path):
    async with (
        collector() as (address, received),
        Cloud(tmp_path).serving(SETTINGS, PROGRAM, executor="process") as cloud,
    ):
        await run_job(cloud, "AJ_healthy", {"collector": f"{address}/healthy"})
        at_zero = {"failovers", "races"}
        assert received["/healthy"] == {"calls", "close.duration", "dead_air", *at_zero}
        await run_job(cloud, "AJ_troubled", TROUBLED | {"collector": f"{address}/troubled"})
    assert received["/troubled"] == {
        *("close.duration", "close.degraded_steps", "work.cancelled", "failovers", "races"),
        *("calls", "loop.restarts", "stalls", "dead_air"),
    }


async def test_a_collector_that_never_answers_does_not_fail_the_job(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        plan = {"collector": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        options = {"executor": "process", "shutdown_process_timeout": 1}
        async with Cloud(tmp_path).serving({}, PROGRAM, **options) as cloud:
            job = await run_job(cloud, "AJ_healthy", plan)
        silent.setblocking(False)
        silent.accept()[0].close()  # raises unless the export was attempted
    assert job.status == "JS_SUCCESS"
    assert "killing process" not in cloud.log
