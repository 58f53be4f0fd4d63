"""Works out the host tier that a server with the flag would share, with no server.

A server asks its ranks where they are, and can find other reasons to stand aside. Only
a recording tells us of those.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ...config import HostSharingMode, MLAEvictionConfig
from ...host_sharing.sizing import host_growth
from ...observe.recording import RecordedServer
from ..simulate.hardware import NODE_GPUS, NODE_SOCKETS


class Parallelism(NamedTuple):
    """SGLang's flags of these names, for one pipeline stage of one replica."""

    tp_size: int
    attn_dp_size: int = 1
    nnodes: int = 1


class Sharing(NamedTuple):
    """The defaults are stock's, where each GPU has its own copy."""

    # The GPUs that map each copy.
    ranks: int = 1
    growth: float = 1.0
    # Why a server with the flag would not share.
    reason: str | None = None

    def grown_tokens(self, stock_tokens: int, page: int) -> int:
        if self.ranks == 1:
            return stock_tokens
        return int(stock_tokens // page * self.growth) * page


def plan_sharing(
    config: MLAEvictionConfig,
    parallelism: Parallelism | None,
    recorded: RecordedServer | None,
    bytes_per_token: int,
) -> Sharing:
    """`parallelism` wins over what was recorded."""
    if (mode := config.host_sharing_mode) == "off":
        return Sharing(reason="the config turns host_sharing off")
    if parallelism is None and recorded is not None:
        if not recorded.can_share_host:
            return Sharing(reason="the recorded server could not")
        shared = recorded.host_sharing
        if shared is not None and config.host_sharing in (None, shared.scope):
            assert recorded.host_tokens is not None
            # Half a page more is safe from rounding errors.
            tokens = recorded.host_tokens + recorded.page_size / 2
            return Sharing(shared.ranks, tokens / shared.stock_host_tokens)
        if recorded.attn_tp_size is not None:
            parallelism = Parallelism(recorded.attn_tp_size)
    if parallelism is None:
        return Sharing(reason="no option or recording gives the tensor-parallel size")
    if parallelism.tp_size == parallelism.attn_dp_size:
        return Sharing(reason="each cache has one tensor-parallel rank")
    if (ranks := _smallest_group(parallelism, mode)) == 1:
        return Sharing(reason=f"a rank has no tensor-parallel peer on its {mode}")
    return Sharing(ranks, host_growth(ranks, bytes_per_token))


def _smallest_group(parallelism: Parallelism, mode: HostSharingMode) -> int:
    """Puts the ranks on each node's GPUs in order, as SGLang does."""
    tp_size, attn_dp_size, nnodes = parallelism
    node_ranks = min(-(-tp_size // nnodes), NODE_GPUS)
    near_gpus = NODE_GPUS // NODE_SOCKETS if mode == "socket" else NODE_GPUS

    def location(rank: int) -> tuple[int, int, int]:
        node, gpu = divmod(rank, node_ranks)
        return rank // (tp_size // attn_dp_size), node, gpu // near_gpus

    return min(Counter(map(location, range(tp_size))).values())
