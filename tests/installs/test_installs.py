"""The ways to install, each into a new environment outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from installs.outcome import FIXED, OUTCOME, STOCK
from package.results import fixes_that_failed, the_one_line
from support import ROOT, python

UV = os.environ.get("UV", "uv")
GIT_URL = f"git+{ROOT.as_uri()}"
FAULTS = "livekit-plugins/livekit-plugins-faults"

USER_PROGRAM = """
from livekit.agents import AgentSession
from livekit.plugins.faults import Faults, offline_session
from livekit_hardened import TeardownBudget, close_report, set_teardown_budget, status


async def close() -> list[int]:
    session: AgentSession[None] = offline_session(Faults())
    set_teardown_budget(session, TeardownBudget(drain=30, close=5))
    await session.aclose()
    report = close_report(session)
    return [step.location.line for step in report.steps if step.location] if report else []


states: dict[str, str] = {fix.name: fix.state for fix in status()}
TeardownBudget(drain="30")  # type: ignore[arg-type]
"""


def sh(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr


class Environment:
    def __init__(self, folder):
        self.folder, self.python = folder, folder / "venv/bin/python"
        sh(UV, "venv", "--python", sys.executable, folder / "venv")

    def uv(self, verb, *args):
        sh(UV, "pip", verb, "--python", self.python, *args)

    def confirm(self, **settings):
        command = [self.python.with_name("pytest"), "-q", "--pyargs", "livekit_hardened"]
        return python(*command, executable=self.python, cwd=self.folder, **settings)

    def run(self, *args):
        result = python(*args, executable=self.python, cwd=self.folder)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "hardened" not in result.stderr
        return result.stdout.strip()


@pytest.fixture
def env(tmp_path):
    return Environment(tmp_path)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """uv builds the sdist, and then the wheel from that."""
    folder = tmp_path_factory.mktemp("dist")
    sh(UV, "build", "--out-dir", folder, ROOT)
    [built] = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def faults_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    sh(UV, "build", "--out-dir", folder, ROOT / FAULTS)
    [built] = folder.glob("*.whl")
    return built


def test_the_wheel_owns_none_of_upstreams_files(wheel):
    top = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in top if not name.endswith(".dist-info")} == {
        *("livekit_hardened", "livekit_hardened.pth", "livekit_hardened.start"),
        "_livekit_hardened_hook.py",
    }


def test_a_pinned_release_is_kept_and_a_plugin_can_be_added(env, wheel):
    env.uv("install", wheel, "livekit-agents==1.7.1")
    env.uv("install", "livekit-plugins-deepgram==1.7.1")
    assert env.run("-c", f"import livekit.plugins.deepgram; {OUTCOME}") == FIXED
    assert env.run("-m", "livekit_hardened").startswith("livekit-agents 1.7.1,")


def test_extras_install_upstreams_plugins(env, wheel):
    env.uv("install", f"{wheel}[openai,silero]")
    assert env.run("-c", f"from livekit.plugins import openai, silero; {OUTCOME}") == FIXED


def test_the_dockerfiles_steps(tmp_path, wheel):
    """In a folder, in place of the image. The first step only installs uv and adds a user."""
    page, project, image = (ROOT / "docs/deploying.md").read_text(), tmp_path / "a", tmp_path / "b"
    for source, target in [(wheel, "wheels/"), (ROOT / "examples/worker.py", "src/agent.py")]:
        (project / os.path.dirname(target)).mkdir(parents=True)
        shutil.copy(source, project / target)

    def run(command, cwd, **variables):
        path = f"{cwd}/.venv/bin:{os.path.dirname(shutil.which(UV))}:{os.environ['PATH']}"
        env = os.environ | {"PATH": path, "UV_PYTHON": sys.executable} | variables
        return subprocess.run(command, shell=True, cwd=cwd, env=env, timeout=900).returncode

    [add] = re.findall(r"`(uv add .*?)`", page)
    assert run(f"uv init --bare && {add}", project) == 0
    shutil.copytree(project, image, ignore=shutil.ignore_patterns(".venv"))
    _, *steps = re.findall(r"^RUN (.*)", page, re.M)
    [start] = re.findall(r"^CMD (.*)", page, re.M)
    assert run(" && ".join([*steps, " ".join([*json.loads(start), "--help"])]), image) == 0
    assert run(" && ".join(steps), image, LIVEKIT_HARDENED_DRAIN_TIMEOUT="soon") == 1


def test_git_urls_serve_a_users_tests_and_type_checks(env):
    env.uv("install", GIT_URL, f"{GIT_URL}#subdirectory={FAULTS}", "pytest", "mypy")
    for example in (ROOT / "examples/testing").glob("*.py"):
        (env.folder / example.name).write_bytes(example.read_bytes())
    assert "3 passed" in env.run("-m", "pytest", "test_receptionist.py")
    (env.folder / "program.py").write_text(USER_PROGRAM)
    assert env.run("-m", "mypy", "--strict", "program.py").startswith("Success")


def test_a_target_folder_needs_install(env, wheel):
    env.uv("install", "--target", env.folder / "vendor", wheel)
    prelude = "import sys; sys.path.insert(0, 'vendor'); import livekit_hardened;"
    assert env.run("-c", prelude + OUTCOME) == STOCK
    assert env.run("-c", f"{prelude} livekit_hardened.install(); {OUTCOME}") == FIXED


@pytest.mark.parametrize("tools", ["pytest pytest-asyncio", "pytest==8.0.0"])
def test_two_wheels_confirm_the_fixes_on_a_pinned_release(env, wheel, faults_wheel, tools):
    env.uv("install", wheel, faults_wheel, "livekit-agents==1.7.1", *tools.split())
    result = env.confirm()
    assert result.returncode == 0, result.stdout + result.stderr

    fixes = json.loads(env.run("-m", "livekit_hardened", "--json"))["fixes"]
    result = env.confirm(DISABLE="all")
    assert result.returncode == 1
    assert fixes_that_failed(result) == {fix["name"] for fix in fixes if fix["state"] == "active"}


def test_one_line_says_what_the_tests_lack(env, wheel, faults_wheel):
    env.uv("install", wheel, "pytest", "pytest-asyncio")
    assert the_one_line(env.confirm()).startswith("install livekit-plugins-faults ")

    env.uv("install", faults_wheel)
    [plugin] = env.folder.glob("venv/lib/*/site-packages/livekit/plugins/faults/__init__.py")
    source = plugin.read_text()
    plugin.unlink()  # it may be a hard link into the installer's cache
    plugin.write_text(f'{source}\n__version__ = "0.1.0"\n')
    line = the_one_line(env.confirm())
    assert line.startswith("install livekit-plugins-faults ")
    assert line.endswith("(found 0.1.0)")

    for hook in env.folder.glob("venv/lib/*/site-packages/livekit_hardened.*"):
        hook.unlink()
    assert "the start-up hook did not run" in the_one_line(env.confirm())
