"""The direction of imports, in the source and among the tests."""

import ast
import fnmatch
import importlib.util
from pathlib import Path

import pytest

import sglang_mla_eviction

SOURCE, TESTS = Path(sglang_mla_eviction.__file__).parent, Path(__file__).parent
# A module may import its own row and those above it. A folder's `feature.py`, which
# connects it to a running server, counts as part of `features`.
LAYERS = (
    "__init__ config events metrics ranks extension",
    "conflicts clock feature model reuse",
    "eviction",
    "cache",
    "radix_cache",
    "storage",
    "admission census hints host_sharing keep_alive observe placement",
    "factory features",
    "runtime",
    "api",
    "plugin",
    "tools",
)
# These import neither SGLang nor torch, even through other modules of ours.
DECISIONS = (
    "reuse.*",
    "eviction.*",
    "admission.controller",
    "hints.hinted_scorer",
    "placement.placer",
)


def imports(path, package):
    """The dotted names that a file imports, but for those that only name types."""
    nodes = [ast.parse(path.read_text())]
    for node in nodes:
        match node:
            case ast.If(ast.Name("TYPE_CHECKING")):
                continue
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                base = importlib.util.resolve_name(
                    "." * level + (module or ""), package
                )
                yield from (f"{base}.{alias.name}" for alias in names)
        nodes += ast.iter_child_nodes(node)


def module_graph():
    """Each of our modules, with our modules and the other packages that it imports."""
    paths = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts): path
        for path in SOURCE.rglob("*.py")
    }

    def target(name):
        root, *parts = name.split(".")
        if root != "ours":
            return root
        prefixes = (".".join(parts[:count]) for count in (len(parts), -1))
        return next(
            (p for p in prefixes if p in paths), ".".join([*parts[:-1], "__init__"])
        )

    return {
        name: set(map(target, imports(path, f"ours.{name}".rpartition(".")[0])))
        for name, path in paths.items()
    }


GRAPH = module_graph()


def layer(module):
    top, *rest = module.split(".")
    top = "features" if rest in (["feature"], ["dispatcher"]) else top
    return next(n for n, row in enumerate(LAYERS) if top in row.split())


def test_imports_go_one_way():
    wrong = {
        (module, imported)
        for module, targets in GRAPH.items()
        for imported in targets & GRAPH.keys()
        if layer(imported) > layer(module)
    }
    assert "radix_cache" in GRAPH["factory"] and wrong == set()


@pytest.mark.parametrize("pattern", DECISIONS)
def test_decisions_import_neither_sglang_nor_torch(pattern):
    reached = [m for m in fnmatch.filter(GRAPH, pattern) if not m.endswith(".feature")]
    for module in reached:
        reached += GRAPH.get(module, set()) - set(reached)
    assert len(reached) > 1 and {"sglang", "torch"}.isdisjoint(reached)


def test_no_test_imports_another():
    names = [name for path in TESTS.rglob("*.py") for name in imports(path, "")]
    modules = {part for name in names for part in name.split(".")[:-1] or [name]}
    assert "support" in modules
    assert modules.isdisjoint(path.stem for path in TESTS.rglob("test_*.py"))
