"""A note around an async method sees it begin and end, and can cost it nothing."""

import pytest

from livekit_hardened.patching import Patch


def noted(note, seen):
    class Upstream:
        async def work(self, error=None):
            seen.append("work")
            if error:
                raise error
            return "result"

    patch = Patch(lambda name: seen.append(f"bug in {name}"))
    patch.around(Upstream, "work", note)
    assert patch.problems == []
    patch.commit()
    return Upstream()


async def test_after_an_error_of_the_method_only_the_clean_up_runs():
    def note(*_, **__):
        try:
            yield
            seen.append("after")
        finally:
            seen.append("clean-up")

    upstream = noted(note, seen := [])
    assert await upstream.work() == "result"
    with pytest.raises(KeyError):
        await upstream.work(KeyError())
    assert seen == ["work", "after", "clean-up", "work", "clean-up"]


@pytest.mark.parametrize("expected", [["bug in work", "work"], ["work", "bug in work"]])
async def test_an_error_of_the_note_is_only_reported(expected):
    def note(*_, **__):
        if expected[0] == "work":
            yield
        raise ZeroDivisionError

    assert await noted(note, seen := []).work() == "result"
    assert seen == expected
