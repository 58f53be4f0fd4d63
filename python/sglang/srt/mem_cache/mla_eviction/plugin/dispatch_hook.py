"""Gives a stock controller the `set_dispatch_policy` that the upstream series adds."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.managers.data_parallel_controller import DataParallelController
    from sglang.srt.managers.io_struct import BaseReq

    from ..extension.dispatch_policy import DispatchPolicy


def set_dispatch_policy(
    controller: DataParallelController, policy: DispatchPolicy
) -> None:
    from sglang.srt.managers.io_struct import AbortReq
    from sglang.srt.utils.common import TypeBasedDispatcher

    stock = controller.dispatching

    def dispatch(req: BaseReq) -> None:
        if (rank := policy.choose_rank(req)) is None:
            stock(req)
        else:
            controller._send_to_worker(rank, req)

    def send_control_message(message: BaseReq) -> None:
        policy.on_control_message(message)
        controller.send_control_message(message)

    def send_abort(message: AbortReq) -> None:
        policy.on_control_message(message)
        controller.send_to_all_workers(message)

    controller.dispatch_policy, controller.dispatching = policy, dispatch
    # When both dispatchers handle a type, `+=` keeps the left-hand handler, ours.
    handlers = TypeBasedDispatcher([(AbortReq, send_abort)])
    handlers += controller._request_dispatcher
    handlers.add_fallback_fn(send_control_message)
    controller._request_dispatcher = handlers
