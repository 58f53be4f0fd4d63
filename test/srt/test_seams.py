"""The table of SGLang's seams, against the installed SGLang and our own source."""

import re
from pathlib import Path

import pytest

import sglang_mla_eviction
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang_mla_eviction.plugin.seams import SEAMS, moved_seams
from sglang_mla_eviction.radix_cache import MLARadixCache

CACHE = "mem_cache.unified_radix_cache.UnifiedRadixCache"
SOURCE = Path(sglang_mla_eviction.__file__).parent


def test_no_seam_has_moved():
    assert moved_seams() == [], "See docs/contributing.md."


@pytest.mark.parametrize(
    "name, parameters",
    [
        (f"{CACHE}._demote", "tracker node_id"),
        (f"{CACHE}._demote", "node_id"),
        (f"{CACHE}._gone", None),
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
    [r"core\.(\w+)\(", r"_wrap\(\s*f?\"[^\"]*\.(\w+)\""],
    ids=["core", "hook"],
)
def test_the_table_has_each_core_call_and_hook(pattern):
    source = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    used = set(re.findall(pattern, source))
    assert used and used - {name.rpartition(".")[2] for name in SEAMS} == set()
