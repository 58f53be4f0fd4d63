"""What one simulation runs: a trace, a model, a deployment and a load."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from ...config import CONFIG_FLAG, FLAG, MLAEvictionConfig
from ...host_sharing.sizing import HybridTier
from ..routing import Method
from ..sizing.host_sharing import Parallelism, Sharing, plan_sharing
from ..sizing.sizes import Kernels, model_costs
from ..traces.trace import Trace
from .clients import Load
from .hardware import DEFAULT_NODE, NODE_GPUS, NODES, ModelCosts, NodeType, Speculation
from .store import StorageTier


class Scenario(msgspec.Struct, frozen=True, kw_only=True):
    trace: Trace
    model_path: str
    # Of each data-parallel rank. Under DCP, both count the tokens of all its GPUs.
    pool_tokens: int
    page_size: int = 64
    kv_dtype: str = "bf16"
    kernels: Kernels = Kernels()
    # SGLang's, with ours among them if the run is to have it.
    flags: Sequence[str] = ()
    load: Load = Load()
    node: NodeType = NODES[DEFAULT_NODE]
    # Clients ask for exactly their answer's length, as a load generator's do. Otherwise
    # all ask for the same, so that the Scheduler cannot know it.
    exact_lengths: bool = False
    # False runs each decode pass through the Scheduler.
    fast_forward: bool = True
    # Copies of the model, and in each the ranks of DP attention.
    replicas: int = 1
    attn_dp_size: int = 1
    dcp_size: int = 1
    gpus_per_replica: int = NODE_GPUS
    # With a size, this is a prefill server, and a decode server with as many GPUs has
    # that pool over all its ranks.
    decode_pool_tokens: int | None = None
    # Only for sharing the host tier. A `tp_size` of 1 leaves that to a recording.
    tp_size: int = 1
    nnodes: int = 1
    routing: Method = "auto"
    speculation: Speculation = Speculation()
    # It counts only if the flags name a storage backend.
    storage: StorageTier = StorageTier()

    @property
    def ranks(self) -> int:
        return self.replicas * self.attn_dp_size

    @property
    def policy(self) -> str:
        return "ours" if FLAG in self.flags else "lru"

    @property
    def gpus(self) -> int:
        """With the decode server's, if there is one."""
        servers = 1 if self.decode_pool_tokens is None else 2
        return servers * self.replicas * self.gpus_per_replica

    def costs(self) -> ModelCosts:
        costs = model_costs(self.model_path, self.kv_dtype, self.kernels)
        return costs.under_dcp(self.dcp_size)

    def host_sharing(
        self, config: MLAEvictionConfig, hybrid: HybridTier | None = None
    ) -> Sharing:
        """How the host tier is shared under our flag and `config`."""
        given = None
        if self.tp_size > 1 or self.gpus_per_replica == 1 or self.dcp_size > 1:
            sizes = self.tp_size, self.attn_dp_size, self.nnodes, self.dcp_size
            given = Parallelism(*sizes, self.kernels.node or DEFAULT_NODE)
        # DP attention deals the GPUs out anew, so the recorded ranks do not apply.
        recorded = self.trace.server if self.attn_dp_size == 1 else None
        token_bytes = self.costs().bytes_per_token
        return plan_sharing(config, given, recorded, token_bytes, hybrid)

    def replace(self, **fields: object) -> Scenario:
        return msgspec.structs.replace(self, **fields)

    def with_plugin(self, config: str | None = None) -> Scenario:
        """Adds our flag, and `config` as its JSON."""
        ours = (FLAG,) if config is None else (FLAG, f"{CONFIG_FLAG}={config}")
        return self.replace(flags=(*self.flags, *ours))
