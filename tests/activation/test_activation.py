"""The fixes reach every process, and no set-up problem breaks the import."""

import asyncio
import json
import textwrap
from unittest import mock

import pytest
from livekit.agents.voice import agent_activity

from support import ROOT, before, python

CONFIRM = ROOT / "livekit-agents/livekit_hardened/confirm"
# A failure in mid-reply is reported by `tts_failover`, which one run below disables.
QUICK_AND_OWN = "not random and not failure_in_mid_reply and not cut_short"
ORDERED = """
def fixed():
    from livekit import rtc
    emitter, calls = rtc.EventEmitter(), []
    emitter.once("x", calls.append)
    emitter.off("x", calls.append)
    emitter.emit("x", 1)
    return calls == []
"""
# As if Python had skipped the .pth file.
NO_HOOK = """
import sys
sys.meta_path[:] = [f for f in sys.meta_path if type(f).__module__ != "_livekit_hardened_hook"]
"""


def run(*parts, **settings):
    return python("-c", "\n".join(map(textwrap.dedent, parts)), **settings)


def test_start_up_imports_only_the_hook():
    result = run("import sys; print([name for name in sys.modules if 'livekit' in name])")
    assert result.stdout.strip() == "['_livekit_hardened_hook']"


def test_applying_the_fixes_imports_no_tests():
    program = """
        import sys, livekit_hardened
        assert any(fix.state == "active" for fix in livekit_hardened.status())
        print([name for name in sys.modules if name == "_pytest" or ".confirm" in name])
    """
    assert run(program).stdout.strip() == "[]"


def test_rtc_alone_is_fixed_in_every_kind_of_child(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        ORDERED
        + textwrap.dedent("""
        if __name__ == "__main__":
            import multiprocessing, sys
            for method in ("spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(fixed))
            print(fixed(), "livekit.agents" in sys.modules)
        """)
    )
    assert python(program).stdout.split() == ["True", "True", "True", "False"]


def test_a_finder_that_gets_ahead_does_not_hide_the_import():
    eager_finder = """
        import importlib.util, sys, _livekit_hardened_hook as hook
        from importlib.machinery import PathFinder
        class Eager:
            def find_spec(self, name, path=None, target=None):
                return PathFinder.find_spec(name, path) if name.startswith("livekit.") else None
        hook.install()
        sys.meta_path.insert(0, Eager())
    """
    check = """
        print(fixed(), sum(type(f).__module__ == hook.__name__ for f in sys.meta_path))
        print(type(importlib.util.find_spec("livekit.rtc").loader).__name__)
    """
    assert run(eager_finder, ORDERED, check).stdout.split() == ["True", "1", "SourceFileLoader"]


def test_install_applies_the_fixes_once_and_keeps_earlier_handlers():
    program = """
        import livekit_hardened
        from livekit import rtc
        emitter = rtc.EventEmitter()
        emitter.on("x", lambda: print("early"))
        print(fixed(), {fix.state for fix in livekit_hardened.status()})
        livekit_hardened.install()
        patched = rtc.EventEmitter.on
        livekit_hardened.install()
        print(fixed(), rtc.EventEmitter.on is patched)
        emitter.emit("x", 1)
    """
    result = run(NO_HOOK, ORDERED, program)
    assert result.stdout.splitlines() == ["False {'unavailable'}", "True True", "early"]


def test_status_command():
    result = python("-m", "livekit_hardened", "--json", DISABLE=' " Tagger, speech-id ," ')
    states = {fix["name"]: fix["state"] for fix in json.loads(result.stdout)["fixes"]}
    assert (result.returncode, result.stderr) == (0, "")
    assert states["tagger"] == states["speech_id"] == "disabled"
    assert states["event_emitter"] == states["teardown"] == "active"
    assert states["tts_recovery"] == ("active" if before("1.6.9") else "already upstream")


@pytest.mark.parametrize(
    ("disabled", "tests", "fixes"),
    [
        (
            "tts_failover, teardown",
            "core/test_tts_recovery.py failover/test_tts_audio.py",
            "tts_recovery tts_audio",
        ),
        ("tts_audio, event_emitter", "failover/test_health.py", "llm_failover tts_failover"),
    ],
)
def test_fixes_that_share_seams_work_without_one_another(disabled, tests, fixes):
    paths = [ROOT / "tests" / name for name in tests.split()]
    paths += [CONFIRM / f"test_{fix}.py" for fix in fixes.split()]
    result = python("-m", "pytest", "-q", "-k", QUICK_AND_OWN, *paths, cwd=ROOT, DISABLE=disabled)
    assert result.returncode == 0, result.stdout


