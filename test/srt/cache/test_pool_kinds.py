"""The real cache on each kind of MLA pool."""

import pytest
from support.harness import FLAG
from support.inputs import DEEPSEEK_V3, model_folder
from support.models import DEEPSEEK_V32, POOL_BYTES, load, new_pool
from support.random_operations import Operations

from sglang_mla_eviction.tools.replay.driver import (
    Driver,
    build_cache,
    publish_server_args,
)


@pytest.mark.parametrize("kind", POOL_BYTES)
def test_each_kind_of_pool_evicts_by_its_models_cost(kind):
    model = load(DEEPSEEK_V32 if "dsa" in kind else DEEPSEEK_V3)
    args = publish_server_args(model_folder(), "--page-size", 64, FLAG)
    cache = build_cache(args, 1024, 1024, new_pool(kind, tokens=1024), model)
    assert bool(cache.cost.top_k) == ("dsa" in kind)
    walk = Operations(Driver(cache), seed=0)
    walk.run(1000)
    assert walk.evicted


def test_a_rank_with_no_latents_builds_the_same_cache_as_the_others():
    pool = new_pool("bf16", layers=0, tokens=1024)
    args = publish_server_args(model_folder(), "--page-size", 64, FLAG)
    cache = build_cache(args, 1024, 1024, pool)
    assert cache.policy_active
    assert (cache.layout.pool_bytes, cache.layout.compression) == (0, 1)
