"""The other tests trust what the plugin records, so its script is tested on its own."""

import ast
import asyncio
from pathlib import Path

import pytest
from livekit.agents import APIConnectionError, Plugin
from livekit.plugins import faults as plugin
from livekit.plugins.faults import STT, RealtimeModel, offline_session, run

import livekit_hardened
from support import now, settle
from teardown.sites import Caller


def test_it_is_a_registered_plugin():
    assert "livekit.plugins.faults" in [plugin.package for plugin in Plugin.registered_plugins]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_it_imports_only_public_names_of_the_package():
    """The two are released apart. A bare `import livekit_hardened` would hide what is used."""
    files = Path(plugin.__file__).parent.rglob("*.py")
    used = {n for file in files for n in imported_names(file) if n.startswith("livekit_hardened")}
    assert used
    assert used <= {f"livekit_hardened.{name}" for name in livekit_hardened.__all__}


@pytest.mark.parametrize(("fault", "dies"), [("hang", True), ("swallow_cancellation", False)])
async def test_cancelling_a_wait(faults, fault, dies):
    getattr(faults, fault)("x")
    task = asyncio.create_task(faults.at("x"))
    await faults.reached("x")
    task.cancel()
    await settle()
    assert task.done() == dies
    faults.recover("x")
    await settle()
    assert (task.done(), task.cancelled()) == (True, dies)


async def test_a_fault_can_be_limited_and_replaced(faults):
    faults.fail("x", times=1)
    with pytest.raises(APIConnectionError):
        await faults.at("x")
    await faults.at("x")
    faults.delay("x", 30)
    await faults.at("x")
    assert (faults.visits("x"), now()) == (3, pytest.approx(30))


def test_a_point_that_cannot_wait_says_so(faults):
    faults.go_silent("x", times=1)
    assert [faults.passes("x"), faults.passes("x")] == [False, True]
    faults.hang("x")
    with pytest.raises(ValueError, match="cannot wait"):
        faults.passes("x")


@pytest.mark.parametrize("kind", ["pipeline", "batch stt", "realtime"])
async def test_a_conversation_is_held_and_recorded(faults, kind):
    options = {
        "pipeline": {},
        "batch stt": {"stt": STT(faults, streaming=False)},
        "realtime": {"llm": RealtimeModel(faults, ["Good day."]), "stt": None},
    }[kind]
    async with offline_session(faults, ["Good day."], **options) as session:
        speaker = session.output.audio
        await session.start(Caller(faults))
        session.input.audio.say("hello")
        await settle(5)
        assert "vad" in faults.still_open
    messages = [item.text_content for item in session.history.items if item.type == "message"]
    assert messages == ["hello", "Good day."]
    assert speaker.played == pytest.approx(0.2, abs=0.02)
    assert faults.still_open == []


def test_run_gives_up_on_a_wait_that_never_ends():
    with pytest.raises(TimeoutError):
        run(asyncio.Event().wait(), timeout=60)


def test_a_point_is_unvisited_until_a_visit_follows_its_script(faults):
    faults.passes("x")
    faults.go_silent("x")
    faults.go_silent("y", times=0)
    assert faults.unvisited == ["x"]
    faults.passes("x")
    assert faults.unvisited == []
