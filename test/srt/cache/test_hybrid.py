"""Kimi-Linear's real pools and tree, where recurrent states share the nodes."""

import random

import pytest
import torch
from support.harness import FLAG, audit, record_victims
from support.inputs import fresh, model_folder
from support.models import KIMI_LINEAR

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, HybridReqToTokenPool
from sglang_mla_eviction.cache import state_advice
from sglang_mla_eviction.tools.replay.driver import (
    Driver,
    build_cache,
    publish_server_args,
)

POOL_TOKENS = 512
SMALL_STATE = KIMI_LINEAR["linear_attn_config"] | {"num_heads": 1, "head_dim": 8}


def new_hybrid_driver(states, flags=(FLAG,)):
    args = publish_server_args(model_folder(), "--page-size", 1, *flags)
    config = KIMI_LINEAR | {"linear_attn_config": SMALL_STATE}
    model = ModelConfig(str(model_folder(config)))
    layers = model.hf_text_config
    rows = HybridReqToTokenPool(
        size=4,
        mamba_size=states,
        mamba_spec_state_size=4,
        row_width=POOL_TOKENS,
        device="cpu",
        enable_memory_saver=False,
        cache_params=layers.mamba2_cache_params,
        mamba_layer_ids=layers.linear_layer_ids,
        enable_mamba_extra_buffer=False,
    )
    pool = HybridLinearKVPool(
        *(POOL_TOKENS, torch.bfloat16, 1, 1, 72, layers.full_attention_layer_ids),
        *("cpu", rows.mamba_pool),
        use_mla=True,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
    )
    return Driver(
        build_cache(args, POOL_TOKENS, POOL_TOKENS, pool, model, req_to_token_pool=rows)
    )


def test_a_hybrid_stays_consistent_whichever_pool_runs_short():
    for states in (8, 200):
        driver, draw, sent = new_hybrid_driver(states), random.Random(0), [[]]
        victims, hits = record_victims(driver.cache), 0
        assert driver.cache.layout.bytes_per_token == 8064
        for _ in range(300):
            earlier = draw.choice(sent[-8:])
            keep = draw.choice([len(earlier), draw.randint(0, len(earlier))])
            prompt, answer = (
                earlier[: keep % 150] + fresh(draw.randint(1, 40)),
                fresh(5),
            )
            driver.cache.evict(EvictParams(mamba_num=max(0, 3 - free_states(driver))))
            hits += driver.serve(prompt, answer)
            sent.append(prompt + answer)
            audit(driver)
        assert hits and victims and driver.cache.policy_active
        assert not driver.cache.splitter.key_bytes


def test_a_hybrid_keeps_what_returns_from_beyond_lrus_reach():
    def hits(*flags):
        driver, contexts = new_hybrid_driver(400, flags), [fresh(16) for _ in range(8)]
        hit = sent = 0
        for context in contexts * 30:
            context += fresh(1)
            hit, sent = hit + driver.serve(context), sent + len(context)
            driver.serve(fresh(64))
        return hit / sent

    assert hits() < 0.1 and hits(FLAG) > 0.5


@pytest.mark.parametrize(
    "states, policy, is_advised",
    [(8, "lru", True), (200, "lru", False), (8, "state_cost", False)],
)
def test_the_operator_is_told_when_state_cost_would_help(
    states, policy, is_advised, monkeypatch
):
    told = []
    monkeypatch.setattr(state_advice.logger, "warning", told.append)
    driver = new_hybrid_driver(states, (FLAG, "--radix-eviction-policy", policy))
    for _ in range(100):
        driver.cache.evict(EvictParams(mamba_num=max(0, 3 - free_states(driver))))
        driver.serve(fresh(20))
    assert len(told) == is_advised and driver.cache.policy_active


def free_states(driver):
    return driver.allocator.state_slots.available_size()
