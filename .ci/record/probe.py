"""Looks at the installed upstream. Reads candidate facts as JSON, and prints what it finds."""

import contextlib
import importlib
import json
import sys

import livekit.agents  # noqa: F401  # first, so that the fixes are applied

from livekit_hardened import registry
from livekit_hardened.patching import bytecode, facts
from livekit_hardened.session import ownership


def module_of(fact):
    return fact.removeprefix("async ").partition(":")[0]


def modules_named(plan):
    for owner, name in plan.names:
        yield getattr(bytecode.upstream_function(owner, name), "__module__", None)
        yield owner.__module__ if isinstance(owner, type) else getattr(owner, "__name__", None)


def bodies(plan):
    for label, code in plan.bodies.items():
        with open(code.co_filename, encoding="utf-8") as source:
            yield label, source.read(), code.co_name, code.co_firstlineno


def task_facts(plan):
    for module in (owner.__name__ for owner, name in plan.names if name == "asyncio"):
        for (function, way), times in facts.task_makers(module).items():
            # Other gathers come and go with each release, and what they start has no role.
            if way != "asyncio.gather" or function.endswith(ownership._GATHER_TOOLSETS):
                yield f"{module}:{function} uses {way}*{times}"


def main(candidates):
    for module in set(map(module_of, candidates)):
        with contextlib.suppress(ImportError):  # another release's
            importlib.import_module(module)
    found = [fact for fact in candidates if module_of(fact) in sys.modules and facts.holds(fact)]
    plans = registry.plans.values()
    named = {*map(module_of, found), *(m for plan in plans for m in modules_named(plan))}
    return {
        "facts": found,
        "tasks": [fact for plan in plans for fact in task_facts(plan)],
        "bodies": [body for plan in plans for body in bodies(plan)],
        "files": [sys.modules[name].__file__ for name in named if str(name).startswith("livekit.")],
    }


if __name__ == "__main__":
    print(json.dumps(main(json.load(sys.stdin))))
