"""Lists what has changed under the fixes, from a tested release to the one that is installed.

Usage: changes.py UV [TESTED_RELEASE]. Exits 1 if a fix stands down.
"""

import ast
import difflib
import re
import subprocess
import sys
import tempfile
from importlib.metadata import Distribution, distribution, requires
from pathlib import Path

import livekit_hardened
from livekit_hardened import registry
from livekit_hardened.patching import record

# A close can be held up by whatever these wait for, whether or not a fix wraps it.
WATCHED = re.compile(r"voice/|ipc/|job\.py|.*fallback_adapter\.py")
WAITS = re.compile(r"\b(await|async (with|for)|create_task|ensure_future)\b")


def functions(package):
    """The code of each function, without docstrings or comments, by file and qualified name."""
    found = {}

    def collect(node, file, prefix=""):
        for child in node.body:
            if isinstance(child, ast.ClassDef):
                collect(child, file, f"{prefix}{child.name}.")
            elif isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef)):
                child.body = child.body[bool(ast.get_docstring(child)) :]
                found[file, prefix + child.name] = ast.unparse(child).splitlines()

    for path in sorted(package.rglob("*.py")):
        collect(ast.parse(path.read_text()), path.relative_to(package).as_posix())
    return found


def fixes_by_function():
    users = {}
    for fix, plan in registry.plans.items():
        for fact in record.facts_for(fix, registry.NEWEST_TESTED):
            module, _, name = re.sub(r"^async |[( ].*", "", fact).partition(":")
            file = module.removeprefix("livekit.agents.").replace(".", "/") + ".py"
            users.setdefault((file, name), set()).add(fix)
        for owner, name in plan.names:
            for cls in getattr(owner, "__mro__", [None]):
                module = cls.__module__ if cls else getattr(owner, "__name__", "")
                file = module.removeprefix("livekit.agents.").replace(".", "/") + ".py"
                key = file, f"{cls.__qualname__}.{name}" if cls else name
                users.setdefault(key, set()).add(fix)
    return users


def section(title, lines):
    print(f"\n## {title}\n", *(lines or ["None."]), sep="\n")


def main(uv, tested=registry.NEWEST_TESTED):
    down = [fix for fix in livekit_hardened.status() if fix.needed and fix.state == "unavailable"]
    installed = distribution("livekit-agents")
    with tempfile.TemporaryDirectory() as folder:
        install = [uv, "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
        subprocess.run([*install, "--target", folder, f"livekit-agents=={tested}"], check=True)
        old = functions(Path(folder, "livekit/agents"))
        old_needs = set(next(Distribution.discover(path=[folder])).requires)
    new = functions(Path(installed.locate_file("livekit/agents")))

    users, touched, waits = fixes_by_function(), [], []
    for key in sorted(old.keys() | new.keys()):
        diff = list(difflib.unified_diff(old.get(key, []), new.get(key, []), n=0, lineterm=""))[2:]
        diff = [f"  {line[0]} {line[1:].strip()}" for line in diff if line[0] != "@"]
        if diff and key in users:
            touched += [f"{':'.join(key)} ({', '.join(sorted(users[key]))})", *diff]
        elif WATCHED.match(key[0]):
            added = [line for line in diff if line.startswith("  +") and WAITS.search(line)]
            waits += [":".join(key), *added] if added else []

    print(f"# livekit-agents {tested} to {installed.version}")
    section("Fixes that stand down", [f"{fix.name}: {fix.reason}" for fix in down])
    section("Changed functions that a fix wraps, calls or replaces", touched)
    section("Other new waits and tasks in sessions, jobs and adapters", waits)
    section("New modules", sorted({file for file, _ in new} - {file for file, _ in old}))
    ours = " ".join(requires("livekit-agents-hardened"))
    extras = installed.metadata.get_all("Provides-Extra")
    section("Extras to mirror", [name for name in extras if f"[{name}]" not in ours])
    needs = [need for need in installed.requires if "extra ==" not in need]
    section("New requirements", [need for need in needs if need not in old_needs])
    return bool(down)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
