"""How long a forward pass takes, from a model's costs and a few hardware figures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import msgspec

from ...policy.cost import PrefillCost

_Figure = Annotated[float, msgspec.Meta(ge=1e-6, le=1e9)]


class Hardware(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What the GPUs of one data-parallel rank sustain together. None is a peak."""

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


class Node(msgspec.Struct, frozen=True):
    hardware: Hardware
    # SGLang's default on these GPUs.
    chunked_prefill_size: int


def _node(*figures: float, chunk: int) -> Node:
    fields = dict(zip(Hardware.__struct_fields__, figures, strict=True))
    return Node(Hardware(**fields), chunk)


# Eight GPUs each, from benchmark/pass_times.py. None has been checked against a GPU.
NODES = {
    "h100": _node(9.13, 1890, 1450, 189, 2970, 51, chunk=8192),
    "h200": _node(7.89, 2090, 1440, 212, 4270, 51, chunk=8192),
    "b200": _node(7.74, 3190, 10800, 426, 5480, 102, chunk=16384),
}
DEFAULT_NODE = "h200"


def with_figures(node: Node, figures: str) -> Node:
    """`figures` is a JSON object with some of Hardware's fields."""
    usual = msgspec.structs.asdict(node.hardware)
    try:
        given = msgspec.json.decode(figures, type=dict)
        hardware = msgspec.convert(usual | given, Hardware)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(
            f"--hardware is invalid: {error}. Pass a JSON object with any of these "
            f"keys (defaults shown): {msgspec.json.encode(usual).decode()}"
        ) from None
    return Node(hardware, node.chunked_prefill_size)


class ModelCosts(msgspec.Struct, frozen=True):
    prefill: PrefillCost
    bytes_per_token: int
    # The part of those that is DSA's index, which decode reads for the whole context.
    index_bytes_per_token: int = 0

    def decode_bytes(self, context_tokens: int) -> int:
        index = self.index_bytes_per_token
        selected = min(context_tokens, self.prefill.top_k or context_tokens)
        return context_tokens * index + selected * (self.bytes_per_token - index)


def pass_seconds(
    hardware: Hardware,
    costs: ModelCosts,
    prefills: Sequence[tuple[int, int]] = (),
    decodes: Sequence[int] = (),
    loaded_tokens: int = 0,
) -> float:
    """`prefills` has where each starts and ends, and `decodes` each one's context."""
    cost = costs.prefill
    weights = cost.per_token * sum(end - start for start, end in prefills)
    whole = sum(cost.of_prefix(end) - cost.of_prefix(start) for start, end in prefills)
    compute_s = (
        weights / hardware.prefill_tflops
        + (whole - weights) / hardware.attention_tflops
        + len(decodes) * cost.per_token / hardware.decode_tflops
    ) / 1e12
    read_s = sum(map(costs.decode_bytes, decodes)) / hardware.memory_gb_s / 1e9
    # HiCache loads a layer while the one before it computes.
    load_s = loaded_tokens * costs.bytes_per_token / hardware.host_gb_s / 1e9
    return hardware.pass_ms / 1e3 + max(compute_s + read_s, load_s)
