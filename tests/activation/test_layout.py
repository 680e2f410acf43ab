"""The rules in docs/maintaining.md about what may import and change what."""

import ast
import inspect
import itertools
import re
import sys

from layout import PACKAGE, imported_closure, imports_of
from livekit_hardened import patching, registry, status

ROWS = [
    {"aio"},
    {"budgets", "metrics", "patching", "replaced_bodies", "seams", "settings", "telemetry"},
    {"call"},
    {"providers"},
    {"fixes"},
    {"registry"},
    {"__init__", "__main__", "cleanup"},
]
MODULES = sorted(PACKAGE.rglob("*.py"))


def place(module):
    return module.relative_to(PACKAGE).parts[0].removesuffix(".py")


def row(module):
    [index] = [index for index, places in enumerate(ROWS) if place(module) in places]
    return index


def test_each_row_imports_only_from_the_rows_above_it():
    wrong = [(m, other) for m in MODULES for other in imports_of(m)[0] if row(other) > row(m)]
    assert wrong == []
    assert not any("livekit_hardened" in imports_of(module)[1] for module in MODULES)


def test_aio_needs_only_the_standard_library():
    others = set().union(*(imports_of(m)[1] for m in MODULES if place(m) == "aio"))
    assert {"asyncio"} <= others <= sys.stdlib_module_names


def test_no_fix_imports_another():
    own = {
        fix.name: {m for m in imported_closure(f"fixes.{fix.module}") if place(m) == "fixes"}
        for fix in registry._FIXES
    }
    assert all(own.values())
    assert [(a, b) for a, b in itertools.combinations(own, 2) if own[a] & own[b]] == []


def test_only_aio_reads_asyncios_private_fields():
    private = re.compile(r"\b(_fut_waiter|_callbacks|_waiters|_children|asyncio\._\w+)\b")
    assert {place(module) for module in MODULES if private.search(module.read_text())} == {"aio"}


def test_only_its_own_methods_change_a_call():
    through_call = re.compile(r"(self\._)?call\.(?!session\b)")
    writes = [
        f"{module.name}: {ast.unparse(node)}"
        for module in MODULES
        for node in ast.walk(ast.parse(module.read_text()))
        if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))
        and through_call.match(ast.unparse(node))
    ]
    assert writes == []


def test_every_wrapper_accepts_keywords_that_it_does_not_know():
    status()
    wrappers = [layer.wrapper for m in patching._methods.values() for layer in m.layers]
    assert len(wrappers) > 50
    kinds = {w: [p.kind for p in inspect.signature(w).parameters.values()] for w in wrappers}
    assert [w for w in wrappers if inspect.Parameter.VAR_KEYWORD not in kinds[w]] == []


def test_the_first_release_of_the_faults_plugin_still_finds_its_import():
    from livekit_hardened.cleanup import stacks

    assert callable(stacks.waiting_at)
