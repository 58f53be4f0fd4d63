"""How long a forward pass takes, from a model's costs and a few hardware figures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec

from ...model.cost import PrefillCost

_Figure = Annotated[float, msgspec.Meta(ge=1e-6, le=1e9)]
_Extra = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class Hardware(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The sustained rates, not peaks, of all the GPUs of one model replica."""

    # Paid by every pass, however small.
    pass_ms: _Figure
    # Prefill's rates: for the weights' matmuls, and for attention over the context.
    prefill_tflops: _Figure
    attention_tflops: _Figure
    # Decode's rate for the weights' matmuls.
    decode_tflops: _Figure
    # One GPU's bandwidth from its own memory and from the host. These are per GPU,
    # since each GPU holds all the latents.
    memory_gb_s: _Figure
    host_gb_s: _Figure
    # The rate of sparse attention's indexer on one GPU, since each GPU runs the whole
    # indexer. With None, the indexer's FLOPs count as attention.
    indexer_tflops: _Figure | None = None
    # Added to each pass under DP attention, and for each step of a draft model.
    sync_ms: _Figure = 7.8
    draft_ms: _Figure = 0.5
    # Added under DCP, to each pass and for each prefilled token. Both are assumed.
    dcp_ms: _Extra = 4.0
    dcp_prefill_us: _Extra = 0.0
    # Added to each pass that prefills, for example when only decode uses CUDA graphs.
    prefill_pass_ms: _Extra = 0.0
    # The attention rate of a chunk that follows cached tokens, for which some backends
    # use a slower kernel. With None, `attention_tflops` applies.
    prefix_attention_tflops: _Figure | None = None


class NodeType(msgspec.Struct, frozen=True):
    hardware: Hardware
    # SGLang's default on these GPUs.
    chunked_prefill_size: int


def _node(*figures: float, chunk: int) -> NodeType:
    fields = dict(zip(Hardware.__struct_fields__, figures, strict=False))
    return NodeType(Hardware(**fields), chunk)


# For eight GPUs and a model with dense attention, from benchmark/calibration.py.
NODES = {
    "h100": _node(9.13, 1890, 1450, 189, 2970, 51, chunk=8192),
    "h200": _node(7.89, 2090, 1440, 212, 4270, 51, chunk=8192),
    "b200": _node(7.74, 3190, 10800, 426, 5480, 102, chunk=16384),
    "b300": _node(7.25, 3330, 12200, 417, 5490, 102, chunk=16384),
    "gb300": _node(7.6, 3460, 14900, 426, 5560, 51, chunk=16384),
}
# For sparse attention, from published runs of GLM-5.2 in NVFP4 on eight B300s.
# benchmark/serving.py says what is fitted.
_SPARSE_B300 = _node(7.2, 2180, 2600, 340, 6400, 50, 2260, chunk=16384).hardware
DEFAULT_NODE = "h200"
NODE_GPUS = 8


def node_type(name: str, is_sparse: bool, gpus: int = NODE_GPUS) -> NodeType:
    """Returns the figures for a replica of `gpus` GPUs.

    For each kind of attention, dense or sparse, all nodes' figures come from one
    source, so that nodes can be compared.
    """
    hardware = _for_sparse_attention(name) if is_sparse else NODES[name].hardware
    share = gpus / NODE_GPUS
    # Prefill's rate scales sublinearly, since fewer GPUs also communicate less.
    hardware = _scaled(
        hardware, prefill_tflops=share**0.5, attention_tflops=share, decode_tflops=share
    )
    return NodeType(hardware, NODES[name].chunked_prefill_size)


def _for_sparse_attention(name: str) -> Hardware:
    """Scales B300's figures by how the two nodes compare on a dense model."""
    own, b300 = NODES[name].hardware, NODES["b300"].hardware
    fields = "pass_ms", "prefill_tflops", "decode_tflops", "memory_gb_s"
    factors = {field: getattr(own, field) / getattr(b300, field) for field in fields}
    # Sparse attention and the indexer use other kernels than dense attention, so scale
    # them by the matmul rate instead.
    matmul = factors["prefill_tflops"]
    return _scaled(
        _SPARSE_B300, attention_tflops=matmul, indexer_tflops=matmul, **factors
    )


