"""The parts of SGLang that we override, hook or call, and that it may change at will.

Each name is under `sglang.srt`. It has its parameters, or None if only its presence is
checked.
"""

from __future__ import annotations

import dis
import inspect
import pkgutil
from collections.abc import Mapping

# SGLang loads these only in some processes, and the first only where it can be built.
RUST_ADAPTER = "mem_cache.rust_tree_core.adapter"
OPTIONAL_MODULES = (RUST_ADAPTER, "entrypoints.engine", "entrypoints.http_server")

_CACHE = "mem_cache.unified_radix_cache.UnifiedRadixCache"
_RUST_CORE = f"{RUST_ADAPTER}.RustUnifiedTreeCore"
_PYTHON_CORE = "mem_cache.unified_cache.unified_tree_core.UnifiedTreeCore"
_CONTROLLER = "managers.data_parallel_controller.DataParallelController"
_SCHEDULER = "managers.scheduler.Scheduler"
_PARTS = "managers.scheduler_components"
_MANAGER = "managers.tokenizer_manager.TokenizerManager"
_STREAMER = f"{_PARTS}.output_streamer.SchedulerOutputStreamer"
_CHECKER = f"{_PARTS}.invariant_checker.SchedulerInvariantChecker"
_STATE = f"{_PARTS}.internal_state.SchedulerInternalStateController"
_LPM = "managers.schedule_policies.bounded_lpm"
_PLANNER = "managers.schedule_policies.planner.SchedulePlanner"
_CANARY = "kv_canary.pool_patcher"
_COLLECTOR = "observability.metrics_collector.SchedulerMetricsCollector"
_HOST = "mem_cache.pool_host"
_ASSEMBLER = "mem_cache.hybrid_cache.hybrid_pool_assembler"
_HICACHE = "mem_cache.hybrid_cache.hybrid_cache_controller.HybridCacheController"
WEIGHT_UPDATER = f"{_PARTS}.weight_updater.SchedulerWeightUpdaterManager"
# Its methods that can change the weights.
WEIGHT_UPDATES = (
    *(f"update_weights_from_{way}" for way in ("disk", "distributed", "tensor", "ipc")),
    *("begin_weight_update", "plugin_weight_update", "end_weight_update"),
)
_CORE_METHODS = {
    "collect_path_info": "end_node_ids",
    "match_prefix": "params",
    "match_full_device_prefix": "key",
    "full_evictable_size": "",
    "component_evictable_size": "component_type",
    "inc_full_pin": "node_id",
    "dec_full_pin": "node_id",
    "get_parent_node_id": "node_id",
    "is_root": "node_id",
    "is_full_device_evicted": "node_id",
    "insert_host": "node_id key host_value hash_value rotation_base",
    "walk_for_kv_canary": "unlocked_only swa_resident_only",
}
# By class or module, the attributes and methods that we use and need no signature of.
ATTRIBUTES = {
    _SCHEDULER: "_request_dispatcher chunked_prefill_size chunked_req "
    "enable_priority_scheduling forward_ct get_num_allocatable_reqs invariant_checker "
    "enable_hierarchical_cache flush_cache gracefully_exit tp_worker "
    "weight_updater ipc_channels pause_state request_lists rust_server "
    "max_queued_requests max_running_requests metrics_collector "
    "metrics_collector_context model_config prefill_admission_no_token prefill_delayer "
    "prefill_launched_reqs processed_tokens_counter running_reqs "
    "schedule_low_priority_values_first schedule_planner server_args "
    "token_to_kv_pool_allocator tree_cache truncation_align_size waiting_queue",
    _CONTROLLER: "_request_dispatcher _scheduler_init_infos dispatching "
    "load_snapshot_reader max_total_num_tokens server_args workers",
    _PLANNER: "bounded_lpm_active on_bounded_lpm_state_change ranker",
    _COLLECTOR: "_counter_cls _gauge_cls _histogram_cls labels",
    f"{_PARTS}.prefill_admission.PrefillAdder": "memory_budget page_size "
    "prefill_delayer_single_pass prefill_max_requests rem_chunk_tokens "
    "rem_total_tokens running_batch waiting_queue_len",
    "managers.prefill_delayer.PrefillDelayer": "_coalesce_params",
    "managers.prefill_delayer.PrefillDelayerSinglePassExecutor": "_waiting_queue_len",
    "managers.req.Req": "beam_group bidir_prefix_len kv_rotation_base session_id "
    "cache_request_handle extra_key skip_radix_cache_insert "
    "storage_prefetch_last_match_len "
    "cached_tokens cached_tokens_host finished_reason http_worker_ipc stream "
    "cached_tokens_storage finished full_untruncated_fill_ids kv kv_hints last_node "
    "lock num_matched_prefix_tokens origin_input_ids output_ids owner_list prefix_len "
    "priority retracted_stain rid sampling_params seqlen session time_stats",
    "managers.io_struct.TokenizedGenerateReqInput": "cache_salt extra_key input_ids "
    "mm_inputs "
    "custom_logit_processor lora_id routed_dp_rank sampling_params session_params",
    "managers.schedule_batch.ScheduleBatch": "batch_is_full decoding_reqs extend_lens "
    "extend_num_tokens forward_iter forward_mode global_num_tokens is_extend_in_batch "
    "launch_ts prefix_lens reqs",
    _MANAGER: "_create_tokenized_object "
    "_result_dispatcher elastic_worker_count is_pause last_receive_tstamp "
    "load_snapshot_reader model_update_lock rid_to_state server_args",
    "managers.tokenizer_manager.ReqState": "finished out_list",
    "managers.io_struct.AbortReq": "finished_reason",
    _STREAMER: "has_additional_customized_info is_generation",
    "managers.io_struct": "ContinueGenerationReqInput HealthCheckOutput "
    "tokenized_requests",
    f"{_PARTS}.ipc_channels.SchedulerIpcChannels": "send_to_tokenizer",
    f"{_PARTS}.pause_state.PauseState": "paused",
    "utils.aio_rwlock.RWLock": "_waiting_writers _writer_active",
    _HICACHE: "ack_load_queue ack_write_queue l2_transfer_engine load_queue "
    "mem_pool_host write_policy write_queue "
    "prefetch_rate_limited storage_backend storage_backend_type write_storage",
    _CACHE: "_all_reduce check_hicache_events check_prefetch_progress "
    "has_ongoing_prefetch ongoing_backup ongoing_prefetch ongoing_write_through "
    "prefetch_from_storage prefetch_stop_policy release_host_resources",
    WEIGHT_UPDATER: "_session scheduler",
    "managers.req.ReqKvInfo": "holds_kv retraction_backup",
    "managers.tokenizer_manager": "_SCHEDULER_EXIT_TIMEOUT_SECS",
    "mem_cache.hicache_storage.HiCacheFile": "_evictor _get_component_keys file_path",
    f"{_HOST}.base.HostKVCache": "logical_page_size num_release_slots page_num "
    "page_size pool_label release_slots size",
    f"{_HOST}.mla.MLATokenToKVPoolHost": "get_hybrid_pool_buffer",
    f"{_HOST}.group.HostPoolGroup": "anchor_entry available_size entries get_pool "
    "logical_size",
    f"{_HOST}.base": "_host_memory_budget ranks_per_host",
    "mem_cache.host_memory": "host_memory_headroom_bytes",
    "managers.load_snapshot.LoadSnapshot": "dp_rank timestamp max_running_requests "
    "max_total_num_tokens num_running_reqs num_total_tokens num_waiting_reqs "
    "num_waiting_uncached_tokens total_prefill_busy_us total_prefill_steps "
    "total_prefill_uncached_tokens",
    "managers.load_snapshot.ZmqShmLoadSnapshotReader": "poll",
    f"{_HOST}.common": "ALLOC_MEMORY_FUNCS _CUDA_HOST_REGISTERED_RANGES_ATTR "
    "_cuda_host_unregister device_uses_allocator",
    f"{_HOST}.dsa": "DSAIndexerPoolHost",
    f"{_HOST}.mla": "MLATokenToKVPoolHost",
    "mem_cache.memory_pool_host": "DeepSeekV4PagedHostPool DeepSeekV4StateHostPool",
    "mem_cache.storage.mmap.mmap_allocator": "HUGEPAGE_MODE_OFF HUGEPAGE_MODE_REQUIRED "
    "_track_hugepage_tensor hugepage_mode hugepage_size_requested",
    "mem_cache.allocator.base.BaseTokenToKVPoolAllocator": "get_kvcache "
    "has_window_pool owner_available_size pools_share_memory size size_full state",
    "mem_cache.kv.alloc.chain.ChainAllocator": "estimated_state_slots_available "
    "full_attn_allocator",
    "mem_cache.kv.routed_cache.RoutedKVCache": "_owner_view _windows",
    "mem_cache.prefill_budget.PrefillBudget": "prices_by_demand",
    "mem_cache.unified_cache.components.base.TreeComponent": "_session_leaves",
    _CHECKER: "tree_cache",
    _STATE: "scheduler",
    _RUST_CORE: "is_eagle is_write_back",
    _PYTHON_CORE: "is_eagle is_write_back",
}

