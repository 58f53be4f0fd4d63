"""What a token costs to recompute, read from the model's config."""

from __future__ import annotations

from types import SimpleNamespace

from transformers import PretrainedConfig

from sglang.srt.configs import model_config as configs
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.runtime_context import get_exec

from .cost import PrefillCost

# DeepSeek-V4's compress ratios, in tokens per latent: for layers with an indexer, and
# for layers that attend to all their latents. Other layers have only a sliding window.
_SPARSE_RATIO, _DENSE_RATIO = 4, 128
# V4.1's compress ratios. Its layers share the latents and top-k of a few source layers.
_SHARED_RATIOS = (1, 2)
_RATIOS = {0, _SPARSE_RATIO, _DENSE_RATIO, *_SHARED_RATIOS}


def why_not_mla(model: configs.ModelConfig) -> str | None:
    config = model.hf_config
    if not configs.is_deepseek_v4(config):
        if model.attention_arch == configs.AttentionArch.MLA:
            return None
        return f"SGLang does not serve {config.architectures[0]} with MLA"
    if other := set(model.compress_ratios) - _RATIOS:
        return (
            f"this DeepSeek-V4 has a compress ratio of {min(other)}, which is unknown"
        )
    return None


def mla_layers(model: configs.ModelConfig) -> list[int]:
    """Lists the MLA layers: all, except in a hybrid with linear attention."""
    if hybrid := mambaish_config(model):
        return list(hybrid.full_attention_layer_ids)
    return list(range(model.num_attention_layers))


def prefill_cost(model: configs.ModelConfig) -> PrefillCost:
    """Counts two FLOPs per multiply-add. The output head and the embeddings are left
    out, since prefill runs the head for one token only, and embeddings are lookups."""
    config = model.hf_text_config
    if configs.is_deepseek_v4(config):
        return _compressed_cost(config, _layers_in_prefill(config))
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
    # An indexer may pool several tokens into one key, using a gate.
    pooled_tokens = configs.get_dsa_index_kpool(config)
    key = head_dim * (2 if pooled_tokens > 1 else 1)
    weights += indexers * (
        query_width * heads * head_dim + config.hidden_size * (key + heads)
    )
    return PrefillCost(
        per_token=2 * weights,
        per_context_token=2 * indexers * heads * head_dim // pooled_tokens,
        per_selected_token=attention,
        top_k=_field(sparse, "index_topk"),
    )


def decode_flops(model: configs.ModelConfig) -> int:
    """Returns a decoded token's FLOPs, without the part that grows with the context.
    Decode runs every layer, even in models whose prefill skips some."""
    config = model.hf_text_config
    if configs.is_deepseek_v4(config):
        return _compressed_cost(config, _field(config, "num_hidden_layers")).per_token
    return prefill_cost(model).per_token


def _compressed_cost(config: PretrainedConfig, layers: int) -> PrefillCost:
    """The cost for DeepSeek-V4 and V4.1. Assumes that every sliding window is full."""
    hidden, width = _field(config, "hidden_size"), _field(config, "head_dim")
    query = _field(config, "num_attention_heads") * width
    query_rank, output_rank = (_field(config, f"{x}_lora_rank") for x in "qo")
    heads, head_dim = _field(config, "index_n_heads"), _field(config, "index_head_dim")
    ratios = _ratios(config)[:layers]
    sparse, dense = ratios.count(_SPARSE_RATIO), ratios.count(_DENSE_RATIO)
    experts = _field(config, "num_experts_per_tok") + _field(config, "n_shared_experts")
    each_layer = (
        query_rank * (hidden + query)
        + hidden * width
        + output_rank * (query + _field(config, "o_groups") * hidden)
        + 3 * hidden * experts * _field(config, "moe_intermediate_size")
    )
    # A compressor has a value and a gate projection, doubled if its blocks overlap.
    compressors = 2 * hidden * (dense * width + 2 * sparse * (width + head_dim))
    # V4.1's compressor has no gate at ratio 1, and takes the index key from the latent.
    for ratio in _source_ratios(config, "kv_source_layer_ids").values():
        compressors += width * (hidden * ratio + head_dim)
    indexers = {i: r for i, r in enumerate(ratios) if r == _SPARSE_RATIO}
    sources = _source_ratios(config, "index_source_layer_ids")
    indexers |= {i: ratio for i, ratio in sources.items() if i < len(ratios)}
    weights = (
        len(ratios) * each_layer
        + compressors
        + len(indexers) * heads * (query_rank * head_dim + hidden)
        + _engram_weights(config, len(ratios))
    )
    per_latent, per_key = 2 * attention_width(config), 2 * heads * head_dim
    per_token = 2 * weights + len(ratios) * per_latent * _field(
        config, "sliding_window"
    )
    per_context_token = dense * per_latent // _DENSE_RATIO
    for layer, ratio in indexers.items():
        if candidates := _candidates(config, layer):
            per_token += per_key * candidates
        else:
            per_context_token += per_key // ratio
    selecting = [ratio for ratio in ratios if ratio not in (0, _DENSE_RATIO)]
    # With two ratios, this is exact once the layers with the larger ratio have filled
    # their top-k.
    span = max(selecting, default=_SPARSE_RATIO)
    return PrefillCost(
        per_token=per_token,
        per_context_token=per_context_token,
        per_selected_token=len(selecting) * per_latent // span,
        top_k=span * _field(config, "index_topk"),
    )


