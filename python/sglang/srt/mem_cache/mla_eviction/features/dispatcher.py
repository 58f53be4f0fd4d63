"""Runs the placer in SGLang's data-parallel controller, ahead of its load balancer."""

from __future__ import annotations

import math
import random
import time
from array import array
from typing import TYPE_CHECKING

import xxhash

from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_observability, get_serving

from ..config import config_of
from ..extension.dispatch_policy import DispatchPolicy
from ..metrics import Metrics
from ..placement.placer import PlacementOutcome, Placer
from .base import SWITCH_ALL_KEY, SWITCH_PLACEMENT_KEY
from .placement import CAPACITY_KEY, SHARED_STORE_KEY, Placement, PlacementFailed
from .reporter import StatusReporter

if TYPE_CHECKING:
    from sglang.srt.managers.data_parallel_controller import DataParallelController

# Read the ranks' loads at most this often, as SGLang's own load balancers do, so that a
# burst does not cause one read for each request.
_READ_INTERVAL_S = 0.02


class Dispatcher(Placement, DispatchPolicy):
    """The controller's side of placement. With placement off, SGLang picks the rank."""

    def __init__(self, controller: DataParallelController):
        args, infos = controller.server_args, controller._scheduler_init_infos
        sizes = [info[CAPACITY_KEY] for info in infos if CAPACITY_KEY in info]
        why_stock_cache = None if sizes else "the ranks keep SGLang's own cache"
        super().__init__(args, config_of(args), why_stock_cache)
        self._controller = controller
        self._replaces_rooms = (
            args.disaggregation_mode == "prefill" and not self.obstacle()
        )
        self.placer: Placer | None = None
        self._ranks: set[int] = set()
        self._read_s = -math.inf
        self._capacity_tokens = min(sizes, default=controller.max_total_num_tokens)
        self._has_shared_store = all(info.get(SHARED_STORE_KEY) for info in infos)
        metrics = _controller_metrics()
        ranks = len(controller.workers)
        self._gauges = None if metrics is None else _Gauges(metrics, ranks)
        # If placement cannot run on this server, the schedulers report that instead.
        self.activate(None if self.obstacle() else StatusReporter(metrics))

    def start(self) -> None:
        self.placer = Placer(self._capacity_tokens, self._has_shared_store)

    def stop(self) -> None:
        self.placer = None
        if self._gauges is not None:
            self._gauges.clear()

    def mark_failed(self) -> None:
        super().mark_failed()
        # Wrapped, since SGLang's msgpack decoder knows only its own types.
        message = PlacementFailed()
        self._controller.send_control_message(io_struct.wrap_as_pickle(message))

    def choose_rank(self, req: io_struct.BaseReq) -> int | None:
        with self.catching_bugs():
            if (rank := self._place(req)) is not None:
                return rank
        if not self._replaces_rooms:
            return None
        # The decode server fetches the KV from the rank that the request names, and
        # round robin would ignore that choice.
        rank = _named_rank(req)
        return rank if rank in self._controller._routable_workers() else None

    def _place(self, req: io_struct.BaseReq) -> int | None:
        """Returns the chosen rank, or None to leave the choice to SGLang, as for a
        request that does not carry its whole context."""
        if (
            self.placer is None
            or not isinstance(req, io_struct.TokenizedGenerateReqInput)
            or req.input_ids is None
            or req.session_params is not None
        ):
            return None
        controller, placer, named = self._controller, self.placer, _named_rank(req)
        ranks = controller._routable_workers()
        if gone := self._ranks.difference(ranks):
            placer.forget(gone)
        self._ranks = set(ranks)
        if not ranks or (named is not None and named not in ranks):
            return None
        if (now_s := time.monotonic()) - self._read_s >= _READ_INTERVAL_S:
            placer.loads.update(controller.load_snapshot_reader.read_all(), now_s)
            self._read_s = now_s
        scope = ascii((req.extra_key, req.cache_salt, req.lora_id)).encode()
        rank, outcome = placer.place(
            _prompt_with_media(req),
            xxhash.xxh3_64_intdigest(scope),
            ranks,
            now_s,
            named,
            req.rid,
        )
        if self._gauges is not None:
            self._gauges.count(outcome, placer)
        return rank

    def on_control_message(self, message: io_struct.BaseReq) -> None:
        with self.catching_bugs():
            if isinstance(message, io_struct.SetInternalStateReq):
                self._follow_update(message.server_args)
            elif isinstance(message, io_struct.DetachHiCacheStorageReqInput):
                self._has_shared_store = False
                if self.placer is not None:
                    self.placer.has_shared_store = False
            elif (placer := self.placer) is None:
                return
            elif isinstance(message, io_struct.FlushCacheReqInput):
                self._follow_flush(placer)
            elif isinstance(message, io_struct.AbortReq):
                placer.aborted(message.rid, time.monotonic())
            elif isinstance(message, io_struct.ContinueGenerationReqInput):
                placer.loads.resumed(time.monotonic())

    def _follow_flush(self, placer: Placer) -> None:
        """Forgets the prefixes of idle ranks only, since a busy rank refuses to
        flush."""
        loads = self._controller.load_snapshot_reader.read_all()
        busy = {x.dp_rank for x in loads if x.num_running_reqs + x.num_waiting_reqs}
        placer.forget(self._ranks - busy)

    def _follow_update(self, values: dict[str, float | None]) -> None:
        """Applies only the updates that the ranks will accept: a value of 0 or 1, with
        no other key in the same update."""
        for on in (False, True):
            if values == {SWITCH_PLACEMENT_KEY: on}:
                self.switch(on)
            elif values == {SWITCH_ALL_KEY: on}:
                self.switch_with_all(on)


def _named_rank(req: io_struct.BaseReq) -> int | None:
    """The rank that the client or the router has chosen, if any."""
    rank = getattr(req, "routed_dp_rank", None)
    return getattr(req, "disagg_prefill_dp_rank", None) if rank is None else rank


def _prompt_with_media(req: io_struct.TokenizedGenerateReqInput) -> array:
    """Mixes each image's hash into its first token, since image tokens are still
    placeholders here. An image with no hash yet gets a random one, and matches
    nothing."""
    prompt = array("q", req.input_ids)
    for item in getattr(req.mm_inputs, "mm_items", ()):
        start = item.offsets[0][0] if item.offsets else 0
        mark = random.getrandbits(63) if item.hash is None else item.hash >> 1
        prompt[min(start, len(prompt) - 1)] ^= mark
    return prompt


def _controller_metrics() -> Metrics | None:
    if not get_observability().enable_metrics:
        return None
    return Metrics({"model_name": get_serving().served_model_name})


class _Gauges:
    def __init__(self, metrics: Metrics, ranks: int):
        self._requests = metrics.counters(
            "placement_requests",
            "Requests placed.",
            outcome=list(map(str, PlacementOutcome)),
        )
        self._tokens = metrics.gauges(
            "placement_live_tokens",
            "The tokens of each rank's contexts that are expected to return.",
            dp_rank=list(map(str, range(ranks))),
        )
        self.clear()

    def clear(self) -> None:
        for gauge in self._tokens.values():
            gauge.set(0)

    def count(self, outcome: PlacementOutcome, placer: Placer) -> None:
        self._requests[outcome,].inc()
        for (rank,), gauge in self._tokens.items():
            gauge.set(placer.table.live_tokens[int(rank)])