# These can be looked up before SGLang has set up its environment.
ARGUMENT_SEAMS: dict[str, str | None] = {
    "arg_groups.arg_utils.A": None,
    "arg_groups.arg_utils.NS": None,
    "server_args.reject_removed_kwargs": "server_args_class kwargs",
    "server_args.ServerArgs.add_cli_args": "parser",
    "server_args.ServerArgs.from_cli_args": "args",
    "server_args.ServerArgs.resolve_once": "",
    "plugins.hook_registry.HookRegistry._apply_target": "target hooks",
}
SEAMS: dict[str, str | None] = {
    **ARGUMENT_SEAMS,
    **{f"{c}.{name}": None for c in ATTRIBUTES for name in ATTRIBUTES[c].split()},
    "entrypoints.engine.Engine.server_args_class": None,
    "configs.model_config.get_dsa_index_kpool": "config",
    "mem_cache.registry.create_unified_radix_cache": "ctx cache_class",
    f"{_CACHE}.reset": "",
    f"{_CACHE}.insert": "params",
    f"{_CACHE}._match_tree": "params",
    f"{_CACHE}._apply_cache_actions": "actions",
    f"{_CACHE}.touch_prefix": "key",
    f"{_CACHE}.checkpoint_into_tree": "req up_to kwargs",
    f"{_CACHE}.claim_kv_row": "req",
    f"{_CACHE}.release_radix_session": "session_id",
    f"{_CACHE}._commit_load_back": "node_id device_indices kv_xfer comp_xfers",
    f"{_CACHE}._evict_device_walk": "ct walk_quota request_cnt tracker target_reached "
    "demand satisfied",
    f"{_CACHE}._evict_device_next_node": "component_type tracker",
    f"{_CACHE}._evict_device_leaf": "node_id tracker",
    f"{_CACHE}._drain_device_frees": "device_frees",
    f"{_CACHE}.path_device_indices": "node",
    f"{_CACHE}.lock": "node_id skip_lock_components",
    f"{_CACHE}.unlock": "lock",
    f"{_CACHE}._demote": "node_id tracker",
    f"{_CACHE}._demote_backed_up": "node_ids tracker",
    f"{_CACHE}._drain_host_frees": "host_frees",
    f"{_CACHE}._drop_subtree_no_host": "node_id tracker",
    f"{_CACHE}.init_hicache": "server_args params",
    f"{_CACHE}.attach_storage_backend": None,
    f"{_CACHE}.detach_storage_backend": "",
    f"{_CACHE}.load_back": "node_id mem_quota req",
    f"{_CACHE}.evict_host": "num_tokens component_type",
    f"{_CACHE}.inc_host_lock_ref": "node_id",
    f"{_CACHE}.dec_host_lock_ref": "node_id params",
    f"{_CACHE}.all_values_flatten": "",
    f"{_CACHE}.session_records": "",
    f"{_CACHE}.transfers_in_flight": "",
    **{
        f"{core}.{method}": parameters
        for core in (_RUST_CORE, _PYTHON_CORE)
        for method, parameters in _CORE_METHODS.items()
    },
    # Sessions run on the Python core.
    f"{_PYTHON_CORE}.node_by_id": "node_id",
    "mem_cache.unified_cache.components.base.TreeComponent.session_ref": "node",
    f"{_SCHEDULER}.init_invariant_checker": "",
    f"{_SCHEDULER}.ingest_requests": "stop_at_pause",
    f"{_SCHEDULER}.on_idle": "",
    f"{_SCHEDULER}.get_init_info": "",
    f"{_CONTROLLER}.init_dispatcher": "",
    f"{_CONTROLLER}.get_init_info": "",
    f"{_CONTROLLER}.send_control_message": "obj",
    f"{_CONTROLLER}.send_to_all_workers": "obj",
    f"{_CONTROLLER}._routable_workers": "",
    f"{_CONTROLLER}._send_to_worker": "slot obj",
    f"{_SCHEDULER}.get_admission_cap": "",
    f"{_SCHEDULER}.get_prefill_adder_class": "",
    f"{_SCHEDULER}._get_new_batch_prefill_raw": "prefill_delayer_single_pass "
    "running_batch",
    f"{_SCHEDULER}._coalesce_pending_tokens": "",
    f"{_SCHEDULER}._abort_on_queued_limit": "recv_req",
    f"{_SCHEDULER}._abort_unavailable": "req message",
    f"{_SCHEDULER}._poll_timeout_aborts": "",
    f"{_SCHEDULER}.get_output_streamer_class": "",
    f"{_SCHEDULER}.send_abort_output": "abort_req req",
    f"{_STREAMER}.build_request_stats": "req",
    f"{_STREAMER}.get_request_stats": "req completion_tokens",
    f"{_STREAMER}.should_build_additional_customized_info": "",
    f"{_STREAMER}.build_additional_customized_info": "reqs",
    "observability.req_time_stats.SchedulerReqTimeStats.convert_to_duration": "",
    f"{_MANAGER}.__init__": "server_args port_args",
    f"{_MANAGER}._handle_abort_req": "recv_obj",
    f"{_MANAGER}.update_request_meta_info": "meta_info state customized_info index "
    "finish_reason",
    "entrypoints.http_server.ORJSONRequest.json": "",
    "entrypoints.http_server.app": None,
    "entrypoints.http_server.HEALTH_CHECK_TIMEOUT": None,
    "entrypoints.http_server.get_global_state": "",
    "entrypoints.http_server.set_global_state": "global_state",
    f"{_MANAGER}._dispatch_to_scheduler": "obj",
    f"{_CHECKER}.register": "check",
    f"{_CHECKER}._requests_owning_rows": "",
    f"{_PARTS}.internal_state._UpdateHandler": "validate apply accepts_none",
    f"{_PARTS}.internal_state.UpdateRejected": None,
    f"{_STATE}._update_handlers": "",
    f"{_STATE}.get_internal_state": "recv_req",
    f"{_STATE}.set_internal_state": "recv_req",
    f"{_LPM}.UnifiedRadixCache": None,
    f"{_LPM}.BoundedLpmAdmission._should_start_batch": "waiting_queue",
    f"{_PLANNER}.calc_priority": "waiting running_reqs processed_tokens "
    "bootstrap_queue",
    f"{_PLANNER}.chunked_req_limit": "chunked_req waiting_queue budget page_size "
    "processed_tokens",
    f"{_PLANNER}.admission_candidates": "waiting",
    f"{_PLANNER}.allows_admission": "req",
    f"{_PLANNER}.mark_admission_skipped": "req",
    f"{_PLANNER}.retire_waiting_members": "reqs",
    f"{_PLANNER}.poll_storage_prefetches": "waiting_queue",
    f"{_PLANNER}.waiting_queue_prefix_matched": "waiting_queue",
    f"{_PARTS}.prefill_admission.CLIP_MAX_NEW_TOKENS": None,
    f"{_PARTS}.request_list.IndexedReqList.set_on_leave": "callback",
    f"{_PARTS}.request_list.IndexedReqList._leave": "reqs",
    f"{_PARTS}.request_list.IndexedReqList.reorder": "items",
    "beam_search.beam_group.BeamGroup.extra_uncached_tokens": "",
    "beam_search.beam_group.BeamGroup.num_member_rows": None,
    "beam_search.fork.StagedOrphans.old_mapping": None,
    f"{_CANARY}.api.register_pool_attacher": "pool_class attacher",
    "kv_canary.radix_cache_walker.walk_radix_cache_for_canary": "radix_cache "
    "unlocked_only swa_resident_only",
    f"{_HOST}.common._cuda_host_register": None,
    f"{_HOST}.common.alloc_with_host_register": "dims dtype device pin_memory "
    "allocator registration_granularity_bytes",
    "layers.ple_host_table._clear_cuda_last_error": "",
    f"{_HOST}.base.sync_fixed_hicache_size": "size host_size",
    "managers.cache_controller.HiCacheController.__init__": None,
    f"{_HOST}.base.HostKVCache._allocate_host_buffer": "",
    f"{_HOST}.base.HostKVCache._merge_release_slots": "",
    f"{_HOST}.base.HostKVCache.backup_from_device_all_layer_physical": "device_pool "
    "host_indices device_indices io_backend",
    f"{_HOST}.base.HostKVCache.load_to_device_per_layer_physical": "device_pool "
    "host_indices device_indices layer_id io_backend is_draft",
    "mem_cache.memory_pool_host.LogicalHostPool._merge_release_slots": "",
    f"{_ASSEMBLER}._deepseek_v4_num_host_pages": "params kvcache page_size "
    "swa_page_size c128_attn_allocator",
    "mem_cache.kv_cache_builder.maybe_register_hicache_draft": "tree_cache draft_plan",
    "mem_cache.hicache_auto_size._draft_bytes": "target draft",
    f"{_ASSEMBLER}._split_hicache_size": "hicache_size kv_pools",
    f"{_HOST}.mamba.MambaPoolHost.__init__": "buffer_info host_to_device_ratio "
    "host_size device_capacity pin_memory device allocator_type layout "
    "mtp_draft_buffer_infos",
    "mem_cache.memory_pool.MambaPool.get_device_pool_infos": "",
    "mem_cache.unified_cache.cache_action.MambaEvictExcessPathStates": None,
    f"{_CACHE}.on_release": "req checkpointed",
    "arg_groups.overrides.declare_resolution": None,
    "arg_groups.model_override_base.model_config_of": "server_args",
    "mem_cache.l2_transfer.L2TransferEngine.submit_device_to_host": "transfers "
    "after_stream",
    f"{_HICACHE}.start_writing": "",
    f"{_HICACHE}.start_loading": "",
    f"{_HICACHE}.attach_storage_backend": None,
    f"{_HICACHE}.allocate_storage_hit": None,
    f"{_HICACHE}._page_transfer_kv_batch": "operation batch_hashes batch_host_indices "
    "extra_info kv_derived_transfers",
    f"{_CACHE}.backup_node_for_write_back": "node_id",
    f"{_CACHE}._drain_storage_control_queues_impl": "n_storage_hit n_ack_prefetch "
    "n_backup n_release extra_release_counts log_metrics",
    f"{_CACHE}.write_backup_storage": "node_id",
    f"{_CACHE}.writing_check": "write_back finish_count",
    f"{_SCHEDULER}.attach_hicache_storage_wrapped": "recv_req",
    f"{_SCHEDULER}._maybe_namespace_elastic_radix_cache": "req",
    f"{_SCHEDULER}._prefetch_kvcache": "req storage_hit_end",
    **{f"{WEIGHT_UPDATER}.{method}": "recv_req" for method in WEIGHT_UPDATES},
    "distributed.communication_op.control_request_all_gather_object": "obj",
    f"{_CACHE}._alloc_prefetch_aux_staging": "info hit_tokens",
    "utils.numa_utils._query_numa_node_for_gpu": "device_id",
}


