"""Small refactors of upstream, generated from the names that our source uses."""

import ast
import functools
import re
from dataclasses import dataclass
from pathlib import Path

from layout import PACKAGE, imported_closure
from livekit_hardened import registry
from livekit_hardened.patching.record import RECORD

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
SESSION_FILES = re.compile(
    r"agents/voice/(agent|agent_session|agent_activity|audio_recognition|tool_executor|generation)\.py"
)


@dataclass
class Edit:
    name: str
    files: dict
    """The new text of each changed file, by its path under `livekit/`."""
    fixes: set
    """Those that it could harm."""
    must_be_noticed: bool = False


@functools.cache
def words_of(module):
    """The attributes, keywords, imports and strings in one of our modules."""
    fields = {
        ast.Attribute: "attr",
        ast.keyword: "arg",
        ast.arg: "arg",
        ast.alias: "name",
        ast.Constant: "value",
    }
    nodes = ast.walk(ast.parse(module.read_text()))
    words = (getattr(node, fields[type(node)]) for node in nodes if type(node) in fields)
    return {word for word in words if isinstance(word, str) and word.isidentifier()}


@functools.cache
def fixes_by_word():
    found = {}
    for fix in registry._FIXES:
        for module in imported_closure(f"fixes.{fix.name}"):
            if (
                module.parent.name not in ("aio", "patching", "runtime")
                and module.parent != PACKAGE
            ):
                for word in words_of(module):
                    found.setdefault(word, set()).add(fix.name)
    return found


def splice(text, changes):
    """Each change is (line, column, characters to drop, text to insert)."""
    lines = text.encode().splitlines(keepends=True)
    for line, column, drop, insert in sorted(changes, reverse=True):
        old = lines[line - 1]
        lines[line - 1] = old[:column] + insert.encode() + old[column + drop :]
    return b"".join(lines).decode()


def after_last(nodes, text):
    return (*max((node.end_lineno, node.end_col_offset) for node in nodes if node), 0, text)


