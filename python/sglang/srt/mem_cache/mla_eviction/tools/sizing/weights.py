"""The weights that one GPU holds, from the model's config and the parallel layout.

Norms, biases, vision towers and the padding that some kernels add are left out.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from transformers import PretrainedConfig

from sglang.srt.configs import model_config as configs

from ...model.flops import mla_layers
from .quantization import Quantization


class Shards(NamedTuple):
    """The number of GPUs over which each kind of weight is split."""

    # Attention's heads, and the input embedding.
    attention: int
    experts: int
    shared_experts: int
    dense_mlp: int
    output_head: int


class _Module(NamedTuple):
    # The name in a checkpoint. One projection stands for all that are quantized alike.
    name: str
    parameters: float


def weight_bytes(
    model: configs.ModelConfig,
    quantization: Quantization,
    shards: Shards,
    draft_layers: int = 0,
    redundant_experts: int = 0,
) -> int:
    """`draft_layers` counts the model's own MTP layers that are loaded."""
    config = model.hf_text_config
    table = _size(config, "vocab_size") * config.hidden_size
    modules = [
        _Module("model.embed_tokens", table / shards.attention),
        _Module("lm_head", table / shards.output_head),
    ]
    # V4.1's n-gram embeddings, which SGLang keeps on the GPUs in fp8 by default.
    rows = sum(getattr(config, "engram_num_embeddings", None) or ())
    engram_bytes = rows * _size(config, "engram_head_dim") / shards.experts
    # LongCat has two attention layers in each of its layers.
    attention_layers, layers = model.num_attention_layers, config.num_hidden_layers
    linear = set(range(attention_layers)) - set(mla_layers(model))
    for layer in range(attention_layers + draft_layers):
        attention = _linear_attention if layer in linear else _latent_attention
        modules += _in_layer(layer, attention(config, layer, shards.attention))
    for layer in range(layers + draft_layers):
        modules += _in_layer(layer, _mlp(config, layer, shards, redundant_experts))
    sizes = (count * quantization.bytes_each(name) for name, count in modules)
    return round(sum(sizes) + engram_bytes)


def _in_layer(layer: int, modules: Iterator[_Module]) -> list[_Module]:
    return [_Module(f"model.layers.{layer}.{name}", count) for name, count in modules]


def _size(config: PretrainedConfig, *spellings: str) -> int:
    """Returns 0 for a part that the model lacks. `load_mla_model` has already checked
    the required fields."""
    return next(filter(None, (getattr(config, name, 0) for name in spellings)), 0)


def _latent_attention(
    config: PretrainedConfig, layer: int, shards: int
) -> Iterator[_Module]:
    """The down-projections to the latents, and the indexer, are whole on every GPU."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    query_rank = _size(config, "q_lora_rank")
    if configs.is_deepseek_v4(config):
        latent, query = config.head_dim, heads * config.head_dim
        output = config.o_lora_rank * (query + config.o_groups * hidden)
        ratio = next(iter(config.compress_ratios[layer:]), 0)
        sources = getattr(config, "index_source_layer_ids", None) or ()
        has_indexer = ratio == 4 or layer in sources
        # A compressor has a value and a gate, and twice that where its blocks overlap.
        width = {4: 2 * (latent + config.index_head_dim), 128: latent}.get(ratio, 0)
        yield _Module("self_attn.compressor", 2 * hidden * width)
    else:
        latent = config.kv_lora_rank + config.qk_rope_head_dim
        query = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
        values = heads * config.v_head_dim
        output = values * hidden * (1 + _size(config, "mla_use_output_gate"))
        # SGLang keeps a second copy of kv_b_proj, for decoding in the latent space.
        output += 2 * config.kv_lora_rank * (heads * config.qk_nope_head_dim + values)
        has_indexer = configs.is_deepseek_dsa(
            config
        ) and not configs.dsa_layer_skips_topk(config, layer)
    query_input = query_rank or hidden
    yield _Module("self_attn.q_a_proj", hidden * (query_rank + latent))
    yield _Module("self_attn.o_proj", (query_input * query + output) / shards)
    if has_indexer:
        keys = _size(config, "index_head_dim")
        index = keys * (query_input * _size(config, "index_n_heads") + hidden)
        yield _Module("self_attn.indexer.q_b_proj", index)


def _linear_attention(
    config: PretrainedConfig, layer: int, shards: int
) -> Iterator[_Module]:
    linear = getattr(config, "linear_attn_config", None) or {}
    width = linear["num_heads"] * linear["head_dim"] if linear else config.hidden_size
    # Query, key, value and output. Other gates are small.
    projections = 4 + bool(linear.get("use_full_rank_gate"))
    yield _Module("self_attn.o_proj", projections * config.hidden_size * width / shards)


def _mlp(
    config: PretrainedConfig, layer: int, shards: Shards, redundant_experts: int
) -> Iterator[_Module]:
    hidden, experts = (
        config.hidden_size,
        _size(config, "n_routed_experts", "num_experts"),
    )
    # Gate, up and down.
    dense = 3 * hidden * _size(config, "intermediate_size") / shards.dense_mlp
    if getattr(config, "zero_expert_num", None) is not None:
        # LongCat has two dense MLPs beside the experts.
        yield _Module("mlp.down_proj", 2 * dense)
    elif not (experts and _has_experts(config, layer)):
        yield _Module("mlp.down_proj", dense)
        return
    unit = 3 * config.moe_intermediate_size
    shared = _size(config, "n_shared_experts", "num_shared_experts")
    # Kimi K3's routed experts work in a narrower space, between two projections.
    narrow = _size(config, "routed_expert_hidden_size")
    routed = (experts + redundant_experts) * unit * (narrow or hidden)
    yield _Module("mlp.gate", hidden * (experts + 2 * narrow))
    yield _Module("mlp.experts.0.down_proj", routed / shards.experts)
    yield _Module(
        "mlp.shared_experts.down_proj", shared * unit * hidden / shards.shared_experts
    )


def _has_experts(config: PretrainedConfig, layer: int) -> bool:
    """`moe_layer_freq` is a period, or a flag for each layer."""
    if configs.is_deepseek_v4(config) or layer >= config.num_hidden_layers:
        return True
    pattern = _size(config, "moe_layer_freq") or 1
    is_due = pattern[layer] if isinstance(pattern, list) else layer % pattern == 0
    return layer >= _size(config, "first_k_dense_replace") and bool(is_due)