def moved_seams(seams: Mapping[str, str | None] = SEAMS) -> list[str]:
    """The names that the installed SGLang lacks, or gives other parameters."""
    return [name for name, wanted in seams.items() if not _is_in_place(name, wanted)]


def seams_in(optional_module: str | None) -> dict[str, str | None]:
    """Those of one of OPTIONAL_MODULES, or with None those of all other modules."""

    def module_of(name: str) -> str | None:
        return next((m for m in OPTIONAL_MODULES if name.startswith(f"{m}.")), None)

    return {name: SEAMS[name] for name in SEAMS if module_of(name) == optional_module}


def _is_in_place(name: str, parameters: str | None) -> bool:
    path, _, last = f"sglang.srt.{name}".rpartition(".")
    try:
        owner = pkgutil.resolve_name(path)
        if parameters is None:
            return hasattr(owner, last) or _instances_have(owner, last)
        found = inspect.signature(getattr(owner, last)).parameters
    except (AttributeError, ImportError, TypeError):
        return False
    # Another plugin's wrapper, which hides the signature.
    if all(each.kind.name.startswith("VAR_") for each in found.values()) and found:
        return True
    return [word for word in found if word != "self"] == parameters.split()


def _instances_have(owner: object, attribute: str) -> bool:
    """Whether a class declares the attribute, or one of its methods assigns it."""
    for base in getattr(owner, "__mro__", ()):
        if attribute in inspect.get_annotations(base):
            return True
        for method in filter(inspect.isfunction, vars(base).values()):
            code = inspect.unwrap(method).__code__
            if attribute in code.co_names and any(
                step.opname == "STORE_ATTR" and step.argval == attribute
                for step in dis.get_instructions(code)
            ):
                return True
    return False
