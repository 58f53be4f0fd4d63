"""The claim on the store and the drain, as a feature of a running server."""

from __future__ import annotations

import logging

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel

from .. import events
from ..extension.weights_tag import WeightsTag, has_storage
from ..storage.claim import is_claimed_by_other, write_claim
from ..storage.drain import Drain
from .base import Feature, State
from .context import FeatureContext

logger = logging.getLogger(__name__)


class Storage(Feature):
    """This feature is on while the server has a storage backend, with either this
    package's cache or SGLang's. It has no switch and never falls back, since correct
    outputs depend on the weights tag."""

    name = "storage"

    def __init__(self, context: FeatureContext):
        self._context, self._scheduler = context, context.scheduler
        self._cache = cache = context.cache
        super().__init__(has_storage(self._scheduler))
        self._weights: WeightsTag | None = self._scheduler.weights_tag
        self._claims, self._owner = False, None
        self._tokens_since_claim = 0
        self._drain: Drain | None = None
        if (weights := self._weights) is None:
            return
        self._check_claim(weights)
        self._claims = weights.launch is not None and self._can_claim()
        if weights.launch is not None and not weights.tag:
            self._owner = weights.launch.content
        self._renew_claim()
        if cache is not None:
            handlers: events.Handlers = {
                events.CapacityChanged: lambda _: self.switch(
                    has_storage(self._scheduler)
                ),
                events.RequestAdmitted: self._on_admitted,
                events.Closing: self._on_closing,
            }
            cache.events.subscribe(handlers, events.reraise)

    # ---- The claim ----

    def _check_claim(self, weights: WeightsTag) -> None:
        """Tags the launch weights if other weights have claimed the untagged keys."""
        world, is_claimed = get_parallel().world_group, False
        if world.is_first_rank and weights.launch is not None and self._can_claim():
            controller = self._scheduler.tree_cache.cache_controller
            is_claimed = is_claimed_by_other(controller, weights.launch.content)
        if world.broadcast_object(is_claimed):
            weights.tag_launch_weights()
        if is_claimed:
            logger.info(
                "The store has pages of other weights under this model's name. This "
                "server stores its pages separately, under the tag %s.",
                weights.tag,
            )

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

    def stop(self) -> None:
        # A backend that is attached later may be another store, so stop writing claims.
        self._claims = False

    def add_to_state(self, state: State) -> None:
        super().add_to_state(state)
        state["mla_eviction"]["weights_tag"] = self._weights and self._weights.tag

    # ---- The drain ----

    def on_intake(self) -> None:
        # With pipeline parallelism, the event loop keeps running after a shutdown
        # request until the process is killed, so the drain runs step by step here.
        if self._scheduler.gracefully_exit and get_parallel().pp_size > 1:
            self._drain = self._drain or self._start_drain()
            if self._drain is not None:
                self._drain.step()

    def _on_closing(self, _: events.Closing) -> None:
        if (drain := self._start_drain()) is None:
            return
        # This variable may be set on one node only. So it sets the time limit to 0, on
        # which all ranks then agree, instead of skipping the drain on this rank.
        is_forced = envs.SGLANG_FORCE_SHUTDOWN.get()
        try:
            drain.run(0 if is_forced else self._context.config.drain_limit_s)
        except Exception:
            # Do not raise, since SGLang has yet to release the pinned memory.
            logger.exception("The drain to storage failed.")

    def _start_drain(self) -> Drain | None:
        cache = self._cache
        if cache is None or not (
            cache.has_storage_below_host and cache.config.drain_limit_s
        ):
            return None
        self._renew_claim()
        return Drain(cache, self._context.is_first_rank)
