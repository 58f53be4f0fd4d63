"""What a token costs to recompute, read from the model's config."""

from __future__ import annotations

from types import SimpleNamespace

from transformers import PretrainedConfig

from sglang.srt.configs import model_config as configs
from sglang.srt.configs.hybrid_arch import mambaish_config

from .policy.cost import PrefillCost


def mla_layers(model: configs.ModelConfig) -> list[int]:
    """All attention layers, except in a hybrid with linear attention."""
    if hybrid := mambaish_config(model):
        return list(hybrid.full_attention_layer_ids)
    return list(range(model.num_attention_layers))


def prefill_cost(model: configs.ModelConfig) -> PrefillCost:
    """Counts two FLOPs per multiply-add. Prefill runs the output head for one token
    only and looks embeddings up, so neither counts."""
    config = model.hf_text_config
    layers = mla_layers(model)
    weights = len(layers) * _mla_weights(config) + _mlp_weights(config)
    if linear_layers := model.num_attention_layers - len(layers):
        # The query, key, value and output projections. Gates are mostly small.
        width, projections = config.hidden_size, 4
        if linear := getattr(config, "linear_attn_config", None):
            linear = SimpleNamespace(**linear)
            width = _field(linear, "num_heads") * _field(linear, "head_dim")
            projections += bool(getattr(linear, "use_full_rank_gate", False))
        weights += linear_layers * projections * config.hidden_size * width
    attention = 2 * len(layers) * attention_width(config)
    if not configs.is_deepseek_dsa(config):
        return PrefillCost(per_token=2 * weights, per_context_token=attention)

    sparse = configs.get_dsa_config(config)
    indexers = sum(not configs.dsa_layer_skips_topk(config, i) for i in layers)
    heads, head_dim = _field(sparse, "index_n_heads"), _field(sparse, "index_head_dim")
    query_width = getattr(config, "q_lora_rank", None) or config.hidden_size
    weights += indexers * (
        query_width * heads * head_dim + config.hidden_size * (head_dim + heads)
    )
    return PrefillCost(
        per_token=2 * weights,
        per_context_token=2 * indexers * heads * head_dim,
        per_selected_token=attention,
        top_k=_field(sparse, "index_topk"),
    )


def _field(config: PretrainedConfig | SimpleNamespace, *spellings: str) -> int:
    for name in spellings:
        if (value := getattr(config, name, None)) is not None:
            return value
    raise ValueError(
        f"MLA-aware eviction needs `{spellings[0]}` to work out what prefill costs, "
        "and the model's config lacks it. Add it to config.json or with "
        "--json-model-override-args."
    )


def attention_width(config: PretrainedConfig) -> int:
    """One token's keys and values in one layer, over all heads."""
    head = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    return _field(config, "num_attention_heads") * sum(_field(config, n) for n in head)


def _mla_weights(config: PretrainedConfig) -> int:
    hidden, heads = _field(config, "hidden_size"), _field(config, "num_attention_heads")
    nope, rope = _field(config, "qk_nope_head_dim"), _field(config, "qk_rope_head_dim")
    value, latent = _field(config, "v_head_dim"), _field(config, "kv_lora_rank")
    query, query_rank = heads * (nope + rope), getattr(config, "q_lora_rank", None)
    gated = getattr(config, "mla_use_output_gate", False)
    return (
        (query_rank * (hidden + query) if query_rank else hidden * query)
        + hidden * (latent + rope)
        + latent * heads * (nope + value)
        + heads * value * hidden * (2 if gated else 1)
    )


def _mlp_weights(config: PretrainedConfig) -> int:
    """The weights that one token passes through, over all layers."""
    hidden = _field(config, "hidden_size")
    per_unit = 3 * hidden  # gate, up and down
    layers = _field(config, "num_hidden_layers")
    dense = _field(config, "intermediate_size")
    experts = getattr(config, "n_routed_experts", None) or getattr(
        config, "num_experts", None
    )
    if not experts:
        return per_unit * layers * dense

    expert = _field(config, "moe_intermediate_size")
    active = _field(config, "num_experts_per_tok", "num_experts_per_token", "moe_topk")
    if (idle_experts := getattr(config, "zero_expert_num", None)) is not None:
        # LongCat: two dense MLPs beside the experts, some of which compute nothing.
        routed = active * expert * experts // (experts + idle_experts)
        return per_unit * layers * (2 * dense + routed)

    shared = (
        getattr(config, "n_shared_experts", None)
        or getattr(config, "num_shared_experts", None)
        or 0
    )
    routed = per_unit * active * expert
    if narrow := getattr(config, "routed_expert_hidden_size", None):
        # Kimi K3: routed experts work in a narrower space, between two projections.
        routed = 3 * narrow * active * expert + 2 * hidden * narrow
    sparse = _count_sparse_layers(config, layers)
    per_sparse_layer = routed + per_unit * shared * expert
    return (layers - sparse) * per_unit * dense + sparse * per_sparse_layer


def _count_sparse_layers(config: PretrainedConfig, layers: int) -> int:
    """`moe_layer_freq` is a period, or a list with a flag for each layer."""
    first = _field(config, "first_k_dense_replace")
    pattern = getattr(config, "moe_layer_freq", None) or 1
    if isinstance(pattern, int):
        return sum(layer % pattern == 0 for layer in range(first, layers))
    if len(pattern) < layers:
        raise ValueError(
            f"`moe_layer_freq` lists {len(pattern)} layers, and the model has {layers}."
        )
    return sum(map(bool, pattern[first:layers]))
