"""The end of a job, in a real worker. See `worker.py` for what its jobs do."""

import pytest


@pytest.mark.regression
def test_a_shutdown_callback_that_raises_does_not_cost_the_others(worker_record):
    assert worker_record["callbacks"] == ["webhook raised", "billed"]


@pytest.mark.regression(until="1.9.0")
def test_every_session_of_a_job_closes_and_says_that_the_job_ended(worker_record):
    assert worker_record["first closes"] == ["job_shutdown", "job_shutdown"]
