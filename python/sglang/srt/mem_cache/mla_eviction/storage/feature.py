"""The weights tag and the drain, as a feature of a running server."""

from __future__ import annotations

import logging
import secrets
from typing import TYPE_CHECKING

import torch.distributed as dist

from sglang.srt.disaggregation.utils import decode_offloads_kvcache
from sglang.srt.environ import envs
from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_parallel

from .. import events
from ..feature import Feature, State
from .checkpoint import Checkpoint, identify
from .claim import is_claimed_by_other, write_claim
from .drain import Drain
from .weights_tag import WeightsTag

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req

    from ..runtime import Runtime

logger = logging.getLogger(__name__)


class Storage(Feature):
    """It is on while the server has a storage backend, with our cache or with stock's.
    It has no switch and never falls back, since outputs depend on the tag."""

    name = "storage"

    def __init__(self, runtime: Runtime):
        self._runtime, self._scheduler = runtime, runtime.scheduler
        self._cache = cache = runtime.cache
        super().__init__(self._has_storage())
        self._weights: WeightsTag | None = None
        # Whether the cache has KV of tagged weights under untagged keys.
        self._has_untagged_kv = False
        self._claims, self._owner = False, None
        self._tokens_since_claim = 0
        self._drain: Drain | None = None
        self._in_update_session = False
        if not (self._has_storage() or self._scheduler.enable_hierarchical_cache):
            return
        launch, tag, seed = self._agree_on_launch_weights()
        self._weights = WeightsTag(self._scheduler, launch, tag, seed)
        self._claims = launch is not None and self._can_claim()
        self._owner = launch.content if launch and not tag else None
        self._renew_claim()
        if cache is not None:
            handlers: events.Handlers = {
                events.CapacityChanged: lambda _: self.switch(self._has_storage()),
                events.RequestAdmitted: self._on_admitted,
                events.Closing: self._on_closing,
            }
            cache.events.subscribe(handlers, events.reraise)

    def _has_storage(self) -> bool:
        tree = self._scheduler.tree_cache
        return bool(
            getattr(tree, "enable_storage", False)
            or getattr(tree, "linker", None)
            or decode_offloads_kvcache()
        )

    # ---- The weights tag ----

    def _agree_on_launch_weights(self) -> tuple[Checkpoint | None, str, str]:
        world = get_parallel().world_group
        values = [self._read_launch_weights() if world.is_first_rank else None]
        dist.broadcast_object_list(values, world.first_rank, world.cpu_group)
        assert values[0] is not None
        return values[0]

    def _read_launch_weights(self) -> tuple[Checkpoint | None, str, str]:
        runner, launch, tag = self._scheduler.tp_worker.model_runner, None, ""
        if runner.load_config.load_format != "dummy":
            config = runner.model_config
            launch = identify(config.model_path, config.revision)
        if launch is not None and self._can_claim():
            controller = self._scheduler.tree_cache.cache_controller
            if is_claimed_by_other(controller, launch.content):
                tag = launch.content
                logger.info(
                    "The store has pages of other weights under this model's name. "
                    "This server keeps its own apart, under the tag %s.",
                    tag,
                )
        return launch, tag, secrets.token_hex(16)

    def _can_claim(self) -> bool:
        return self._cache is not None and self._cache.has_storage_below_host

    def _renew_claim(self) -> None:
        self._tokens_since_claim = 0
        if self._claims:
            write_claim(self._scheduler.tree_cache.cache_controller, self._owner)

    def _on_admitted(self, event: events.RequestAdmitted) -> None:
        assert self._cache is not None
        request = event.request
        self._tokens_since_claim += len(request.prompt) - request.hit_tokens
        if self._tokens_since_claim >= self._cache.pool_tokens:
            self._renew_claim()

    def on_request(self, req: Req) -> None:
        if self._weights is None:
            return
        # Nothing tells us when stock's cache attaches a backend.
        if self.is_on or self._cache is None:
            self._weights.apply(req)
        else:
            self._has_untagged_kv |= bool(self._weights.tag)

    def on_weights_update(self, request: io_struct.BaseReq, succeeded: bool) -> None:
        from_disk = isinstance(request, io_struct.UpdateWeightFromDiskReqInput)
        from_ipc = isinstance(request, io_struct.UpdateWeightsFromIPCReqInput)
        # SGLang refuses the other kinds outside a session. Within one, a trainer may
        # also write the weights directly, so its start and its end count as updates.
        was_in_session = self._in_update_session
        self._in_update_session = self._scheduler.weight_updater._session is not None
        if not (from_disk or from_ipc or was_in_session or self._in_update_session):
            return
        weights = self._weights
        if weights is None or not weights.after_update(from_disk, succeeded):
            return
        if self.is_on or self._cache is None:
            weights.apply_to_live_requests()
        else:
            self._has_untagged_kv = True

    def start(self) -> None:
        # SGLang attaches a backend only while it is idle, so the flush succeeds.
        if self._has_untagged_kv:
            self._has_untagged_kv = not self._scheduler.flush_cache(empty_cache=False)

    def stop(self) -> None:
        # The next backend may be another store.
        self._claims = False

    def add_to_state(self, state: State) -> None:
        super().add_to_state(state)
        state["mla_eviction"]["weights_tag"] = self._weights and self._weights.tag

    # ---- The drain ----

    def on_intake(self) -> None:
        # A pipeline's event loop goes on after a shutdown request, until it is killed.
        if self._scheduler.gracefully_exit and get_parallel().pp_size > 1:
            self._drain = self._drain or self._start_drain()
            if self._drain is not None:
                self._drain.step()

    def _on_closing(self, _: events.Closing) -> None:
        if (drain := self._start_drain()) is None:
            return
        # Each node has its own environment, so this too goes through the ranks' vote.
        is_forced = envs.SGLANG_FORCE_SHUTDOWN.get()
        try:
            drain.run(0 if is_forced else self._runtime.config.drain_limit_s)
        except Exception:
            # SGLang has yet to release the pinned memory.
            logger.exception("The drain to storage failed.")

    def _start_drain(self) -> Drain | None:
        cache = self._cache
        if cache is None or not (
            cache.has_storage_below_host and cache.config.drain_limit_s
        ):
            return None
        self._renew_claim()
        return Drain(cache, self._runtime.is_first_rank)
