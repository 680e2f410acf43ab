"""A mutant is the package without one of the statements by which a `plan` changes upstream."""

import ast
import contextlib
import importlib.util
from dataclasses import dataclass
from pathlib import Path

CHANGES = {
    *("wrap", "before", "after", "decorate", "replace", "assign"),
    *("stand_in_for_asyncio", "on_commit"),
}


@dataclass(frozen=True)
class Mutant:
    path: Path
    """From the package's folder."""
    statement: ast.Expr

    def __str__(self):
        return f"{self.path}:{self.statement.lineno} {ast.unparse(self.statement)}"

    @property
    def owner(self):
        """The name of its fix, or of the folder that several fixes share."""
        folder, inner, *_ = self.path.with_suffix("").parts
        return inner if folder == "fixes" else folder

    @contextlib.contextmanager
    def applied_to(self, package):
        file, statement = package / self.path, self.statement
        source = file.read_text()
        lines = source.splitlines(keepends=True)
        lines[statement.lineno - 1 : statement.end_lineno] = [" " * statement.col_offset + "pass\n"]
        _rewrite(file, "".join(lines))
        try:
            yield
        finally:
            _rewrite(file, source)


def _rewrite(file, source):
    file.write_text(source)
    # Python would take it for current, within the same second and at the same size.
    Path(importlib.util.cache_from_source(file)).unlink(missing_ok=True)


def _makes_a_change(statement):
    """As `patch.wrap(...)` and `lifecycle.on_start(patch, ...)` do, and no check or other plan."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("patch"), verb))):
            return verb in CHANGES
        case ast.Expr(ast.Call(function, [ast.Name("patch"), _, *_])):
            return not ast.unparse(function).endswith("plan")
    return False


def mutants_of(package):
    return [
        Mutant(file.relative_to(package), statement)
        for file in sorted(package.rglob("*.py"))
        for function in ast.walk(ast.parse(file.read_text()))
        if isinstance(function, ast.FunctionDef) and function.name == "plan"
        for statement in ast.walk(function)
        if _makes_a_change(statement)
    ]
