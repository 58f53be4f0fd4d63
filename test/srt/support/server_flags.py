"""Flags and environments for real servers."""

from sglang_mla_eviction.config import CONFIG_FLAG
from support import load
from support.harness import FLAG

TWO_CORES = {
    "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
    "SGLANG_ENABLE_RANK_CONSENSUS_CHECKER": "1",
}
SERIAL = "--disable-overlap-schedule"
HICACHE = (
    "--page-size 16 --enable-hierarchical-cache --hicache-io-backend direct "
    "--hicache-mem-layout layer_first --hicache-write-policy"
)
POOL_TOKENS = 4096
COMMON = (
    *("--max-total-tokens", POOL_TOKENS, "--page-size", 16),
    *("--chunked-prefill-size", 256, "--admin-api-key", "admin"),
)
OFF = (FLAG, CONFIG_FLAG, '{"policy": "lru", "hints": true}', "--enable-metrics")


def fallbacks(server):
    parts = "eviction", "admission"
    return [load.total(server, f"sglang:mla_{part}_fallback") for part in parts]
