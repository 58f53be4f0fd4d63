"""Which of SGLang's flags a simulation honours or ignores. The others are refused."""

from __future__ import annotations

import argparse
import logging
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...observe.recording import MAX_TP_SIZE
from ..routing import MAX_RANKS
from ..sizing.sizes import SIZING_FLAGS
from .flag_parsing import parse

# An explicit allowlist, since an unknown flag may need a GPU, a peer or a socket.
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
        "hicache_storage_backend",
        "hicache_storage_backend_extra_config",
        "hicache_storage_prefetch_policy",
        "hicache_storage_prefetch_retry_max_attempts",
        "hicache_storage_prefetch_retry_poll_interval",
        "hicache_write_policy",
        "hybrid_cache_checkpoints_level",
        "load_snapshot_publish_interval",
        "log_level",
        "mamba_full_memory_ratio",
        "mamba_radix_cache_strategy",
        "mamba_track_interval",
        "max_mamba_cache_size",
        "max_prefill_tokens",
        "max_queued_requests",
        "max_running_requests",
        "min_free_slots_delay",
        "prefill_decode_interval",
        "prefill_decode_interval_min_bs",
        "prefill_max_requests",
        "priority_scheduling_preemption_threshold",
        "radix_eviction_policy",
        "random_seed",
        "retraction_policy",
        "schedule_conservativeness",
        "schedule_low_priority_values_first",
        "schedule_policy",
        "shortest_prefill_aging_factor",
        "swa_full_tokens_ratio",
        "uniboost_gamma",
    )
)
_DRAFT_SIZES = (
    *("speculative_num_steps", "speculative_eagle_topk"),
    *("speculative_num_draft_tokens", "speculative_dspark_block_size"),
    *("speculative_dflash_block_size", "speculative_dfly_block_size"),
)
_AT_LEAST_ONE = (
    "max_mamba_cache_size",
    *("context_length", "max_running_requests", "max_total_tokens"),
    *("tp_size", "dp_size", "attn_dp_size", "dcp_size", "nnodes", "page_size"),
    *_DRAFT_SIZES,
)
# `simulate` interprets these flags itself, and does not pass them on unchanged.
_READ = frozenset(
    (
        *("model_path", "tokenizer_path", "kv_cache_dtype", "mla_eviction_config"),
        *("tp_size", "dp_size", "attn_dp_size", "nnodes", "load_balance_method"),
        *("max_total_tokens", "page_size", "speculative_algorithm", *_DRAFT_SIZES),
        *("dcp_size", "disaggregation_mode"),
    )
)
# These flags choose kernels, memory, the API or logging. They could affect a result
# only through the pass times and the pool size, which are inputs of the simulation.
_IGNORED = re.compile(
    r"(?!disagg|hicache_storage|radix|lora|unified|mamba|dllm|elastic)"
    r"(.*(backend|cuda_graph|_parser|template|watchdog|timeout|tokenizer|_loader).*"
    r"|(speculative|quantiz|modelopt|moe|deepep|ep|eplb|dsa|flashinfer|log|ssl|gc)_?.*"
    r"|(bucket|otlp|enable_(flashinfer|aiter|fused|dp|eplb|nccl|symm|torch|dsa))_.*"
    r"|(disable|enforce)_(flashinfer|custom|shared|chunked_prefix).*"
    r"|host|port|node_rank|dist_init_addr|nccl_port|base_gpu_id|numa_node|dtype"
    r"|(admin_)?api_key|served_model_name|trust_remote_code|revision|download_dir"
    r"|load_format|mem_fraction_static|stream_interval|decode_log_interval|warmups"
    r"|skip_server_warmup|sleep_on_idle|scheduler_recv_interval|kv_events_config"
    r"|enable_(cache_report|trace|metrics_for_all_schedulers|request_time_stats_logging"
    r"|(single|two)_batch_overlap|mla_aware_eviction))"
)
# More ignored flags, whose names match no pattern above.
_ALSO_IGNORED = re.compile(
    # The API.
    r"incremental_streaming_output|stream_response_.*|batch_notify_size|tool_server"
    r"|(preferred_)?sampling_(defaults|params)|constrained_json_.*|return_(in|out)put_ids"
    r"|enable_(custom_logit_processor|http2|ssl_refresh|http_worker_reuseport)"
    r"|(http2|grpc)_.*|fastapi_root_path|file_storage_path|weight_version"
    # Images and sound, which no trace has.
    r"|(en|dis)able_multimodal|(enable_(broadcast_|prefix_)?|limit_|trust_)?mm_.*"
    r"|(allow|allowed)_.*media_.*|(media_url|asr)_.*"
    # Logs and metrics.
    r"|.*_tokens_buckets|(enable_)?(forward_pass|mfu|export)_metrics.*|uvicorn_.*"
    r"|extra_metric_labels|trace_modules|crash_dump_folder|expert_distribution_.*"
    # Kernels, and how weights are loaded and sharded.
    r"|(enable_)?linear_replayssm.*|mamba_(backend|cache_philox_rounds)"
    r"|enable_(mamba_cache_stochastic_rounding|fp32_lm_head|tf32_matmul|mscclpp|eplb)"
    r"|enable_(p2p_check|cudagraph_gc|lean_attention|w4a4_mxfp4_megamoe|flashindexer)"
    r"|enable_(attn_tp_input_scattered|tp_lm_head_all_to_all|layernorm_sp|waterfill)"
    r"|enable_((shared_experts|dense_mlp)_attn_tp|.*(mega|mono)kernel|memory_saver|.*weights_cpu_backup)"
    r"|(triton_attention|torch_compile|disable_aiter|weight_cache|tbo)_.*"
    r"|enforce_disable_flashinfer_.*|disable_attn_tp_gather|pre_warm_nccl|model_impl"
    r"|shared_experts_tp_size|init_expert_location|startup_weight_load_mode|gpu_id_step"
    r"|dcp_replicate_q_proj|disaggregation_(transfer_backend|bootstrap_port|ib_device)"
    r"|enable_prefill_delayer|prefill_delayer_.*"
    # Memory.
    r"|hicache_host_memory_fraction|language_only"
)
# Why a flag is refused, by the prefix of its name.
_REASONS = {
    ("pp_", "attn_cp", "cp_", "enable_prefill_cp", "enable_cp_"): (
        "it has no such parallelism"
    ),
    ("config",): (
        "the simulator reads one file, which `--config FILE` names on the command line"
    ),
    ("disaggregation",): (
        "the simulated decode server is only a pool that admits requests in order"
    ),
    ("disable_radix_cache",): "there would be no cache to compare",
}
_OTHER_REASON = "it may change the result, in a way that is not simulated"


