"""The record is that of the present source. If it is not, run `make record`."""

import json
import subprocess
import sys

import pytest
from livekit import agents

from livekit_hardened import status
from livekit_hardened.patching import bytecode, record
from support import ROOT

BODY = """
async def run(self, *, retries):
    for item in self.items:
        try:
            if not item.done and retries > 1:
                await item
        except ValueError:
            return None
"""


def ask(script, question=None):
    command = [sys.executable, ROOT / ".ci/record" / script]
    answer = subprocess.check_output(command, input=json.dumps(question), text=True, cwd=ROOT)
    return json.loads(answer)


def test_it_holds_everything_that_each_module_uses_of_this_release():
    assert agents.__version__ in record.RECORD["releases"]
    assert set(record.RECORD["fixes"]) == {fix.name for fix in status()}
    assert all(map(record.is_recorded, record.RECORD["packages"]))
    usage = ask("usage.py")
    holding = set(ask("probe.py", [fact for facts in usage.values() for fact in facts])["facts"])
    assert len(holding) > 500
    for module, facts in usage.items():
        recorded = record.RECORD["facts"].get(module.removeprefix("livekit_hardened."), {})
        assert holding.intersection(facts) - recorded.keys() == set(), module


def digest(source):
    [function] = [c for c in compile(source, "", "exec").co_consts if hasattr(c, "co_code")]
    return bytecode.digest(function)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("not item", "item"),
        (" and ", " or "),
        ("> 1", ">= 1"),
        ("> 1", "> 2"),
        ("await item", "item"),
        ("return None", "continue"),
        ("ValueError", "OSError"),
    ],
)
def test_any_change_of_logic_changes_a_bodys_digest(old, new):
    assert digest(BODY.replace(old, new)) != digest(BODY)
