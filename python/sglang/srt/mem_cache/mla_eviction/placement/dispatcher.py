"""Runs the placer in SGLang's data-parallel controller, in front of its own choice."""

from __future__ import annotations

import time
from array import array
from typing import TYPE_CHECKING

import xxhash

from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_observability, get_serving

from ..config import config_of
from ..extension.dispatch_policy import DispatchPolicy
from ..feature import StatusReporter
from ..metrics import Metrics
from .feature import CAPACITY_KEY, SWITCH_KEY, Placement, PlacementFailed
from .placer import PlacementOutcome, Placer

if TYPE_CHECKING:
    from sglang.srt.managers.data_parallel_controller import DataParallelController


class Dispatcher(Placement, DispatchPolicy):
    """The controller's side. Unless it is on, stock chooses every rank."""

    def __init__(self, controller: DataParallelController):
        args = controller.server_args
        super().__init__(args, config_of(args).placement)
        self._controller = controller
        self.placer: Placer | None = None
        self._ranks: set[int] = set()
        infos = controller._scheduler_init_infos
        sizes = [info[CAPACITY_KEY] for info in infos if CAPACITY_KEY in info]
        self._capacity_tokens = min(sizes, default=controller.max_total_num_tokens)
        metrics = _controller_metrics()
        ranks = len(controller.workers)
        self._gauges = None if metrics is None else _Gauges(metrics, ranks)
        # Where it cannot run, the schedulers say so.
        self.activate(None if self.obstacle() else StatusReporter(metrics))

    def start(self) -> None:
        self.placer = Placer(self._capacity_tokens)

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
        with self.guarded():
            return self._place(req)
        return None

    def _place(self, req: io_struct.BaseReq) -> int | None:
        """Returns None for a request that does not carry its whole context."""
        if (
            self.placer is None
            or not isinstance(req, io_struct.TokenizedGenerateReqInput)
            or req.input_ids is None
            or req.session_params is not None
        ):
            return None
        ranks, named = self._controller._routable_workers(), req.routed_dp_rank
        for gone in self._ranks.difference(ranks):
            self.placer.forget(gone)
        self._ranks = set(ranks)
        if not ranks or (named is not None and named not in ranks):
            return None
        self._controller.refresh_load_budget()
        scope = ascii((req.extra_key, req.cache_salt, req.lora_id)).encode()
        rank, outcome = self.placer.place(
            array("q", req.input_ids),
            xxhash.xxh3_64_intdigest(scope),
            req.sampling_params.max_new_tokens,
            ranks,
            time.monotonic(),
            named,
            dict(enumerate(self._controller.dp_budget.total_tokens)),
            req.rid,
        )
        if self._gauges is not None:
            self._gauges.count(outcome, self.placer)
        return rank

    def on_control_message(self, message: io_struct.BaseReq) -> None:
        with self.guarded():
            if isinstance(message, io_struct.FlushCacheReqInput):
                self._follow_flush()
            elif isinstance(message, io_struct.SetInternalStateReq):
                self._follow_update(message.server_args)
            elif isinstance(message, io_struct.AbortReq) and self.placer is not None:
                self.placer.aborted(message.rid, time.monotonic())

    def _follow_flush(self) -> None:
        """Forgets the idle ranks. One that has requests refuses to flush."""
        if self.placer is not None:
            loads = self._controller.load_snapshot_reader.read_all()
            busy = {x.dp_rank for x in loads if x.num_running_reqs + x.num_waiting_reqs}
            for rank in self._ranks - busy:
                self.placer.forget(rank)

    def _follow_update(self, values: dict[str, float | None]) -> None:
        if SWITCH_KEY not in values:
            return
        if len(values) > 1:
            # We cannot know whether the ranks will take the other keys. A value that
            # they refuse keeps an update all or nothing.
            values[SWITCH_KEY] = -1
        elif values[SWITCH_KEY] in (0, 1):
            self.switch(bool(values[SWITCH_KEY]))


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
            "The tokens of each rank's contexts that are expected to go on.",
            dp_rank=list(map(str, range(ranks))),
        )
        self.clear()

    def clear(self) -> None:
        for gauge in self._tokens.values():
            gauge.set(0)

    def count(self, outcome: PlacementOutcome, placer: Placer) -> None:
        self._requests[outcome,].inc()
        for (rank,), gauge in self._tokens.items():
            gauge.set(placer.live_tokens[int(rank)])
