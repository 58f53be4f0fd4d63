"""Installs the runtime patches to SGLang. The upstream series edits SGLang instead."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

from .. import api
from ..config import config_of
from ..extension.client_timeout import add_patience
from ..extension.host_pool_sharing import sharing_host_pools
from . import hold_time_hook, storage_hook
from .compatibility import check_seams
from .dispatch_hook import set_dispatch_policy
from .wrapping import wrap, wrap_method

if TYPE_CHECKING:
    from sglang.srt.entrypoints.http_server import ORJSONRequest, _GlobalState
    from sglang.srt.managers.data_parallel_controller import DataParallelController
    from sglang.srt.managers.io_struct import (
        AbortReq,
        GetInternalStateReq,
        GetInternalStateReqOutput,
        SetInternalStateReq,
        SetInternalStateReqOutput,
    )
    from sglang.srt.managers.load_snapshot import ZmqShmLoadSnapshotReader
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_policies.bounded_lpm import BoundedLpmAdmission
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.internal_state import (
        SchedulerInternalStateController,
    )
    from sglang.srt.managers.tokenizer_manager import TokenizerManager
    from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache, InsertResult
    from sglang.srt.mem_cache.registry import TreeCacheBuildContext
    from sglang.srt.server_args import ServerArgs

    from ..keep_alive.liveness import Liveness
    from ..radix_cache import MLARadixCache

logger = logging.getLogger(__name__)

_HTTP_SERVER = "sglang.srt.entrypoints.http_server"
_CONTROLLER = "managers.data_parallel_controller.DataParallelController"
_SCHEDULER = "managers.scheduler.Scheduler"
_MANAGER = "managers.tokenizer_manager.TokenizerManager"
_STATE = "managers.scheduler_components.internal_state.SchedulerInternalStateController"


@functools.cache
def install_hooks() -> None:
    """Patches SGLang, once in each process."""
    # Imported late, since SGLang reads its environment variables at import time.
    from sglang.srt.kv_canary.pool_patcher.api import register_pool_attacher

    from ..census.canary import MLA_POOLS, attach_mla

    wrap("mem_cache.registry.create_unified_radix_cache", _create_cache)
    wrap("mem_cache.kv_cache_builder.maybe_register_hicache_draft", _add_draft_pools)
    wrap(
        "managers.schedule_policies.bounded_lpm.BoundedLpmAdmission._should_start_batch",
        _should_start_lpm_batch,
    )
    wrap("kv_canary.radix_cache_walker.walk_radix_cache_for_canary", _walk_for_canary)
    wrap(f"{_SCHEDULER}.init_invariant_checker", _attach)
    wrap(f"{_SCHEDULER}.ingest_requests", _on_intake)
    wrap(f"{_SCHEDULER}.on_idle", _on_idle)
    wrap(f"{_SCHEDULER}._poll_timeout_aborts", _add_ticks)
    wrap(f"{_SCHEDULER}.get_init_info", _get_init_info)
    wrap(f"{_SCHEDULER}.get_output_streamer_class", _get_output_streamer_class)
    wrap(f"{_SCHEDULER}.send_abort_output", _send_abort_output)
    wrap(
        "observability.req_time_stats.SchedulerReqTimeStats.convert_to_duration",
        hold_time_hook.add_to_log,
    )
    wrap(f"{_STATE}._update_handlers", _update_handlers)
    wrap(f"{_STATE}.set_internal_state", _set_internal_state)
    wrap(f"{_STATE}.get_internal_state", _get_internal_state)
    wrap(f"{_MANAGER}.__init__", _init_front_end)
    wrap(f"{_MANAGER}._handle_abort_req", hold_time_hook.read_from_abort)
    wrap(f"{_CONTROLLER}.init_dispatcher", _attach_controller)
    wrap(f"{_CONTROLLER}.get_init_info", _get_controllers_init_info)
    storage_hook.install()
    for pool in MLA_POOLS:
        register_pool_attacher(pool, attach_mla)


def _enabled(server_args: ServerArgs) -> bool:
    """Whether the flag is on. Hooks outlive an Engine, and a later Engine in the same
    process may run without the flag."""
    return getattr(server_args, "enable_mla_aware_eviction", False)


def _create_cache(
    original: Callable[..., BasePrefixCache], ctx: TreeCacheBuildContext, **options: Any
) -> BasePrefixCache:
    if not _enabled(ctx.server_args):
        return original(ctx, **options)
    if options.get("cache_class") is not None:
        raise ValueError(
            "--enable-mla-aware-eviction conflicts with a plugin that selects the "
            f"cache class {options['cache_class']}. Drop one of the two."
        )
    if (cache_class := api.cache_class(ctx)) is None:
        return original(ctx)
    from ..host_sharing.planning import plan_host_sharing
    from .host_pool_hook import hook_host_pools, set_host_pool_sharing
    from .registration_hook import hook_registrations

    if ctx.enable_hierarchical_cache:
        hook_registrations()
    plan = plan_host_sharing(ctx, config_of(ctx.server_args).sharing_options)
    if plan.tier is not None:
        hook_host_pools()
    with sharing_host_pools(plan.tier):
        cache = original(ctx, cache_class=cache_class)
    cache.host_sharing = plan
    check_seams()
    _report_host_inserts(cache)
    if plan.tier is not None:
        set_host_pool_sharing(cache, plan.tier)
    return cache


def _add_draft_pools(
    original: Callable[..., None], *, tree_cache: BasePrefixCache, **options: Any
) -> None:
    plan = getattr(tree_cache, "host_sharing", None)
    with sharing_host_pools(plan and plan.tier):
        original(tree_cache=tree_cache, **options)


def _report_host_inserts(cache: MLARadixCache) -> None:
    """Tells the cache of prefetches from storage, which go straight to the tree."""
    insert_host = cache.tree_core.insert_host

    def reporting(*args: Any, **kwargs: Any) -> InsertResult:
        cache.on_host_inserted(result := insert_host(*args, **kwargs))
        return result

    cache.tree_core.insert_host = reporting


def _is_ours(cache: BasePrefixCache) -> bool:
    from ..radix_cache import MLARadixCache

    return isinstance(cache, MLARadixCache)


def _should_start_lpm_batch(
    original: Callable[..., bool], gate: BoundedLpmAdmission, *args: Any
) -> bool:
    """Makes bounded LPM's exact type check accept our cache."""
    from sglang.srt.managers.schedule_policies import bounded_lpm

    stock = bounded_lpm.UnifiedRadixCache
    if _is_ours(gate.tree_cache):
        bounded_lpm.UnifiedRadixCache = type(gate.tree_cache)
    try:
        return original(gate, *args)
    finally:
        bounded_lpm.UnifiedRadixCache = stock


