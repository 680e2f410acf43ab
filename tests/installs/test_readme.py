"""The README's commands, as written, in a new clone of the last commit and a new environment."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from installs.outcome import FIXED, OUTCOME, STOCK
from package.results import fixes_that_failed
from support import ROOT


class Newcomer:
    """Has a clone, and a shell in which an environment outside it is active."""

    def __init__(self, folder):
        self.clone, self.venv = folder / "clone", folder / "elsewhere/.venv"
        subprocess.run(["git", "clone", "--quiet", ROOT, self.clone], check=True)
        subprocess.run([sys.executable, "-m", "venv", self.venv], check=True)

    def commands(self, page):
        """The lines of each shell block."""
        blocks = re.findall(r"^```sh\n(.*?)^```", (self.clone / page).read_text(), re.M | re.S)
        return [list(filter(None, block.splitlines())) for block in blocks]

    def types(self, command, *, status=0, cwd=None, **variables):
        ours = ("LIVEKIT_", "PYTEST_", "PYTHON")
        env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        result = subprocess.run(
            ["sh", "-c", f'. "$0"/bin/activate\n{command}', self.venv],
            cwd=cwd or self.clone,
            env=env | variables,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result


@pytest.fixture
def newcomer(tmp_path):
    return Newcomer(tmp_path)


def assert_all_pass(result):
    """With no warning either."""
    assert re.search(r"= \d+ passed(, \d+ skipped)? in ", result.stdout), result.stdout
    assert result.stderr == ""


def test_the_first_three_commands_and_that_uninstalling_restores_stock(newcomer):
    install, with_fixes, without_fixes = newcomer.commands("README.md")[0]
    newcomer.types(install)
    assert_all_pass(newcomer.types(with_fixes))

    result = newcomer.types(without_fixes, status=1)
    assert re.search(r"= \d+ failed(, \d+ (passed|skipped))* in ", result.stdout), result.stdout
    fixes = json.loads(newcomer.types("python -m livekit_hardened --json").stdout)["fixes"]
    assert fixes_that_failed(result) == {fix["name"] for fix in fixes if fix["state"] == "active"}
    assert newcomer.types("git status --porcelain").stdout == ""

    # With the environment inside the clone, the clone's conftest.py applies to the tests too.
    around = shutil.copytree(newcomer.clone, newcomer.venv.parent, dirs_exist_ok=True)
    assert_all_pass(newcomer.types(with_fixes, cwd=around))

    outcome = f'python -c "{OUTCOME}"'
    assert newcomer.types(outcome).stdout.strip() == FIXED
    newcomer.types("pip uninstall --yes livekit-agents-hardened")
    result = newcomer.types(outcome)
    assert (result.stdout.strip(), "hardened" in result.stderr) == (STOCK, False)
    ours = [path for path in newcomer.venv.rglob("*") if "livekit_hardened" in str(path)]
    assert [path for path in ours if path.is_file() and path.suffix != ".pyc"] == []  # pytest's own


def test_the_command_that_runs_the_main_suite(newcomer):
    lines = [line for block in newcomer.commands("README.md") for line in block]
    [command] = [line for line in lines if line.startswith("pip install -e")]
    # Collecting every test shows that nothing is missing; `make test` runs them all.
    result = newcomer.types(command, PYTEST_ADDOPTS="-k test_tagger", PIP_COMPILE="false")
    assert re.search(r"= \d+ passed, .*\d+ deselected", result.stdout), result.stdout

    install = command.partition(" && ")[0]
    assert [install, "pytest"] in newcomer.commands("docs/maintaining.md")
