"""Bytes from real pools, and cost from each model family's config."""

import pytest
from support.inputs import DEEPSEEK_V3
from support.models import (
    DEEPSEEK_V32,
    DEEPSEEK_V41,
    FAMILIES,
    GLM_53_FLASH,
    KIMI_LINEAR,
    POOL_BYTES,
    load,
    new_pool,
    with_text,
)

from sglang.srt.runtime_context import get_exec
from sglang_mla_eviction.model.flops import mla_layers, prefill_cost
from sglang_mla_eviction.model.latent import latent_layout


@pytest.mark.parametrize("kind", POOL_BYTES)
def test_bytes_per_token_come_from_the_pool(kind):
    model = load(DEEPSEEK_V3)
    layout = latent_layout(new_pool(kind), model)
    assert (layout.width, layout.bytes_per_token) == (576, POOL_BYTES[kind])
    assert layout.pool_bytes == POOL_BYTES[kind] << 20
    assert layout.mha_bytes_per_token == 61 * 128 * 320 * 2


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_its_own_bytes_and_cost(family):
    config, bytes_per_token, per_context_token, active_parameters = FAMILIES[family]
    model = load(config)
    cost = prefill_cost(model)
    assert cost.per_context_token == per_context_token
    assert cost.per_token == pytest.approx(2 * active_parameters, rel=0.06)
    kind = "dsa" if cost.top_k else "bf16"
    layers = len(mla_layers(model))
    pool = new_pool(kind, layers, model.kv_lora_rank, model.qk_rope_head_dim)
    assert latent_layout(pool, model).bytes_per_token == bytes_per_token


def test_kimi_k3s_narrow_experts_and_output_gate_count():
    def weights_added(**fields):
        with_fields, plain = (load(KIMI_LINEAR | more) for more in (fields, {}))
        return (prefill_cost(with_fields).per_token - prefill_cost(plain).per_token) / 2

    experts_saved, projections = 8 * 3 * 1024 * (2304 - 768), 2 * 2304 * 768
    narrow = weights_added(routed_expert_hidden_size=768)
    assert narrow == 26 * (projections - experts_saved)
    assert weights_added(mla_use_output_gate=True) == 7 * 2304 * 32 * 128


def test_an_indexer_scores_one_key_for_each_pool_of_tokens():
    pooled = prefill_cost(load(GLM_53_FLASH))
    plain = prefill_cost(load(with_text(GLM_53_FLASH, index_kpool=1)))
    assert 4 * pooled.per_context_token == plain.per_context_token == 2 * 11 * 32 * 128
    assert (pooled.per_selected_token, pooled.top_k) == (plain.per_selected_token, 2048)
    assert pooled.at_depth(131_072) == pytest.approx(36.2e9, rel=0.002)


def test_v41_pays_for_the_layers_that_prefill_runs():
    model, per_key, per_latent = load(DEEPSEEK_V41), 2 * 32 * 128, 2 * 64 * 1024
    costs = {}
    for replay in (True, False):
        with get_exec().features.override(enable_decoder_swa_bounded_replay=replay):
            costs[replay] = prefill_cost(model)
    half, whole = costs[True], costs[False]
    assert prefill_cost(model) == half
    assert half.per_token == pytest.approx(2 * 8e9, rel=0.06)
    assert whole.per_token == pytest.approx(2 * 16e9, rel=0.06)
    # The four indexers after layer 20 score its candidates, and not the context.
    assert half.per_context_token == 3 * per_key // 2
    assert whole.per_context_token == 3 * per_key // 2 + per_key
    assert half.per_selected_token * half.top_k == 18 * 512 * per_latent
    assert whole.per_selected_token * whole.top_k == 38 * 512 * per_latent


def test_v41s_engram_projections_count():
    sizes = {"engram_max_ngram_size": 4, "engram_n_heads": 8, "engram_head_dim": 256}
    engrams = with_text(DEEPSEEK_V41, engram_layer_ids=[1, 14, 30], **sizes)
    more, plain = (prefill_cost(load(c)).per_token for c in (engrams, DEEPSEEK_V41))
    assert more - plain == 2 * 2 * (3 * 8 * 256) * (5 * 5120)


def test_sparse_attention_has_the_flatter_curve():
    dense, sparse = prefill_cost(load(DEEPSEEK_V3)), prefill_cost(load(DEEPSEEK_V32))
    assert dense.at_depth(100_000) / dense.at_depth(0) == pytest.approx(8, abs=0.1)
    assert sparse.at_depth(100_000) / sparse.at_depth(0) == pytest.approx(2.5, abs=0.1)


@pytest.mark.parametrize(
    "family, field",
    [("MiniCPM3", "qk_nope_head_dim"), ("Kimi-Linear", "moe_intermediate_size")],
)
def test_a_missing_field_is_named(family, field):
    config = {k: v for k, v in FAMILIES[family][0].items() if k != field}
    with pytest.raises(ValueError, match=f"`{field}`.*config lacks it"):
        prefill_cost(load(config))