def _walk_for_canary(
    original: Callable[..., Any], *, radix_cache: BasePrefixCache, **filters: bool
) -> Any:
    if not _is_ours(radix_cache):
        return original(radix_cache=radix_cache, **filters)
    defaults = {"unlocked_only": False, "swa_resident_only": False}
    return radix_cache.tree_core.walk_for_kv_canary(**defaults | filters)


def _attach(original: Callable[..., None], scheduler: Scheduler) -> None:
    original(scheduler)
    scheduler.mla_eviction = scheduler.weights_tag = None
    if _enabled(scheduler.server_args):
        from ..extension.weights_tag import WeightsTag
        from .admission_hook import set_admission_policy

        scheduler.set_admission_policy = MethodType(set_admission_policy, scheduler)
        scheduler.add_message_handler = MethodType(_add_message_handler, scheduler)
        scheduler.weights_tag = WeightsTag.for_scheduler(scheduler)
        scheduler.mla_eviction = api.attach(scheduler)


def _add_message_handler(
    scheduler: Scheduler, kind: type, handler: Callable[[Any], None]
) -> None:
    from sglang.srt.utils.common import TypeBasedDispatcher

    scheduler._request_dispatcher += TypeBasedDispatcher([(kind, handler)])


def _add_ticks(original: Callable[..., list], scheduler: Scheduler) -> list:
    runtime = scheduler.mla_eviction
    return original(scheduler) + ([] if runtime is None else runtime.clock.due_ticks())


def _get_init_info(original: Callable[..., dict], scheduler: Scheduler) -> dict:
    info = original(scheduler)
    if scheduler.mla_eviction is not None:
        scheduler.mla_eviction.add_to_init_info(info)
    return info


def _get_output_streamer_class(
    original: Callable[..., type], scheduler: Scheduler
) -> type:
    streamer = original(scheduler)
    if not _enabled(scheduler.server_args):
        return streamer
    return hold_time_hook.with_hold_times(streamer, scheduler.rust_server is not None)


def _send_abort_output(
    original: Callable[..., None], scheduler: Scheduler, abort: AbortReq, req: Req
) -> None:
    if scheduler.mla_eviction is not None:
        hold_time_hook.add_to_abort(scheduler, abort, req)
    original(scheduler, abort, req)


def _attach_controller(
    original: Callable[..., None], controller: DataParallelController
) -> None:
    original(controller)
    if _enabled(controller.server_args):
        from ..features.dispatcher import Dispatcher

        set_dispatch_policy(controller, Dispatcher(controller))


def _get_controllers_init_info(
    original: Callable[..., dict], controller: DataParallelController
) -> dict:
    from ..features.base import STOCK_CACHE_KEY

    info = original(controller)
    if any(STOCK_CACHE_KEY in each for each in controller._scheduler_init_infos):
        info[STOCK_CACHE_KEY] = True
    return info


def _on_intake(
    original: Callable[..., list], scheduler: Scheduler, *args: Any, **more: Any
) -> list:
    received = original(scheduler, *args, **more)
    if scheduler.mla_eviction is not None:
        scheduler.mla_eviction.on_intake()
    return received


def _on_idle(original: Callable[..., None], scheduler: Scheduler) -> None:
    if scheduler.mla_eviction is not None:
        scheduler.mla_eviction.on_idle()
    original(scheduler)


