"""Which of SGLang's flags a simulation honours or ignores. It refuses the others."""

from __future__ import annotations

import argparse
import logging
import math
import re
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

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
        "hybrid_cache_checkpoints_level",
        "log_level",
        "mamba_full_memory_ratio",
        "mamba_radix_cache_strategy",
        "mamba_track_interval",
        "max_mamba_cache_size",
        "max_prefill_tokens",
        "max_queued_requests",
        "max_running_requests",
        "min_free_slots_delay",
        "mla_eviction_config",
        "prefill_decode_interval",
        "prefill_decode_interval_min_bs",
        "prefill_max_requests",
        "radix_eviction_policy",
        "random_seed",
        "retraction_policy",
        "schedule_conservativeness",
        "schedule_policy",
        "shortest_prefill_aging_factor",
        "swa_full_tokens_ratio",
        "uniboost_gamma",
    )
)
_AT_LEAST_ONE = (
    "max_mamba_cache_size",
    *("context_length", "max_running_requests", "max_total_tokens"),
    *("tp_size", "dp_size", "attn_dp_size"),
)
# The node's own: `launch_line` reads them, and no rank's Scheduler gets them.
_OF_THE_NODE = frozenset(
    (
        *("tp_size", "dp_size", "attn_dp_size", "load_balance_method"),
        *("speculative_algorithm", "speculative_num_steps", "speculative_eagle_topk"),
        *("speculative_num_draft_tokens", "max_total_tokens"),
    )
)
# These choose kernels, memory, the API or logging. So they reach a result only through
# the pass times and the pool, which are given.
_IGNORED = re.compile(
    r"(?!disagg|hicache_storage|radix|lora|unified|mamba|dllm|elastic)"
    r"(.*(backend|cuda_graph|_parser|template|watchdog|timeout|tokenizer|_loader).*"
    r"|(speculative|quantiz|modelopt|moe|deepep|ep|eplb|dsa|flashinfer|log|ssl|gc)_?.*"
    r"|(bucket|otlp|enable_(flashinfer|aiter|fused|dp|eplb|nccl|symm|torch|dsa))_.*"
    r"|(disable|enforce)_(flashinfer|custom|shared|chunked_prefix).*"
    r"|host|port|nnodes|node_rank|dist_init_addr|nccl_port|base_gpu_id|numa_node|dtype"
    r"|(admin_)?api_key|served_model_name|trust_remote_code|revision|download_dir"
    r"|load_format|mem_fraction_static|stream_interval|decode_log_interval|warmups"
    r"|skip_server_warmup|sleep_on_idle|scheduler_recv_interval|kv_events_config"
    r"|enable_(cache_report|trace|metrics_for_all_schedulers|request_time_stats_logging"
    r"|(single|two)_batch_overlap|mla_aware_eviction))"
)
# By how a flag's name begins.
_REASONS = {
    ("pp_", "attn_cp", "dcp_", "enable_prefill_cp"): "it has no such parallelism",
    ("enable_prefill_delayer", "prefill_delayer"): "its ranks do not negotiate",
    ("disaggregation",): "it runs prefill and decode on one server",
    ("hicache_storage",): "it has no storage tier",
    ("disable_radix_cache",): "there would be no cache to compare",
}
_OTHER_REASON = "it may change the result, in a way that is not simulated"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"SGLang refuses these flags: {message}")


class LaunchLine(NamedTuple):
    given: argparse.Namespace
    # For each rank's Scheduler.
    flags: list[str]
    ignored: list[str]


def launch_line(flags: Sequence[str]) -> LaunchLine:
    """Raises ValueError for a flag that SGLang lacks, or that cannot be simulated."""
    given, changed = _parse(flags)
    passed, ignored = [], []
    for name, value in changed.items():
        flag = f"--{name.replace('_', '-')}"
        if _IGNORED.fullmatch(name) and name not in _OF_THE_NODE:
            ignored.append(flag)
        elif name in SIMULATED:
            passed.append(flag if value is True else f"{flag}={value}")
        elif name not in _OF_THE_NODE:
            reasons = (why for start, why in _REASONS.items() if name.startswith(start))
            raise ValueError(
                f"Cannot simulate {flag}: {next(reasons, _OTHER_REASON)}. Drop it."
            )
    return LaunchLine(given, passed, ignored)


def parse_flags(flags: Sequence[str]) -> argparse.Namespace:
    return launch_line(flags).given


def _parse(flags: Sequence[str]) -> tuple[argparse.Namespace, dict[str, object]]:
    """Also returns the values that are not the defaults."""
    load_plugins()
    parser = _Parser(add_help=False)
    ServerArgs.add_cli_args(parser)
    required = ["--model-path", ""]
    usual, given = parser.parse_args(required), parser.parse_args([*required, *flags])
    _check_values(given)
    values = vars(given).items()
    return given, {k: v for k, v in values if v != getattr(usual, k, None)}


def _check_values(given: argparse.Namespace) -> None:
    """Those that SGLang would crash on, or that we use before it has seen them."""
    if given.log_level.upper() not in logging.getLevelNamesMapping():
        raise ValueError("--log-level must be debug, info, warning or error.")
    for name in _AT_LEAST_ONE:
        if (value := getattr(given, name)) is not None and value < 1:
            raise ValueError(f"--{name.replace('_', '-')} must be at least 1.")
    if not (0 <= (given.hicache_ratio or 0) < math.inf and given.hicache_size >= 0):
        raise ValueError("--hicache-ratio and --hicache-size must be 0 or more.")
