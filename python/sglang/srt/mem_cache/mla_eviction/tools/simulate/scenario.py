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
    # For each data-parallel rank. Under DCP, `pool_tokens` and `page_size` count the
    # tokens of all the rank's GPUs.
    pool_tokens: int
    page_size: int = 64
    kv_dtype: str = "bf16"
    kernels: Kernels = Kernels()
    # SGLang's flags, including ours if the run uses it.
    flags: Sequence[str] = ()
    load: Load = Load()
    node: NodeType = NODES[DEFAULT_NODE]
    # If True, each request's max_new_tokens is its answer's length, as with a load
    # generator. Otherwise all requests ask for the same, so the Scheduler cannot know
    # the lengths.
    exact_lengths: bool = False
    # False runs each decode pass through the Scheduler.
    fast_forward: bool = True
    # The copies of the model, and the DP attention ranks in each copy.
    replicas: int = 1
    attn_dp_size: int = 1
    dcp_size: int = 1
    gpus_per_replica: int = NODE_GPUS
    # If set, this is a prefill server. Its decode server has as many GPUs, and this
    # many pool tokens over all ranks.
    decode_pool_tokens: int | None = None
    # Used only to plan host sharing. With a `tp_size` of 1, a recording decides.
    tp_size: int = 1
    nnodes: int = 1
    routing: Method = "auto"
    speculation: Speculation = Speculation()
    # Used only if the flags name a storage backend.
    storage: StorageTier = StorageTier()

    @property
    def ranks(self) -> int:
        return self.replicas * self.attn_dp_size

    @property
    def policy(self) -> str:
        return "ours" if FLAG in self.flags else "lru"

    @property
    def gpus(self) -> int:
        """All GPUs, including those of a decode server."""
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
        # DP attention regroups the GPUs, so the recorded sharing groups do not apply.
        recorded = self.trace.server if self.attn_dp_size == 1 else None
        token_bytes = self.costs().bytes_per_token
        return plan_sharing(config, given, recorded, token_bytes, hybrid)

    def replace(self, **fields: object) -> Scenario:
        return msgspec.structs.replace(self, **fields)

    def with_plugin(self, config: str | None = None) -> Scenario:
        """Adds our flag, and `config` as --mla-eviction-config."""
        ours = (FLAG,) if config is None else (FLAG, f"{CONFIG_FLAG}={config}")
        return self.replace(flags=(*self.flags, *ours))
