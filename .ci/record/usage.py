"""Asks mypy what each of our modules uses of the installed upstream. Prints facts, as JSON.

These are candidates: the record keeps each for the releases in which it holds.
"""

import ast
import importlib.util
import json
import re
from collections import defaultdict
from pathlib import Path

from mypy import build, nodes, types
from mypy.main import process_options
from mypy.server.subexpr import get_subexpressions

PACKAGE = Path("livekit-agents/livekit_hardened")
UPSTREAM = ("livekit.agents", "livekit.rtc")
FOLDERS = ("session", "providers", "fixes", "runtime")
RARE = 9  # enough for a field that every kind of stream or device has


def our_modules():
    paths = sorted(path for folder in FOLDERS for path in (PACKAGE / folder).rglob("*.py"))
    dotted = (".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in paths)
    return {name.removesuffix(".__init__"): path for name, path in zip(dotted, paths, strict=True)}


def scope_of(info):
    return f"{info.module_name}:{info.fullname.removeprefix(info.module_name + '.')}."


def classes_in(kind):
    kind = types.get_proper_type(kind)
    if isinstance(kind, types.UnionType):
        return [info for item in kind.items for info in classes_in(item)]
    if isinstance(kind, types.TupleType):
        return [kind.partial_fallback.type]
    if isinstance(kind, types.FunctionLike) and kind.is_type_obj():
        return [kind.type_object()]
    return [kind.type] if isinstance(kind, types.Instance) else []


def defined_in(body, is_class=False):
    for node in body:
        if hasattr(node, "name"):
            yield node.name
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        yield from (target.id for target in targets if isinstance(target, ast.Name))
        for inner in ast.walk(node) if is_class else ():
            is_set = isinstance(inner, ast.Attribute) and isinstance(inner.ctx, ast.Store)
            if is_set and getattr(inner.value, "id", None) == "self":
                yield inner.attr


def scopes_by_name():
    """From the files: which modules mypy has loaded depends on its cache."""
    found = defaultdict(set)
    [root] = importlib.util.find_spec("livekit.agents").submodule_search_locations
    for path in Path(root).rglob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        module = ".".join(("livekit.agents", *parts)).removesuffix(".__init__")
        body = ast.parse(path.read_text(encoding="utf-8")).body
        for name in defined_in(body):
            found[name].add(f"{module}:")
        for cls in (node for node in body if isinstance(node, ast.ClassDef)):
            for name in defined_in(cls.body, is_class=True):
                mangled = f"_{cls.name.lstrip('_')}{name}" if name.startswith("__") else name
                found[mangled].add(f"{module}:{cls.name}.")
    return found


class Usage:
    def __init__(self, type_of):
        self.type_of, self.scopes_by_name = type_of, scopes_by_name()

    def resolve(self, expression):
        """What the expression names in upstream, and whether its type is known at all."""
        node = getattr(expression, "node", None)
        if isinstance(node, (nodes.TypeInfo, nodes.FuncDef, nodes.Decorator, nodes.Var)):
            module, _, name = node.fullname.rpartition(".")
            if module.startswith(UPSTREAM) and module.islower():
                return [f"{module}:{name}"], True
        if not isinstance(expression, nodes.MemberExpr):
            return [], True
        infos = classes_in(self.type_of.get(expression.expr))
        owners = [owner for i in infos if (owner := i.get_containing_type_info(expression.name))]
        theirs = [owner for owner in owners if owner.module_name.startswith(UPSTREAM)]
        return [scope_of(owner) + expression.name for owner in theirs], bool(owners or node)

    def by_name(self, name, near):
        """For a string, or an attribute of `Any`: whatever nearby has that name, if it is rare."""
        scopes = self.scopes_by_name.get(name, set()) if "_" in name and len(name) > 2 else set()
        nearby = {scope for scope in scopes if scope.split(":")[0] in near}
        return [scope + name for scope in nearby or (scopes if len(scopes) <= RARE else ())]

    def of(self, state, path):
        facts, untyped, calls = set(), set(), []
        for expression in get_subexpressions(state.tree):
            callee = getattr(expression, "callee", expression)
            found, is_typed = self.resolve(callee)
            facts.update(found)
            if not is_typed:
                untyped.add(callee.name)
            if isinstance(expression, nodes.CallExpr):
                calls.append((expression, found if is_typed else callee.name))
        syntax = list(ast.walk(ast.parse(path.read_text())))
        # Not mypy's dependencies, which vary with what its cache holds.
        imports = [node for node in syntax if isinstance(node, ast.ImportFrom)]
        near = {fact.split(":")[0] for fact in facts} | {node.module for node in imports}
        near |= {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
        constants = (getattr(node, "value", None) for node in syntax)
        strings = {c for c in constants if isinstance(c, str) and re.fullmatch(r"\w*_\w+", c)}
        for name in untyped | strings:
            if not name.startswith("__"):
                facts.update(self.by_name(name, near))
        for call, found in calls:
            for fact in self.by_name(found, near) if isinstance(found, str) else found:
                facts.update(ways_to_call(fact, call))
        return sorted(facts)


def ways_to_call(fact, call):
    if any(kind.is_star() for kind in call.arg_kinds):
        return []
    if isinstance(getattr(call.callee, "node", None), nodes.TypeInfo):  # its keywords are fields
        return [f"{fact}.{name}" for name in call.arg_names if name]
    is_method = "." in fact.split(":")[1]
    arguments = ", ".join(["_"] * is_method + [f"{n}=" if n else "_" for n in call.arg_names])
    return [f"{fact}({arguments})", f"async {fact}({arguments})"]


def main():
    modules = our_modules()
    sources, options = process_options([str(path) for path in modules.values()])
    options.preserve_asts = options.export_types = True
    for source in sources:  # so that these are checked afresh, and the rest comes from the cache
        source.text = Path(source.path).read_text()
    result = build.build(sources, options)
    usage = Usage(result.types)
    print(json.dumps({name: usage.of(result.graph[name], path) for name, path in modules.items()}))


if __name__ == "__main__":
    main()
