"""Asks mypy what each of our modules uses of the installed upstream. Prints facts, as JSON.

These are candidates: the record keeps each for the releases in which it holds.
"""

import ast
import json
import re
from pathlib import Path

from mypy import build, nodes, types
from mypy.main import process_options
from mypy.server.subexpr import get_subexpressions

PACKAGE = Path("livekit-agents/livekit_hardened")
UPSTREAM = ("livekit.agents", "livekit.rtc")
FOLDERS = ("session", "providers", "fixes", "runtime")
RARE = 4  # as many as there are fallback adapters of one shape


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


class Usage:
    def __init__(self, graph, type_of):
        self.type_of = type_of
        self.modules = {
            name: s.tree for name, s in graph.items() if name.startswith(UPSTREAM) and s.tree
        }
        self.scopes_by_name = {}
        for name, tree in self.modules.items():
            if "_proto" not in name:
                self._index(f"{name}:", tree.names, name)

    def _index(self, scope, table, module):
        for name, symbol in table.items():
            if symbol.node is not None and symbol.node.fullname.startswith(f"{module}."):
                if name.startswith("__") and not name.endswith("__"):
                    name = f"_{scope.split(':')[1].strip('._')}{name}"
                self.scopes_by_name.setdefault(name, set()).add(scope)
                if isinstance(symbol.node, nodes.TypeInfo) and scope.endswith(":"):
                    self._index(scope_of(symbol.node), symbol.node.names, module)

    def resolve(self, expression):
        """What the expression names in upstream, and whether its type is known at all."""
        node = getattr(expression, "node", None)
        if isinstance(node, (nodes.TypeInfo, nodes.FuncDef, nodes.Decorator, nodes.Var)):
            module, _, name = node.fullname.rpartition(".")
            if module in self.modules:
                return [f"{module}:{name}"], True
        if not isinstance(expression, nodes.MemberExpr):
            return [], True
        infos = classes_in(self.type_of.get(expression.expr))
        owners = [owner for i in infos if (owner := i.get_containing_type_info(expression.name))]
        theirs = [owner for owner in owners if owner.module_name in self.modules]
        return [scope_of(owner) + expression.name for owner in theirs], bool(owners or node)

    def by_name(self, name, near):
        """For a string, or an attribute of `Any`: whatever nearby has that name, if it is rare."""
        scopes = self.scopes_by_name.get(name, set()) if "_" in name else set()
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
    usage = Usage(result.graph, result.types)
    print(json.dumps({name: usage.of(result.graph[name], path) for name, path in modules.items()}))


if __name__ == "__main__":
    main()
