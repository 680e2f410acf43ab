"""Which of our modules imports which."""

import ast
import functools
from pathlib import Path

import livekit_hardened

PACKAGE = Path(livekit_hardened.__file__).parent


def path_of(base, dotted):
    place = base.joinpath(*filter(None, dotted.split(".")))
    return next((p for p in (place / "__init__.py", place.with_suffix(".py")) if p.exists()), None)


@functools.cache
def imports_of(module):
    """Our modules as paths, and the others' top-level names. Those for type checking count too."""
    ours, others = set(), set()
    for node in ast.walk(ast.parse(module.read_text())):
        if isinstance(node, ast.Import):
            others |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            others.add(node.module.split(".")[0])
        elif isinstance(node, ast.ImportFrom):
            base, source = module.parents[node.level - 1], node.module or ""
            ours |= {
                path_of(base, f"{source}.{a.name}") or path_of(base, source) for a in node.names
            }
    return ours, others


def imported_closure(dotted):
    found, queue = set(), [path_of(PACKAGE, dotted)]
    while queue:
        if (module := queue.pop()) not in found:
            found.add(module)
            queue += imports_of(module)[0]
    return found
