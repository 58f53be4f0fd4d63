"""Which of SGLang's flags a simulation honours. It refuses all others."""

from __future__ import annotations

import argparse
import logging
import math
from collections.abc import Sequence
from typing import NoReturn

from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

# By name, since a flag that is new to us may need a GPU, a peer or a socket.
SIMULATED = frozenset(
    (
        "chunked_prefill_size",
        "context_length",
        "default_priority_value",
        "disable_overlap_schedule",
        "disable_priority_preemption",
        "enable_hierarchical_cache",
        "enable_metrics",
        "enable_mixed_chunk",
        "enable_mla_aware_eviction",
        "enable_priority_scheduling",
        "hicache_io_backend",
        "hicache_mem_layout",
        "hicache_ratio",
        "hicache_size",
        "hicache_write_policy",
        "log_level",
        "max_prefill_tokens",
        "max_queued_requests",
        "max_running_requests",
        "min_free_slots_delay",
        "mla_eviction_config",
        "prefill_decode_interval",
        "prefill_decode_interval_min_bs",
        "prefill_max_requests",
        "random_seed",
        "retraction_policy",
        "schedule_conservativeness",
        "schedule_policy",
        "shortest_prefill_aging_factor",
        "uniboost_gamma",
    )
)
_AT_LEAST_ONE = ("context_length", "max_running_requests")
_ONE_RANK = "it runs one data-parallel rank, whose GPUs --node and --hardware describe"
_POOL = "the pool's size comes from --pool-tokens"
# By how a flag's name begins.
_REASONS = {
    ("tp_", "pp_", "dp_", "ep_", "attn_", "dcp_", "nnodes"): _ONE_RANK,
    ("max_total_tokens", "mem_fraction"): _POOL,
    ("speculative",): "it has no draft model",
    ("disaggregation",): "it runs prefill and decode on one server",
    ("hicache_storage",): "it has no storage tier",
    ("disable_radix_cache",): "there would be no cache to compare",
    ("radix_eviction",): "it compares ours with lru; `replay` has the other policies",
    ("trust_remote_code",): "it reads the model's config alone",
}
_OTHER_REASON = "it honours only the flags for scheduling, eviction and the host tier"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"SGLang refuses these flags: {message}")


def parse_flags(flags: Sequence[str]) -> argparse.Namespace:
    """Raises ValueError for a flag that SGLang lacks, or that cannot be simulated."""
    load_plugins()
    parser = _Parser(add_help=False)
    ServerArgs.add_cli_args(parser)
    required = ["--model-path", ""]
    usual, given = parser.parse_args(required), parser.parse_args([*required, *flags])
    for name, value in vars(given).items():
        if name not in SIMULATED and value != getattr(usual, name, None):
            reasons = (why for start, why in _REASONS.items() if name.startswith(start))
            raise ValueError(
                f"Cannot simulate --{name.replace('_', '-')}: "
                f"{next(reasons, _OTHER_REASON)}. Drop the flag."
            )
    _check_values(given)
    return given


def _check_values(given: argparse.Namespace) -> None:
    """Those that SGLang would crash on, or that we use before it has seen them."""
    if given.log_level.upper() not in logging.getLevelNamesMapping():
        raise ValueError("--log-level must be debug, info, warning or error.")
    for name in _AT_LEAST_ONE:
        if (value := getattr(given, name)) is not None and value < 1:
            raise ValueError(f"--{name.replace('_', '-')} must be at least 1.")
    if not (0 <= (given.hicache_ratio or 0) < math.inf and given.hicache_size >= 0):
        raise ValueError("--hicache-ratio and --hicache-size must be 0 or more.")
