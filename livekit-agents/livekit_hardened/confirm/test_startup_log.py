"""The line by which an operator sees which fixes a worker runs with."""

import pytest
from livekit import agents

from livekit_hardened import status


@pytest.mark.regression
def test_the_worker_logs_the_state_of_every_fix(worker_record):
    lines = [line for line in worker_record["log"] if line.startswith("livekit-agents-hardened")]
    assert len(lines) == 1
    release, *groups = lines[0].split("; ")
    assert release.endswith(f" on livekit-agents {agents.__version__}")
    groups = [group.split(": ") for group in groups]
    logged = {name: state for state, names in groups for name in names.split(", ")}
    assert logged == {fix.name: fix.state for fix in status()}
