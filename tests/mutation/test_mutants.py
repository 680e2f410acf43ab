"""Which statements become mutants, and what is left of a file without one."""

from mutation.mutants import mutants_of

SOURCE = """
def helper(patch):
    patch.wrap(A, "not in a plan", f)

def plan(patch):
    patch.uses(A, "a check")
    other.plan(patch, adapters)
    for name in names:
        patch.wrap(
            A, name, f
        )
    lifecycle.on_start(patch, f)
"""


def test_only_the_changes_in_a_plan_are_removed_and_each_is_put_back(tmp_path):
    (tmp_path / "fixes").mkdir()
    (file := tmp_path / "fixes/tagger.py").write_text(SOURCE)
    subscription, wrap = mutants_of(tmp_path)
    assert str(subscription) == "fixes/tagger.py:12 lifecycle.on_start(patch, f)"
    assert (str(wrap), wrap.owner) == ("fixes/tagger.py:9 patch.wrap(A, name, f)", "tagger")
    with wrap.applied_to(tmp_path):
        assert file.read_text().endswith("names:\n        pass\n    lifecycle.on_start(patch, f)\n")
    assert file.read_text() == SOURCE
