"""`pytest --pyargs livekit_hardened`, run from projects that have settings of their own."""

import socket
import textwrap

import pytest

from livekit_hardened import status
from package.results import fixes_that_failed, the_one_line
from support import python

STRICT = "filterwarnings = error\nxfail_strict = true\naddopts = --strict-markers --strict-config"
AUTO = f"asyncio_mode = auto\n{STRICT} --import-mode=importlib"
OWN_NAMES = "python_files = check_*.py\npython_functions = check\ntestpaths = checks"
PROJECTS = {
    "asyncio auto, own names": f"{AUTO}\n{OWN_NAMES}",
    "anyio auto, quiet logs": f"anyio_mode = auto\nlog_level = CRITICAL\n{STRICT} -p no:asyncio",
    "no async plugin, doctests": (
        f"{STRICT} -p no:asyncio -p no:anyio -W error --import-mode=append --doctest-modules"
    ),
    "xdist": f"asyncio_mode = strict\n{STRICT} -n 2",
}
MARKS_EVERY_TEST = """
    def pytest_collection_modifyitems(items):
        for item in items:
            item.add_marker("asyncio")
"""
OWN_TESTS = """
    import asyncio, os, time

    async def test_the_project_keeps_its_variables_its_fixtures_and_its_clock(request):
        assert os.environ["LIVEKIT_API_KEY"] == "key"
        assert os.environ["LIVEKIT_HARDENED_DRAIN_TIMEOUT"] == "0"
        assert "default_settings" not in request.fixturenames
        assert abs(asyncio.get_running_loop().time() - time.monotonic()) < 60
"""


def confirm(folder, *args, ini="", **settings):
    if "no:asyncio" not in ini:  # or pytest-asyncio warns
        ini += "\nasyncio_default_fixture_loop_scope = function"
    (folder / "pytest.ini").write_text(f"[pytest]\n{ini}\n")
    command = ["-m", "pytest", "-q", "--pyargs", "livekit_hardened", *args]
    return python(*command, cwd=folder, **settings)


@pytest.mark.parametrize("project", PROJECTS)
def test_they_pass_whatever_the_projects_configuration(tmp_path, project):
    result = confirm(tmp_path, ini=PROJECTS[project])
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    for fix in status():
        if fix.reason.startswith("not offered") and project != "xdist":
            assert f"({fix.reason}): {fix.name}" in result.stdout


def test_with_the_fixes_off_each_defect_of_this_release_fails(tmp_path):
    result = confirm(tmp_path, ini=AUTO, DISABLE="all")
    assert fixes_that_failed(result) == {fix.name for fix in status() if fix.needed}
    assert (result.returncode, result.stderr) == (1, "")


def test_a_deployments_variables_are_neither_used_nor_lost(tmp_path, monkeypatch):
    (tmp_path / "test_own.py").write_text(textwrap.dedent(OWN_TESTS))
    (tmp_path / "conftest.py").write_text(textwrap.dedent(MARKS_EVERY_TEST))
    (metrics := tmp_path / "metrics").mkdir()
    (metrics / "kept").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        variables = {
            "LIVEKIT_URL": f"ws://{address}",
            "LIVEKIT_API_KEY": "key",
            "LIVEKIT_API_SECRET": "a secret of thirty-two characters",
            "PROMETHEUS_MULTIPROC_DIR": str(metrics),
        }
        for name in ("LIVEKIT_INFERENCE_URL", "LIVEKIT_OBSERVABILITY_URL", "http_proxy"):
            variables[name] = f"http://{address}"
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        limits = {"DRAIN_TIMEOUT": "0", "CLOSE_TIMEOUT": "inf", "FINISH_TIMEOUT": "1"}
        result = confirm(tmp_path, "test_own.py", ini=AUTO, HEDGE_DELAY="0.1", **limits)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert result.returncode == 0, result.stdout
    assert list(metrics.iterdir()) == [metrics / "kept"]


@pytest.mark.parametrize("installs", [False, True])
def test_without_the_hook_only_the_projects_own_install_applies_the_fixes(tmp_path, installs):
    (tmp_path / "conftest.py").write_text(
        "import sys, livekit_hardened, _livekit_hardened_hook as hook\n"
        "sys.meta_path.remove(hook._finder)\n" + "livekit_hardened.install()\n" * installs
    )
    result = confirm(tmp_path, "-k", "tagger or startup_log")
    if installs:
        assert result.returncode == 0, result.stdout
    else:
        assert "the start-up hook did not run" in the_one_line(result)


def test_a_setting_that_strict_mode_refuses_is_named(tmp_path):
    result = confirm(tmp_path, STRICT="1", DRAIN_TIMEOUT="soon")
    assert the_one_line(result).startswith("LIVEKIT_HARDENED_DRAIN_TIMEOUT='soon' is not valid")
