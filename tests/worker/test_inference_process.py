"""A real worker, whose inference process is killed."""

from pathlib import Path

import psutil
import pytest

from worker.cloud import Cloud, until

pytestmark = pytest.mark.real_time


@pytest.mark.regression
async def test_calls_are_refused_once_the_process_is_dead_and_needed(tmp_path):
    program = Path(__file__).with_name("inference_program.py")
    async with Cloud(tmp_path).serving(program=program) as cloud:

        async def reaches_the_application(name):
            await cloud.offer_job(name, {})
            if not await until((tmp_path / f"answered {name}").exists, 30):
                raise RuntimeError(f"no answer:\n{cloud.log}")
            return (tmp_path / f"offered {name}").exists()

        assert await reaches_the_application("before")
        process = psutil.Process(int((tmp_path / "inference").read_text()))
        process.kill()
        await until(lambda: not process.is_running(), 30)
        assert await reaches_the_application("has no use for it")
        assert await reaches_the_application("uses it")
        assert not await reaches_the_application("after")
        assert await until(lambda: "marking as unavailable" in cloud.log, 30)
