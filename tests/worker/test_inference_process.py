"""A real worker, whose inference process is killed."""

from pathlib import Path

import psutil
import pytest

from worker.cloud import Cloud, until

pytestmark = pytest.mark.real_time


@pytest.mark.regression
async def test_calls_reach_the_application_only_while_the_process_lives(tmp_path):
    program = Path(__file__).with_name("inference_program.py")
    async with Cloud(tmp_path).serving(program=program) as cloud:

        async def reaches_the_application(name):
            await cloud.offer_job(name, {})
            if not await until(lambda: name in cloud.declined, 30):
                raise RuntimeError(f"no answer:\n{cloud.log}")
            return (tmp_path / f"offered {name}").exists()

        assert await reaches_the_application("before")
        process = psutil.Process(int((tmp_path / "inference").read_text()))
        process.kill()
        await until(lambda: not process.is_running(), 30)
        assert not await reaches_the_application("after")
        assert await until(lambda: "marking as unavailable" in cloud.log, 30)
