"""Gives a stock `PrefillBootstrapQueue` the `set_gate` of the upstream series."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from sglang.srt.disaggregation.prefill import is_unadmitted_reject
from sglang.srt.managers.scheduler_components.request_list import move

if TYPE_CHECKING:
    from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
    from sglang.srt.managers.req import Req


def set_gate(
    queue: PrefillBootstrapQueue, gate: Callable[[], list[Req]] | None
) -> None:
    """Keeps each new request in `room_waiters`, where it has no KV sender yet, until
    `gate` returns the request. Passing None removes the gate and bootstraps them
    all."""
    waiters, stock_add = queue.room_waiters, type(queue).add
    kv_heads = queue.scheduler.model_config.num_key_value_heads

    def add(req: Req, num_kv_heads: int) -> None:
        if is_unadmitted_reject(req):
            stock_add(queue, req, num_kv_heads)
        else:
            move([(req, num_kv_heads)], waiters)

    def bootstrap(reqs: list[Req]) -> None:
        for req in reqs:
            stock_add(queue, req, kv_heads)

    if gate is None:
        del queue.add, queue.admit_room_waiters
        bootstrap([req for req in waiters if not req.finished()])
    else:
        queue.add, queue.admit_room_waiters = add, lambda: bootstrap(gate())