class Upstream:
    def __init__(self, root):
        paths = [path for path in Path(root).rglob("*.py") if "_proto" not in path.parts]
        self.texts = {path.relative_to(root).as_posix(): path.read_text() for path in paths}
        self.definitions, self.calls, self.fields = {}, {}, set()
        for file, text in self.texts.items():
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                    self.definitions.setdefault(node.name, []).append((file, node))
                elif isinstance(node, ast.Call):
                    name = getattr(node.func, "attr", getattr(node.func, "id", None))
                    self.calls.setdefault(name, []).append((file, node))
                elif isinstance(getattr(node, "ctx", None), ast.Store):
                    self.fields.add(getattr(node, "attr", getattr(node, "id", None)))

    def edits(self):
        kinds = self.renames, self.keywords, self.parameters, self.task_names, self.task_creations
        return [edit for kind in (*kinds, self.bodies) for edit in kind()]

    def with_other_prose(self):
        """A new docstring in every function, and comments that look like code."""
        files = {}
        for file, text in self.texts.items():
            changes = []
            for node in ast.walk(ast.parse(text)):
                first = node.body[0] if isinstance(node, FUNCTIONS) else None
                if first and first.col_offset == node.col_offset + 4:  # on a line of its own
                    line = min(n.lineno for n in (first, *getattr(first, "decorator_list", ())))
                    indent = " " * first.col_offset
                    prose = "" if ast.get_docstring(node) else f'{indent}"""Uses gather()."""\n'
                    changes.append((line, 0, 0, f"{prose}{indent}# loop.create_task(x)\n"))
            files[file] = splice(text, changes) + "\n# TaskGroup()\n"
        return files

    def spliced(self, changes):
        files = {file for file, _ in changes}
        return {f: splice(self.texts[f], [c for file, c in changes if file == f]) for f in files}

    def private_functions(self):
        for name in sorted(self.definitions.keys() & fixes_by_word().keys()):
            if re.match(r"_[a-z]", name):
                yield name, [(f, n) for f, n in self.definitions[name] if isinstance(n, FUNCTIONS)]

    def renames(self):
        """Private fields, methods and classes, and the fields of private classes."""
        internal = {
            statement.target.id
            for name, definitions in self.definitions.items()
            for _, node in definitions
            if name.startswith("_") and isinstance(node, ast.ClassDef)
            for statement in node.body
            if isinstance(statement, ast.AnnAssign) and "_" in statement.target.id
        }
        public = {
            node.arg
            for name, definitions in self.definitions.items()
            for _, definition in definitions
            if not name.startswith("_") and isinstance(definition, FUNCTIONS)
            for node in ast.walk(definition.args)
            if isinstance(node, ast.arg)
        }
        for name in sorted((self.fields | self.definitions.keys()) & fixes_by_word().keys()):
            if re.match(r"_[a-zA-Z]", name) or name in internal - public:
                # Not in an import's path: modules are not renamed.
                word = re.compile(rf"\b{name}\b(?![\w.]* import )")
                texts = {f: text for f, text in self.texts.items() if name in text}
                files = {f: word.sub(f"{name}_2", t) for f, t in texts.items() if word.search(t)}
                yield Edit(f"rename {name}", files, fixes_by_word()[name])

    def keywords(self):
        for name, definitions in self.private_functions():
            names = {a.arg for _, n in definitions for a in n.args.args + n.args.kwonlyargs}
            for old in sorted(names - {"self"}):
                if not (fixes := fixes_by_word()[name] & fixes_by_word().get(old, set())):
                    continue
                uses = [
                    (file, node)
                    for file, function in definitions
                    if old in [a.arg for a in function.args.args + function.args.kwonlyargs]
                    for node in ast.walk(function)
                    if isinstance(node, (ast.arg, ast.Name))
                    and old == getattr(node, "arg", getattr(node, "id", None))
                ]
                for file, call in self.calls.get(name, ()):
                    uses += [(file, keyword) for keyword in call.keywords if keyword.arg == old]
                changes = {(f, (n.lineno, n.col_offset, 0, "new_")) for f, n in uses}
                yield Edit(f"rename the parameter {old} of {name}", self.spliced(changes), fixes)

    def parameters(self):
        for name, definitions in self.private_functions():
            changes = []
            for file, node in definitions:
                a = node.args
                given = [*a.args, *a.defaults, a.vararg, *a.kwonlyargs, *a.kw_defaults]
                if not any(given):
                    column = self.texts[file].split("\n")[node.lineno - 1].index("(") + 1
                    changes.append((file, (node.lineno, column, 0, "added=None")))
                elif not a.kwarg:
                    changes.append((file, after_last(given, ", added=None")))
            for file, call in self.calls.get(name, ()):
                if given := [*call.args, *call.keywords]:
                    changes.append((file, after_last(given, ", added=1")))
                else:
                    changes.append((file, (call.end_lineno, call.end_col_offset - 1, 0, "added=1")))
            yield Edit(f"add a parameter to {name}", self.spliced(changes), fixes_by_word()[name])

    def task_names(self):
        for name in ("create_task", "_create_speech_task"):
            for file, call in self.calls[name]:
                for value in (keyword.value for keyword in call.keywords if keyword.arg == "name"):
                    text = ast.unparse(value)
                    word = re.search(r"['\"](\w*)", text)
                    if word and word[1] in fixes_by_word() and SESSION_FILES.fullmatch(file):
                        new = self.texts[file].replace(f'"{word[1]}', f'"new_{word[1]}')
                        yield Edit(f"rename the task {text}", {file: new}, {"teardown"})

    def task_creations(self):
        """Through a helper at every place, and through the loop at the first place of a file."""
        helper = {"agents/spawning.py": "from asyncio import create_task as spawn\n"}
        seen = set()
        for file, call in self.calls["create_task"]:
            if SESSION_FILES.fullmatch(file) and ast.unparse(call.func) == "asyncio.create_task":
                ways = {"a helper": "__import__('livekit.agents.spawning').agents.spawning.spawn"}
                if file not in seen:
                    seen.add(file)
                    ways["the loop"] = "asyncio.get_running_loop().create_task"
                for way, code in ways.items():
                    change = call.lineno, call.col_offset, len("asyncio.create_task"), code
                    name = f"create the task of {file}:{call.lineno} through {way}"
                    yield Edit(name, self.spliced([(file, change)]) | helper, {"teardown"})

    def bodies(self):
        """A new first statement in each function whose work we do ourselves."""
        for label in RECORD["bodies"]:
            *_, owner, name = label.replace("StreamAdapter.", "STT.").split(".")
            for file, cls in self.definitions.get(owner, ()):
                for function in (node for node in cls.body if getattr(node, "name", "") == name):
                    last = function.body[-1]
                    step = f"print(end='')\n{' ' * last.col_offset}"
                    files = self.spliced([(file, (last.lineno, last.col_offset, 0, step))])
                    yield Edit(f"change the body of {label}", files, set(), must_be_noticed=True)
