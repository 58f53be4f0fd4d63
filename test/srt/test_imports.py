"""The direction of imports, in the source and among the tests."""

import ast
import fnmatch
import graphlib
import importlib.util
from pathlib import Path

import pytest

import sglang_mla_eviction

SOURCE, TESTS = Path(sglang_mla_eviction.__file__).parent, Path(__file__).parent
# A module may import its own row and those above it.
LAYERS = (
    "__init__ extension",
    # SGLang can take these two without the rest.
    "host_sharing keep_alive",
    "config events fallback metrics ranks",
    "conflicts clock model reuse",
    "eviction",
    "cache",
    "radix_cache",
    "storage",
    "admission census hints observe placement",
    "factory",
    "features",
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


def imports(path, package, with_types=True):
    """The dotted names that a file imports."""
    nodes = [ast.parse(path.read_text())]
    for node in nodes:
        match node:
            case ast.If(ast.Name("TYPE_CHECKING")) if not with_types:
                continue
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                base = importlib.util.resolve_name(
                    "." * level + (module or ""), package
                )
                yield from (f"{base}.{alias.name}" for alias in names)
        nodes += ast.iter_child_nodes(node)


def module_graph(with_types):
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
        name: set(
            map(target, imports(path, f"ours.{name}".rpartition(".")[0], with_types))
        )
        for name, path in paths.items()
    }


GRAPH, RUN_TIME_GRAPH = module_graph(with_types=True), module_graph(with_types=False)


def layer(module):
    top = module.partition(".")[0]
    return next(n for n, row in enumerate(LAYERS) if top in row.split())


def test_imports_go_one_way():
    wrong = {
        (module, imported)
        for module, targets in GRAPH.items()
        for imported in targets & GRAPH.keys()
        if layer(imported) > layer(module)
    }
    assert "radix_cache" in GRAPH["factory"] and wrong == set()


def test_no_import_is_circular_not_even_for_types():
    order = list(graphlib.TopologicalSorter(GRAPH).static_order())
    assert order.index("cache.supervisor") < order.index("features.context")


@pytest.mark.parametrize("pattern", DECISIONS)
def test_decisions_import_neither_sglang_nor_torch(pattern):
    reached = fnmatch.filter(GRAPH, pattern)
    for module in reached:
        reached += RUN_TIME_GRAPH.get(module, set()) - set(reached)
    assert len(reached) > 1 and {"sglang", "torch"}.isdisjoint(reached)


def test_no_test_imports_another():
    names = [name for path in TESTS.rglob("*.py") for name in imports(path, "")]
    modules = {part for name in names for part in name.split(".")[:-1] or [name]}
    assert "support" in modules
    assert modules.isdisjoint(path.stem for path in TESTS.rglob("test_*.py"))
