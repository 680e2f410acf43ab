"""Reads the output of `pytest --pyargs livekit_hardened`."""

import re


def fixes_that_failed(result):
    assert not re.search(r"^ERROR \S+\.py($|::| - )", result.stdout, re.MULTILINE), result.stdout
    return set(re.findall(r"^FAILED \S*?test_(\w+)\.py::", result.stdout, re.MULTILINE))


def the_one_line(result):
    """What a run that could not begin gave as the reason."""
    assert result.returncode == 2, result.stdout + result.stderr
    [line] = re.findall(r"ERROR collecting .*\n(.*)\n=+ ", result.stdout)
    return line
