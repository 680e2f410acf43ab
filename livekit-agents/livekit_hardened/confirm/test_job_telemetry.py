"""What jobs upload when they share a process. See `worker.py` for what they do."""

import pytest


@pytest.mark.regression(until="1.8.0")
def test_jobs_that_overlap_in_threads_each_upload_their_outcome_once(worker_record):
    first, second = worker_record["started"]
    assert worker_record["outcomes"] == [first, second]
