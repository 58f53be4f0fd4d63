"""The table of SGLang's seams, against the installed SGLang and our own source."""

import ast
import re
from pathlib import Path

import pytest

import sglang_mla_eviction
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang_mla_eviction.plugin.seams import SEAMS, moved_seams
from sglang_mla_eviction.radix_cache import MLARadixCache
from sglang_mla_eviction.tools.simulate.seams import SIMULATOR_SEAMS

CACHE = "mem_cache.unified_radix_cache.UnifiedRadixCache"
OFFLINE = ("tools",)
SOURCE = Path(sglang_mla_eviction.__file__).parent


def test_no_seam_has_moved():
    assert moved_seams() == [], "See docs/contributing.md."


@pytest.mark.parametrize(
    "name, parameters",
    [
        (f"{CACHE}._demote", "tracker node_id"),
        (f"{CACHE}._demote", "node_id"),
        (f"{CACHE}._gone", None),
        # Its methods read this name, of another object.
        ("managers.scheduler.Scheduler.rid", None),
        ("gone.module.function", ""),
        (f"{CACHE}.__module__", ""),
    ],
)
def test_a_moved_seam_is_found(name, parameters):
    assert moved_seams({name: parameters, f"{CACHE}.reset": ""}) == [name]


def test_the_table_has_each_method_that_the_cache_overrides():
    overrides = {
        f"{CACHE}.{name}"
        for name in dir(UnifiedRadixCache)
        if callable(method := getattr(MLARadixCache, name))
        and method != getattr(UnifiedRadixCache, name)
        and not name.startswith("__")
    }
    assert overrides and overrides - SEAMS.keys() == set()


@pytest.mark.parametrize(
    "pattern",
    [r"core\.(\w+)\(", r"\bwrap\(\s*f?\"[^\"]*\.(\w+)\""],
    ids=["core", "hook"],
)
def test_the_table_has_each_core_call_and_hook(pattern):
    source = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    used = set(re.findall(pattern, source))
    assert used and used - {name.rpartition(".")[2] for name in SEAMS} == set()


OUR_HOOKS = {
    "mla_eviction",
    "set_admission_policy",
    "add_message_handler",
    "weights_tag",
}
OUR_HOOKS |= {"dispatch_policy", "set_dispatch_policy"}
# What the source calls SGLang's objects.
THEIR_OBJECTS = {"scheduler", "planner", "adder", "controller", "req", "chunked_req"}
THEIR_OBJECTS |= {"allocator", "checker", "core", "tree_core", "collector", "delayer"}


def syntax(is_offline):
    for path in SOURCE.rglob("*.py"):
        if (path.relative_to(SOURCE).parts[0] in OFFLINE) == is_offline:
            yield from ast.walk(ast.parse(path.read_text()))


def our_names():
    for node in (*syntax(True), *syntax(False)):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                yield name
            case ast.AnnAssign(ast.Name(name)):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


@pytest.mark.parametrize("is_offline", [False, True], ids=["server", "tools"])
def test_the_tables_have_each_attribute_that_the_source_uses(is_offline):
    """All private ones, and in the server's code those of its main objects."""
    tables = SEAMS | SIMULATOR_SEAMS if is_offline else SEAMS
    listed = {name.rpartition(".")[2] for name in tables}
    listed |= OUR_HOOKS | {"_exit"}
    ours, used = set(our_names()), set()
    for node in syntax(is_offline):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value).rpartition(".")[2].lstrip("_")
            is_private = re.match("_[a-z]", node.attr) and node.attr not in ours
            # Admission has a controller of its own.
            if owner == "controller" and node.attr in ours:
                continue
            if is_private or (owner in THEIR_OBJECTS and not is_offline):
                used.add(node.attr)
    assert len(used) > 5 and used - listed == set()