def _update_handlers(
    original: Callable[..., dict], controller: SchedulerInternalStateController
) -> dict:
    handlers = original(controller)
    if (runtime := controller.scheduler.mla_eviction) is not None:
        runtime.add_update_handlers(handlers)
    return handlers


def _set_internal_state(
    original: Callable[..., SetInternalStateReqOutput],
    controller: SchedulerInternalStateController,
    req: SetInternalStateReq,
) -> SetInternalStateReqOutput:
    from sglang.srt.managers.io_struct import SetInternalStateReqOutput
    from sglang.srt.managers.scheduler_components.internal_state import UpdateRejected

    if (runtime := controller.scheduler.mla_eviction) is not None:
        try:
            runtime.check_update(req.server_args)
        except UpdateRejected as rejection:
            logger.warning("%s", rejection)
            return SetInternalStateReqOutput(updated=False)
    return original(controller, req)


def _get_internal_state(
    original: Callable[..., GetInternalStateReqOutput],
    controller: SchedulerInternalStateController,
    req: GetInternalStateReq,
) -> GetInternalStateReqOutput:
    output = original(controller, req)
    if (runtime := controller.scheduler.mla_eviction) is not None:
        runtime.add_to_state(output.internal_state)
    return output


def _init_front_end(
    original: Callable[..., None], manager: TokenizerManager, *args: Any, **more: Any
) -> None:
    from sglang.srt.managers.load_snapshot import ZmqShmLoadSnapshotReader

    original(manager, *args, **more)
    if not _enabled(manager.server_args):
        return
    wrap_method(manager, "update_request_meta_info", hold_time_hook.read_from_output)
    if isinstance(reader := manager.load_snapshot_reader, ZmqShmLoadSnapshotReader):
        poll = functools.partial(_poll_loads, reader)
        wrap_method(manager, "_create_tokenized_object", poll)
    # An Engine has no HTTP server, and should not import one for us.
    if _HTTP_SERVER in sys.modules:
        _hook_http_server()


@functools.cache
def _hook_http_server() -> None:
    check_seams()
    wrap("entrypoints.http_server.set_global_state", _init_http_server)


def _init_http_server(original: Callable[..., None], state: _GlobalState) -> None:
    """Runs after the schedulers have reported which cache they built."""
    from ..features.base import STOCK_CACHE_KEY
    from ..keep_alive.liveness import Liveness
    from ..keep_alive.middleware import add_keep_alives

    original(state)
    if not _enabled((manager := state.tokenizer_manager).server_args):
        return
    interval_s = api.keep_alive_interval_s(manager.server_args, state.scheduler_info)
    if interval_s is not None:
        http_server = sys.modules[_HTTP_SERVER]
        liveness = Liveness(manager, http_server.HEALTH_CHECK_TIMEOUT)
        add_keep_alives(http_server.app, interval_s, liveness)
        wrap_method(manager, "_create_tokenized_object", _add_patience)
        note = functools.partial(_note_dispatch, liveness)
        wrap_method(manager, "_dispatch_to_scheduler", note)
    has_our_cache = STOCK_CACHE_KEY not in state.scheduler_info
    if manager.elastic_worker_count > 1 and (
        has_our_cache or config_of(manager.server_args).placement
    ):
        wrap("entrypoints.http_server.ORJSONRequest.json", _read_routers_rank)


def _note_dispatch(
    liveness: Liveness, original: Callable[..., Any], message: object
) -> Any:
    liveness.on_dispatch(message)
    return original(message)


def _poll_loads(
    reader: ZmqShmLoadSnapshotReader,
    original: Callable[..., Any],
    *args: Any,
    **more: Any,
) -> Any:
    """Polls the load reports before each request. Across machines, the controller sees
    only the reports that this process has read."""
    reader.poll()
    return original(*args, **more)


def _add_patience(original: Callable[..., Any], *args: Any, **more: Any) -> Any:
    add_patience(request := original(*args, **more))
    return request


async def _read_routers_rank(
    original: Callable[..., Any], request: ORJSONRequest
) -> Any:
    """Renames `data_parallel_rank`, which SGLang's routers send and 1.0.1 ignores."""
    body = await original(request)
    if isinstance(body, dict) and "data_parallel_rank" in body:
        rank = body.pop("data_parallel_rank")
        if rank is not None and body.get("routed_dp_rank") is None:
            _check_routers_rank(rank)
            body["routed_dp_rank"] = rank
    return body


def _check_routers_rank(rank: object) -> None:
    """Rejects a rank that is out of range. SGLang's own error would name
    `routed_dp_rank`, a field that the client did not send."""
    from fastapi import HTTPException

    manager = sys.modules[_HTTP_SERVER].get_global_state().tokenizer_manager
    if rank not in range(ranks := manager.elastic_worker_count):
        message = f"data_parallel_rank={rank!r} out of range [0, {ranks})"
        raise HTTPException(400, message)
