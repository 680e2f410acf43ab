"""The rules in docs/maintaining.md about what may import and change what."""

import ast
import graphlib
import inspect
import itertools
import re
import sys

from layout import PACKAGE, imported_closure, imports_of
from livekit_hardened import registry, status
from livekit_hardened.patching import methods, patch

ROWS = [
    {"aio"},
    {"patching"},
    {"runtime"},
    {"session"},
    {"providers"},
    {"fixes"},
    {"registry"},
    {"__init__", "__main__", "conftest"},
]
TESTS = sorted(PACKAGE.glob("confirm/*.py"))
MODULES = sorted(set(PACKAGE.rglob("*.py")) - set(TESTS))


def place(module):
    return module.relative_to(PACKAGE).parts[0].removesuffix(".py")


def row(module):
    [index] = [index for index, places in enumerate(ROWS) if place(module) in places]
    return index


def test_each_row_imports_only_from_the_rows_above_it():
    wrong = [(m, other) for m in MODULES for other in imports_of(m)[0] if row(other) > row(m)]
    assert wrong == []
    assert not any("livekit_hardened" in imports_of(module)[1] for module in MODULES)


def test_no_module_imports_one_that_leads_back_to_it():
    graphlib.TopologicalSorter({module: imports_of(module)[0] for module in MODULES}).prepare()


def test_only_aio_waits_for_tasks_with_a_time_limit():
    waits = re.compile(r"asyncio\.(wait|wait_for|timeout)\(")
    assert {place(module) for module in MODULES if waits.search(module.read_text())} == {"aio"}


def test_nothing_imports_the_tests_or_pytest():
    assert [m for m in MODULES if imports_of(m)[0] & set(TESTS)] == []
    assert [m for m in MODULES if {"pytest", "_pytest"} & imports_of(m)[1]] == []


def test_the_tests_need_only_what_comes_with_pytest_and_livekit_agents():
    others = set().union(*(imports_of(module)[1] for module in TESTS)) - sys.stdlib_module_names
    allowed = {"livekit", "livekit_hardened", "pytest", "packaging"}
    allowed |= {"aiohttp", "opentelemetry", "prometheus_client"}
    assert others - allowed == set()


def test_every_fix_has_a_file_of_regression_tests_and_every_such_file_a_fix():
    files = {m.stem.removeprefix("test_"): m for m in TESTS if m.stem.startswith("test_")}
    assert set(files) == {fix.name for fix in registry._FIXES}
    assert [name for name, m in files.items() if "mark.regression" not in m.read_text()] == []


def test_aio_needs_only_the_standard_library():
    others = set().union(*(imports_of(m)[1] for m in MODULES if place(m) == "aio"))
    assert {"asyncio"} <= others <= sys.stdlib_module_names


def test_no_fix_imports_another():
    own = {
        fix.name: {m for m in imported_closure(f"fixes.{fix.name}") if place(m) == "fixes"}
        for fix in registry._FIXES
    }
    assert all(own.values())
    assert [(a, b) for a, b in itertools.combinations(own, 2) if own[a] & own[b]] == []


def test_only_aio_reads_asyncios_private_fields():
    private = re.compile(r"\b(_fut_waiter|_callbacks|_waiters|_children|asyncio\._\w+)\b")
    assert {place(module) for module in MODULES if private.search(module.read_text())} == {"aio"}


def test_only_its_own_methods_change_a_call():
    through_call = re.compile(r"(self\._)?call\.(?!session\b|part\b)")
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
    layers = [layer for method in patch._methods.values() for layer in method.layers]
    wrappers = [f(print) if kind is methods.Kind.DECORATOR else f for kind, f in layers]
    assert len(wrappers) > 50
    kinds = {w: [p.kind for p in inspect.signature(w).parameters.values()] for w in wrappers}
    assert [w for w in wrappers if inspect.Parameter.VAR_KEYWORD not in kinds[w]] == []


def test_no_method_has_two_wrappers():
    """Notes cannot change a call's arguments or result, so a method may have any number."""
    status()
    notes = (methods.Kind.NOTE, methods.Kind.AROUND)
    # tts_recovery serves old releases, and has to work when it is the only TTS fix that is on.
    exempt = (patch.__name__, "livekit_hardened.fixes.tts_recovery")
    shared = {
        name
        for (_, name), method in patch._methods.items()
        if sum(k not in notes and f.__module__ not in exempt for k, f in method.layers) > 1
    }
    assert shared == set()