def test_each_bad_setting_gets_one_warning_that_names_it():
    result = python(
        *("-m", "livekit_hardened"),
        DISABLE="tagger,teardwn",
        DRAIN_TIMEOUT="abc",
        CLOSE_TIMEOUT="-1",
        FINISH_TIMEOUT="soon",
        STRICT="maybe",
    )
    assert result.returncode == 0
    warnings = result.stderr.splitlines()
    assert len(warnings) == 5
    for name in ("DISABLE", "DRAIN_TIMEOUT", "CLOSE_TIMEOUT", "FINISH_TIMEOUT", "STRICT"):
        [warning] = [line for line in warnings if line.startswith(f"LIVEKIT_HARDENED_{name}=")]
        assert "it accepts" in warning
    assert ["tagger", "disabled"] in [line.split()[:2] for line in result.stdout.splitlines()]


def test_strict_mode_turns_a_warning_into_an_error():
    result = run("import livekit.rtc", DRAIN_TIMEOUT="nan", STRICT=" TRUE ")
    assert result.returncode == 1
    assert "LIVEKIT_HARDENED_DRAIN_TIMEOUT='nan' is not valid" in result.stderr


CHANGED_UPSTREAM = """
    import livekit.agents, livekit_hardened, runpy
    from livekit.agents.voice import io
    livekit_hardened.registry.NEWEST_TESTED = "1.6.3"
    del io.AudioOutput.on_playback_finished  # the last seam that the teardown fix checks
    stock = livekit.agents.AgentSession.__aexit__
    livekit_hardened.install()
    livekit_hardened.install()
    print("untouched:", livekit.agents.AgentSession.__aexit__ is stock)
    runpy.run_module("livekit_hardened", run_name="__main__")
"""


def test_a_missing_seam_skips_that_fix_whole_and_an_untested_release_warns():
    result = run(NO_HOOK, CHANGED_UPSTREAM)
    rows = {line.split()[0]: line.split()[1] for line in result.stdout.splitlines()}
    assert result.returncode == 1
    assert (rows["untouched:"], rows["teardown"], rows["tagger"]) == (
        "True",
        "unavailable",
        "active",
    )
    assert result.stderr.count(" is untested") == 1
    assert result.stderr.count("teardown fix is skipped") == 1
    assert "AudioOutput.on_playback_finished" in result.stderr


@pytest.mark.parametrize("newest_tested", ["1.6.3", "1.99"])
def test_strict_mode_refuses_a_changed_upstream(newest_tested):
    result = run(NO_HOOK, CHANGED_UPSTREAM.replace("1.6.3", newest_tested), STRICT="1")
    assert "HardeningError" in result.stderr
    assert "untouched" not in result.stdout


def test_a_method_that_instrumentation_has_wrapped_first_is_still_recognised():
    program = """
        import livekit_hardened
        from livekit.agents import AgentSession

        def instrument(original):
            async def traced(self, *args, **kwargs):
                return await original(self, *args, **kwargs)
            return traced

        AgentSession.start = instrument(AgentSession.start)
        livekit_hardened.install()
        print([f.reason for f in livekit_hardened.status() if f.needed and f.state != "active"])
    """
    assert run(NO_HOOK, program).stdout.strip() == "[]"


@pytest.mark.parametrize("name", ["sleep", "Event", "create_task", "gather"])
def test_asyncio_can_be_mocked_through_one_of_upstreams_modules(name):
    real, theirs = getattr(asyncio, name), getattr(agent_activity.asyncio, name)
    with mock.patch(f"livekit.agents.voice.agent_activity.asyncio.{name}") as fake:
        assert getattr(asyncio, name) is fake
    assert getattr(asyncio, name) is real
    assert getattr(agent_activity.asyncio, name) is theirs


@pytest.mark.parametrize("name", ["create_task", "ensure_future", "gather"])
def test_monkeypatch_through_one_of_upstreams_modules_is_undone(name):
    real, fake = getattr(asyncio, name), mock.Mock()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(f"livekit.agents.voice.agent_activity.asyncio.{name}", fake)
            assert getattr(asyncio, name) is fake
        assert getattr(asyncio, name) is real
    finally:
        setattr(asyncio, name, real)
