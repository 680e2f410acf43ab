"""Choosing fixes, and variables that cannot work."""

import json

import pytest

from support import python

CORE = ["event_emitter", "tagger", "teardown", "tts_recovery"]
TWO_CALLS = """
from livekit.agents import Agent
from livekit.plugins.faults import Faults, offline_session, run
import os
os.environ.update({late})

async def main():
    for _ in range(2):
        async with offline_session(Faults()) as session:
            await session.start(Agent(instructions=""))
run(main())
"""


def states(**settings):
    result = python("-m", "livekit_hardened", "--json", **settings)
    return {fix["name"]: fix for fix in json.loads(result.stdout)["fixes"]}, result.stderr


def test_only_turns_on_the_fixes_named_and_disable_wins_over_it():
    fixes, warnings = states(
        ONLY=' "Tagger, event-emitter  teardown,tts_recovery,speech_id," ', DISABLE="speech_id"
    )
    assert warnings == ""
    needed = {name: fix for name, fix in fixes.items() if fix["needed"]}
    active = [name for name, fix in needed.items() if fix["state"] == "active"]
    assert sorted(active) == [name for name in CORE if name in needed]
    assert fixes["job"]["reason"] == "by LIVEKIT_HARDENED_ONLY"
    assert fixes["speech_id"]["reason"] == "by LIVEKIT_HARDENED_DISABLE"


def test_a_misspelt_name_in_only_is_reported_and_turns_nothing_more_on():
    fixes, warnings = states(ONLY="tagger,teardwn")
    assert [name for name, fix in fixes.items() if fix["state"] == "active"] == ["tagger"]
    [warning] = warnings.splitlines()
    assert "LIVEKIT_HARDENED_ONLY" in warning
    assert "ignoring teardwn" in warning


@pytest.mark.parametrize(
    ("late", "problem"),
    [
        ("LIVEKIT_HARDENED_DISABLE", "too late"),
        ("LIVEKIT_HARDENED_ONLY", "too late"),
        ("LIVEKIT_HARDENED_HEDGE_DELAY_MS", "not a setting"),
    ],
)
def test_a_variable_from_a_late_env_file_gets_one_warning_by_the_first_start(late, problem):
    harmless = "LIVEKIT_HARDENED_DRAIN_TIMEOUT='5'"
    result = python("-c", TWO_CALLS.format(late=f"{late}='tagger', {harmless}"), STRICT="0")
    assert result.returncode == 0, result.stderr
    [warning] = [line for line in result.stderr.splitlines() if "LIVEKIT_HARDENED" in line]
    assert warning.startswith(f"{late} ")
    assert problem in warning


def test_an_unknown_variable_is_reported_at_import():
    result = python("-c", "import livekit.agents", HEDGE_DELAY_MS="500")
    [warning] = result.stderr.splitlines()
    assert warning.startswith("LIVEKIT_HARDENED_HEDGE_DELAY_MS is not a setting")