def _ratios(config: PretrainedConfig) -> list[int]:
    layers = _field(config, "num_hidden_layers")
    # The list may have further entries, for the MTP layer.
    if len(ratios := config.compress_ratios[:layers]) < layers:
        raise ValueError(
            f"`compress_ratios` lists {len(ratios)} layers, and the model has {layers}."
        )
    return ratios


def _source_ratios(config: PretrainedConfig, field: str) -> dict[int, int]:
    """The ratio of each V4.1 layer that `field` lists."""
    shared = {i: r for i, r in enumerate(_ratios(config)) if r in _SHARED_RATIOS}
    listed = getattr(config, field, None) or ()
    sources = {layer: ratio for layer, ratio in shared.items() if layer in listed}
    if lacking := set(shared.values()) - set(sources.values()):
        raise ValueError(
            f"`{field}` lists no layer with a compress ratio of {min(lacking)}."
        )
    return sources


def _layers_in_prefill(config: PretrainedConfig) -> int:
    """Counts the layers that run for every prompt token. With decoder replay, V4.1 runs
    its last KV source layer and all later layers only for the last window."""
    sources = _source_ratios(config, "kv_source_layer_ids")
    # SGLang turns the replay on by default, wherever it can.
    if sources and get_exec().features.enable_decoder_swa_bounded_replay is not False:
        return max(sources)
    return _field(config, "num_hidden_layers")


def _candidates(config: PretrainedConfig, layer: int) -> int:
    """Returns how many candidate keys an earlier layer selects for this layer's
    indexer, or 0 if the indexer scores all keys."""
    if 0 <= getattr(config, "candidate_source_layer_id", -1) < layer:
        return config.candidate_topk_blocks * config.candidate_block_size
    return 0


def _engram_weights(config: PretrainedConfig, layers: int) -> int:
    """The projections of V4.1's n-gram embeddings, in the first `layers` layers."""
    count = sum(i < layers for i in getattr(config, "engram_layer_ids", None) or ())
    if not count:
        return 0
    columns = (config.engram_max_ngram_size - 1) * config.engram_n_heads
    output = config.hidden_size * (_field(config, "hc_mult") + 1)
    return count * columns * config.engram_head_dim * output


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
    head: tuple[str, ...] = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    if configs.is_deepseek_v4(config):
        # DeepSeek-V4's latent serves as both key and value.
        head = ("head_dim", "head_dim")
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
    """Counts the MoE layers. `moe_layer_freq` is a period, or a flag for each layer."""
    first = _field(config, "first_k_dense_replace")
    pattern = getattr(config, "moe_layer_freq", None) or 1
    if isinstance(pattern, int):
        return sum(layer % pattern == 0 for layer in range(first, layers))
    if len(pattern) < layers:
        raise ValueError(
            f"`moe_layer_freq` lists {len(pattern)} layers, and the model has {layers}."
        )
    return sum(map(bool, pattern[first:layers]))
