"""Predicts how a server with the flag would share its host tier.

A real server checks where its ranks run, and may find other reasons not to share. The
tools know of those reasons only from a recording.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ...config import HostSharingMode, MLAEvictionConfig
from ...host_sharing.sizing import HybridTier, host_growth
from ...observe.recording import RecordedServer
from ..simulate.hardware import DEFAULT_NODE
from .nodes import NODE_MEMORY


class Parallelism(NamedTuple):
    """SGLang's flags of these names, for one pipeline stage of one replica."""

    tp_size: int
    attn_dp_size: int = 1
    nnodes: int = 1
    dcp_size: int = 1
    # A name in `NODE_MEMORY`.
    node: str = DEFAULT_NODE


class Sharing(NamedTuple):
    """The defaults are stock's, where each GPU has its own copy."""

    # The GPUs that share each copy.
    ranks: int = 1
    growth: float = 1.0
    # Why a server with the flag would not share.
    reason: str | None = None
    # The growth of a hybrid's host slots for recurrent states.
    state_growth: float = 1.0

    def grown_tokens(self, stock_tokens: int, page: int) -> int:
        if self.ranks == 1:
            return stock_tokens
        return int(stock_tokens // page * self.growth) * page


def plan_sharing(
    config: MLAEvictionConfig,
    parallelism: Parallelism | None,
    recorded: RecordedServer | None,
    bytes_per_token: int,
    hybrid: HybridTier | None = None,
) -> Sharing:
    """`parallelism` wins over what was recorded."""
    if (mode := config.host_sharing_mode) == "off":
        return Sharing(reason="the config turns host_sharing off")
    if parallelism is None and recorded is not None:
        if not recorded.can_share_host:
            return Sharing(reason="the recorded server could not share its host tier")
        shared = recorded.host_sharing
        divides_anew = hybrid is not None and config.context_tokens is not None
        if shared is not None and config.host_sharing in (None, shared.scope):
            if divides_anew:
                return _shared(shared.ranks, bytes_per_token, hybrid, config)
            assert recorded.host_tokens is not None
            # The extra half page keeps a rounding error from losing a page.
            tokens = recorded.host_tokens + recorded.page_size / 2
            growth = tokens / shared.stock_host_tokens
            return Sharing(shared.ranks, growth, state_growth=shared.state_growth)
        if recorded.attn_tp_size is not None:
            parallelism = Parallelism(recorded.attn_tp_size)
    if parallelism is None:
        return Sharing(reason="no option or recording gives the tensor-parallel size")
    if parallelism.dcp_size > 1:
        return Sharing(reason="the ranks hold different parts of the latents")
    if parallelism.tp_size == parallelism.attn_dp_size:
        return Sharing(reason="each cache has one tensor-parallel rank")
    if (ranks := _smallest_group(parallelism, mode)) == 1:
        return Sharing(reason=f"a rank has no tensor-parallel peer on its {mode}")
    return _shared(ranks, bytes_per_token, hybrid, config)


def _shared(
    ranks: int,
    bytes_per_token: int,
    hybrid: HybridTier | None,
    config: MLAEvictionConfig,
) -> Sharing:
    growth = host_growth(ranks, bytes_per_token)
    if hybrid is None:
        return Sharing(ranks, growth)
    state_growth = hybrid.state_growth(growth, config.context_tokens)
    growth = hybrid.token_growth(growth, state_growth)
    return Sharing(ranks, growth, state_growth=state_growth)


def _smallest_group(parallelism: Parallelism, mode: HostSharingMode) -> int:
    """Returns the size of the smallest group of ranks that can share a copy. Ranks are
    placed on each node's GPUs in order, as in SGLang."""
    tp_size, attn_dp_size, nnodes, _, node_name = parallelism
    machine = NODE_MEMORY[node_name]
    node_ranks = min(-(-tp_size // nnodes), machine.gpus)
    near_gpus = machine.gpus // machine.sockets if mode == "socket" else machine.gpus

    def location(rank: int) -> tuple[int, int, int]:
        node, gpu = divmod(rank, node_ranks)
        return rank // (tp_size // attn_dp_size), node, gpu // near_gpus

    return min(Counter(map(location, range(tp_size))).values())
