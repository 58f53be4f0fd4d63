"""What only the simulator replaces or calls in SGLang, in plugin/seams.py's form."""

from __future__ import annotations

from ...plugin.compatibility import SUPPORTED_SGLANG
from ...plugin.seams import moved_seams

_SCHEDULER = "managers.scheduler.Scheduler"
_PLANNER = "managers.schedule_policies.planner"
_PARTS = "managers.scheduler_components"
_SIZER = "mem_cache.kv_cache_configurator.KVCacheConfigurator"
_BOOTSTRAP = "disaggregation.prefill.PrefillBootstrapQueue"
_DSPARK = "speculative.dspark_components.dspark_config"

SIMULATOR_SEAMS: dict[str, str | None] = {
    # Replaced.
    "platforms._current_platform": None,
    "distributed.bootstrap._bind_threads_if_cpu": "device",
    "distributed.bootstrap._init_cpu_threads_env": "local_omp_cpuid dist_init_method",
    "mem_cache.pool_host.base.HICACHE_HOST_MEMORY_RESERVE_BYTES": None,
    "mem_cache.pool_host.common._cuda_host_register": None,
    "mem_cache.pool_host.rocm_budget.mamba_host_ratio": "hicache_ratio",
    "mem_cache.allocator.paged.alloc_extend_naive": "prefix_lens seq_lens last_loc "
    "free_pages out_indices page_size device",
    "mem_cache.kv_cache_configurator.KVCacheConfigurator._profile_available_bytes": (
        "pre_model_load_memory"
    ),
    "mem_cache.kv_cache_builder.create_tree_cache": "ctx",
    "mem_cache.unified_radix_cache.UnifiedRadixCache.init_load_back": "params",
    "managers.cache_controller.HiCacheController.move_indices": "host_indices "
    "device_indices",
    "managers.cache_controller.HiCacheController._start_storage_worker_threads": "",
    "managers.cache_controller.HiCacheController.dead_storage_workers": "",
    "mem_cache.radix_cache.RadixKey.page_aligned": "page_size",
    "environ.envs.SGLANG_EXTERNAL_MODEL_PACKAGE": None,
    "managers.tp_worker.TpModelWorker.forward_batch_generation": None,
    "sampling.sampling_params_pool.SamplingParamsPool.admit": "reqs",
    f"{_SCHEDULER}._set_sampling_launch_state": "batch",
    f"{_SCHEDULER}._add_request_to_queue": "req is_retracted",
    f"{_BOOTSTRAP}.create_sender": "req num_kv_heads",
    f"{_BOOTSTRAP}.add": "req num_kv_heads",
    f"{_SCHEDULER}.init_ipc_channels": "port_args",
    f"{_SCHEDULER}.init_request_receiver": "",
    f"{_SCHEDULER}.init_schedule_planner": "",
    f"{_PARTS}.output_sender.SenderWrapper.send_output": "output recv_obj",
    f"{_PARTS}.request_receiver.SchedulerRequestReceiver.recv_requests": "local_reqs",
    f"{_PARTS}.request_receiver.SchedulerRequestReceiver.has_pending": "",
    f"{_PARTS}.request_receiver.SchedulerRequestReceiver.wait_for_progress": "",
    # controller.py sets what the constructor would have.
    "managers.data_parallel_controller.DataParallelController": None,
    "managers.data_parallel_controller.DPBudget": "num_dp_ranks",
    "mem_cache.kv_cache_configurator.get_available_gpu_memory": None,
    "arg_groups.model_overrides.kimi_k3._require_kimi_k3_cutedsl_dcp_support": "",
    f"{_SIZER}._apply_token_constraints": "token_capacity",
    # Called.
    "managers.cache_controller.PrefetchAck": "rid operation completed_tokens pool_hits "
    "completed_req",
    "mem_cache.utils.get_storage_hash_str": "key prior_hash page_size",
    f"{_SIZER}.config_from_budget": "budget_bytes cap_tokens",
    f"{_SIZER}.resolve_max_num_reqs": "token_capacity",
    f"{_SCHEDULER}.publish_load_snapshot": "force",
    "mem_cache.kv_cache_configurator.KVCacheConfigurator._build_token_to_kv_pool": None,
    "mem_cache.kv_cache_configurator._PoolSizes": None,
    _SCHEDULER: "server_args port_args",
    f"{_SCHEDULER}.run_event_loop": "",
    f"{_PARTS}.ipc_channels.SchedulerIpcChannels": "recv_from_tokenizer "
    "send_to_tokenizer send_to_detokenizer send_metrics_from_scheduler",
    "utils.server_args_config_parser.ConfigArgumentMerger.merge_config_with_args": (
        "cli_args"
    ),
    "utils.server_args_config_parser.ConfigArgumentMerger._convert_config_to_args": (
        "config"
    ),
    "speculative.dflash_utils.parse_dflash_draft_config": "draft_hf_config",
    f"{_DSPARK}.parse_dspark_draft_config": "draft_hf_config",
    f"{_DSPARK}.checkpoint_bundles_dspark_draft": "hf_config",
    "mem_cache.common.evict_from_tree_cache": "tree_cache num_tokens",
    "managers.req.ReqKvInfo.allocate_decode": "num_tokens",
    # fast_forward.py does what these would have done in the passes that it skips.
    f"{_SCHEDULER}._on_step_launch": "batch",
    f"{_SCHEDULER}._should_defer_prefill": "running_batch",
    f"{_PARTS}.new_token_ratio_tracker.NewTokenRatioTracker": "init min decay current",
    "managers.schedule_batch.ScheduleBatch.prepare_for_decode": "",
    f"{_SCHEDULER}._prefill_decode_interval_remaining": None,
    f"{_PLANNER}.SchedulePlanner._waiting_prefix_refresh_calls": None,
    f"{_PLANNER}.WAITING_PREFIX_REFRESH_INTERVAL": None,
}


def check_simulator_seams() -> None:
    if moved := moved_seams(SIMULATOR_SEAMS):
        raise ValueError(
            f"Cannot simulate this SGLang, which has moved or changed "
            f"{', '.join(moved)}. Install sglang=={SUPPORTED_SGLANG}."
        )
