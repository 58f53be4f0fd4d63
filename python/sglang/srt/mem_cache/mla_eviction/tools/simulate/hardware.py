"""How long a forward pass takes, from a model's costs and a few hardware figures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec

from ...model.cost import PrefillCost

_Figure = Annotated[float, msgspec.Meta(ge=1e-6, le=1e9)]


class Hardware(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What the GPUs of one replica of the model sustain together. None is a peak."""

    # Paid by every pass, however small.
    pass_ms: _Figure
    # In a prefill: through the weights, and in attention to the context.
    prefill_tflops: _Figure
    attention_tflops: _Figure
    # Through the weights, for each request of a decode pass.
    decode_tflops: _Figure
    # One GPU's, since each holds all latents: from its memory, and from the host.
    memory_gb_s: _Figure
    host_gb_s: _Figure
    # Sparse attention's indexer, on one GPU, since each runs it whole. With None it
    # counts as attention.
    indexer_tflops: _Figure | None = None
    # Added to each pass under DP attention, and for each step of a draft model.
    sync_ms: _Figure = 7.8
    draft_ms: _Figure = 0.5


class NodeType(msgspec.Struct, frozen=True):
    hardware: Hardware
    # SGLang's default on these GPUs.
    chunked_prefill_size: int


def _node(*figures: float, chunk: int) -> NodeType:
    fields = dict(zip(Hardware.__struct_fields__, figures, strict=False))
    return NodeType(Hardware(**fields), chunk)


# Eight GPUs each. The first three are from benchmark/calibration.py.
NODES = {
    "h100": _node(9.13, 1890, 1450, 189, 2970, 51, chunk=8192),
    "h200": _node(7.89, 2090, 1440, 212, 4270, 51, chunk=8192),
    "b200": _node(7.74, 3190, 10800, 426, 5480, 102, chunk=16384),
    # From published runs of GLM-5.2 in NVFP4; benchmark/serving.py says what is fitted.
    "b300": _node(7.2, 2180, 2600, 340, 6400, 50, 2260, chunk=16384),
}
DEFAULT_NODE = "h200"
NODE_GPUS, NODE_SOCKETS = 8, 2


def gpus_per_replica(tp_size: int) -> int:
    """Takes --tp-size's default of 1 to mean a whole node."""
    return tp_size if tp_size > 1 else NODE_GPUS


def with_figures(node: NodeType, figures: str) -> NodeType:
    """Overrides some of a node's Hardware fields with those of a JSON object."""
    usual = msgspec.structs.asdict(node.hardware)
    try:
        given = msgspec.json.decode(figures, type=dict)
        hardware = msgspec.convert(usual | given, Hardware)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(
            f"--hardware is invalid: {error}. Pass a JSON object with any of these "
            f"keys (defaults shown): {msgspec.json.encode(usual).decode()}"
        ) from None
    return NodeType(hardware, node.chunked_prefill_size)


class ModelCosts(msgspec.Struct, frozen=True):
    prefill: PrefillCost
    # For each decoded or verified token.
    decode_flops: int
    bytes_per_token: int
    # The part of those that is DSA's index, which decode reads for the whole context.
    index_bytes_per_token: int = 0
    # A hybrid's recurrent state, over all its layers and heads.
    state_bytes: int = 0

    def decode_bytes(self, context_tokens: int) -> int:
        index = self.index_bytes_per_token
        selected = min(context_tokens, self.prefill.top_k or context_tokens)
        return context_tokens * index + selected * (self.bytes_per_token - index)


class Work(NamedTuple):
    """One rank's pass."""

    # The positions at which each request's chunk starts and ends.
    prefills: Sequence[tuple[int, int]] = ()
    # Each request's context length.
    decodes: Sequence[int] = ()
    # From the host tier.
    loaded_tokens: int = 0
    # Further decode passes that the rank could take with this one, deciding nothing.
    skippable: int = 0


class Speculation(msgspec.Struct, frozen=True):
    """Speculative decoding. The defaults stand for none."""

    # Tokens that a request gains in a pass, on average.
    acceptance_length: float = 1.0
    draft_steps: int = 0
    verified_tokens: int = 1


def step_seconds(
    hardware: Hardware,
    costs: ModelCosts,
    speculation: Speculation,
    attn_dp_size: int,
    works: Sequence[Work],
    grown_tokens: int = 0,
) -> float:
    """Times a pass that `attn_dp_size` ranks take together, in which each decoding
    request gains one token. Their contexts are `grown_tokens` longer than `works` say.

    All GPUs share the weights' work. A rank attends with its own share of the GPUs,
    and the others wait for the slowest.
    """
    cost, weights_s, own_s, load_s = costs.prefill, 0.0, 0.0, 0.0
    indexer_tflops = hardware.indexer_tflops if cost.top_k else None
    for prefills, decodes, loaded_tokens, _ in works:
        weights = cost.per_token * sum(end - start for start, end in prefills)
        attention = sum(cost.of_prefix(e) - cost.of_prefix(s) for s, e in prefills)
        attention, indexer_s = attention - weights, 0.0
        if indexer_tflops:
            pairs = sum((e - s) * (e + s - 1) // 2 for s, e in prefills)
            attention -= cost.per_context_token * pairs
            indexer_s = cost.per_context_token * pairs / indexer_tflops / 1e12
        verified = len(decodes) * speculation.verified_tokens * costs.decode_flops
        weights_s += weights / hardware.prefill_tflops / 1e12
        weights_s += verified / hardware.decode_tflops / 1e12
        read = sum(costs.decode_bytes(tokens + grown_tokens) for tokens in decodes)
        attention_s = attn_dp_size * attention / hardware.attention_tflops / 1e12
        own_s = max(own_s, attention_s + indexer_s + read / hardware.memory_gb_s / 1e9)
        # HiCache loads a layer while the one before it computes.
        loaded = loaded_tokens * costs.bytes_per_token
        load_s = max(load_s, loaded / hardware.host_gb_s / 1e9)
    fixed_ms = hardware.pass_ms + hardware.sync_ms * (attn_dp_size > 1)
    seconds = fixed_ms / 1e3 + max(weights_s + own_s, load_s)
    if any(work.prefills for work in works):
        return seconds
    drafting_s = speculation.draft_steps * hardware.draft_ms / 1e3
    return (seconds + drafting_s) / speculation.acceptance_length