def _scaled(hardware: Hardware, **factors: float) -> Hardware:
    values = {name: getattr(hardware, name) * by for name, by in factors.items()}
    rounded = {name: float(f"{value:.3g}") for name, value in values.items()}
    return msgspec.structs.replace(hardware, **rounded)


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
    # The part of `bytes_per_token` that is DSA's index, which decode reads for the
    # whole context.
    index_bytes_per_token: int = 0
    # A hybrid's recurrent state, over all its layers and heads.
    state_bytes: int = 0
    # If this is above 1, `bytes_per_token` is one GPU's share of a token.
    dcp_size: int = 1

    def under_dcp(self, dcp_size: int) -> ModelCosts:
        """DCP shards the latents across its GPUs. Each GPU keeps the whole index."""
        index = self.index_bytes_per_token
        own_bytes = index + (self.bytes_per_token - index) // dcp_size
        return msgspec.structs.replace(
            self, bytes_per_token=own_bytes, dcp_size=dcp_size
        )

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
    # Tokens loaded from the host tier.
    loaded_tokens: int = 0
    # How many further decode passes need no scheduling decision, and can be skipped.
    skippable: int = 0
    # Whether a long prompt has further chunks after this pass.
    has_more_chunks: bool = False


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
    """Times a pass that `attn_dp_size` ranks take together.

    A decode pass's time is per token that each request gains. The decoding requests'
    contexts are `grown_tokens` longer than `works` states.

    All GPUs share the weights' matmuls. Each rank runs attention on its own GPUs, and
    all ranks wait for the slowest.
    """
    cost, weights_s, own_s, load_s = costs.prefill, 0.0, 0.0, 0.0
    dcp_token_s = hardware.dcp_prefill_us / 1e6 * (costs.dcp_size > 1)
    for prefills, decodes, loaded_tokens, *_ in works:
        tokens = sum(end - start for start, end in prefills)
        verified = len(decodes) * speculation.verified_tokens * costs.decode_flops
        weights_s += cost.per_token * tokens / hardware.prefill_tflops / 1e12
        weights_s += verified / hardware.decode_tflops / 1e12
        read = sum(costs.decode_bytes(length + grown_tokens) for length in decodes)
        attention_s = _attention_s(hardware, cost, attn_dp_size, prefills)
        attention_s += dcp_token_s * tokens
        own_s = max(own_s, attention_s + read / hardware.memory_gb_s / 1e9)
        # HiCache loads a layer while the one before it computes.
        loaded = loaded_tokens * costs.bytes_per_token
        load_s = max(load_s, loaded / hardware.host_gb_s / 1e9)
    fixed_ms = hardware.pass_ms + hardware.sync_ms * (attn_dp_size > 1)
    fixed_ms += hardware.dcp_ms * (costs.dcp_size > 1)
    seconds = fixed_ms / 1e3 + max(weights_s + own_s, load_s)
    if any(work.prefills for work in works):
        return seconds + hardware.prefill_pass_ms / 1e3
    drafting_s = speculation.draft_steps * hardware.draft_ms / 1e3
    return (seconds + drafting_s) / speculation.acceptance_length


def _attention_s(
    hardware: Hardware,
    cost: PrefillCost,
    attn_dp_size: int,
    prefills: Sequence[tuple[int, int]],
) -> float:
    """Times the attention of one rank's prefills, on that rank's share of the GPUs."""
    if not prefills:
        return 0.0
    flops = sum(
        cost.of_prefix(end) - cost.of_prefix(start) - cost.per_token * (end - start)
        for start, end in prefills
    )
    tflops, indexer_s = hardware.attention_tflops, 0.0
    if hardware.prefix_attention_tflops and any(start for start, _ in prefills):
        tflops = hardware.prefix_attention_tflops
    if cost.top_k and hardware.indexer_tflops:
        pairs = sum((end - start) * (end + start - 1) // 2 for start, end in prefills)
        flops -= cost.per_context_token * pairs
        indexer_s = cost.per_context_token * pairs / hardware.indexer_tflops / 1e12
    return attn_dp_size * flops / tflops / 1e12 + indexer_s