class LaunchLine(NamedTuple):
    given: argparse.Namespace
    # The flags to pass to each rank's Scheduler.
    flags: list[str]
    ignored: list[str]
    # The values that are not SGLang's defaults.
    changed: dict[str, object]
    # The fields that the line sets, even if to their defaults.
    named: set[str]

    def gpus_per_replica(self, node_gpus: int) -> int:
        """A line without --tp-size stands for a whole node."""
        return self.given.tp_size if "tp_size" in self.named else node_gpus


def launch_line(
    flags: Sequence[str],
    also_read: Collection[str] = (),
    more_problems: Callable[[LaunchLine], Iterable[str]] = lambda _: (),
) -> LaunchLine:
    """Sorts flags into those that the Scheduler gets and those that are ignored.

    The caller handles the fields in `also_read` itself. Raises a single ValueError that
    lists every refused flag and everything that `more_problems` finds.
    """
    given, changed, errors, _ = parsed = parse(flags)
    problems = [f"SGLang refuses a flag: {error}" for error in errors]
    problems += bad_values(given)
    passed, ignored = [], []
    for name, value in changed.items():
        flag = f"--{name.replace('_', '-')}"
        if name in _READ or name in also_read:
            continue
        if _is_ignored(name):
            ignored.append(flag)
        elif name in SIMULATED:
            passed.append(flag if value is True else f"{flag}={value}")
        else:
            reasons = (why for start, why in _REASONS.items() if name.startswith(start))
            problems.append(
                f"Cannot simulate {flag}: {next(reasons, _OTHER_REASON)}. Drop it."
            )
    line = LaunchLine(given, passed, ignored, changed, parsed.named)
    problems += more_problems(line)
    if problems:
        raise ValueError("\n".join(problems))
    return line


def _is_ignored(name: str) -> bool:
    return bool(_IGNORED.fullmatch(name) or _ALSO_IGNORED.fullmatch(name))


def is_refused(name: str) -> bool:
    """Whether the `simulate` command refuses the flag that sets this field."""
    return not (name in _READ | SIMULATED | SIZING_FLAGS or _is_ignored(name))


def parse_flags(flags: Sequence[str]) -> argparse.Namespace:
    return launch_line(flags).given


def bad_values(given: argparse.Namespace) -> Iterator[str]:
    """Checks values that SGLang would crash on, or that we use before SGLang checks."""
    if given.log_level.upper() not in logging.getLevelNamesMapping():
        yield "--log-level must be debug, info, warning or error."
    for name in _AT_LEAST_ONE:
        if (value := getattr(given, name)) is not None and value < 1:
            yield f"--{name.replace('_', '-')} must be at least 1."
    if not (0 <= (given.hicache_ratio or 0) < math.inf and given.hicache_size >= 0):
        yield "--hicache-ratio and --hicache-size must be 0 or more."


def bad_ranks(given: argparse.Namespace, gpus: int) -> Iterator[str]:
    """Checks that the parallel layout and the load balancing method can be simulated,
    for replicas of `gpus` GPUs each."""
    if given.dp_size * given.attn_dp_size > MAX_RANKS:
        yield f"A simulation has at most {MAX_RANKS} data-parallel ranks."
    if given.tp_size > MAX_TP_SIZE:
        yield f"--tp-size must be at most {MAX_TP_SIZE:,}."
    if gpus % max(given.attn_dp_size, 1):
        yield f"--attn-dp-size must divide the {gpus} GPUs of a replica."
    if given.disaggregation_mode == "decode":
        yield (
            "Cannot simulate --disaggregation-mode decode: it prefills nothing. "
            "Simulate its prefill server, with this pool as --decode-pool-tokens."
        )
    is_prefill = given.disaggregation_mode == "prefill"
    if given.load_balance_method == "follow_bootstrap_room" and not is_prefill:
        yield "Cannot simulate follow_bootstrap_room: only a prefill server has rooms."
