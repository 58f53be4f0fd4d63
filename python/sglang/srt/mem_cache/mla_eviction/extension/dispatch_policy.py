"""Lets a policy choose the data-parallel rank of each request."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import BaseReq


class DispatchPolicy(ABC):
    """For `DataParallelController.set_dispatch_policy`. Health checks bypass it."""

    @abstractmethod
    def choose_rank(self, req: BaseReq) -> int | None:
        """Returns a routable rank, or None to go by --load-balance-method."""

    @abstractmethod
    def on_control_message(self, message: BaseReq) -> None:
        """Called before a control message, such as a flush or abort, is forwarded."""
