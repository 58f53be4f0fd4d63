"""Records in the store which weights its untagged pages belong to.

SGLang's keys name the model but not its weights. The first checkpoint to be served with
a store claims those keys, so that the pages already there still hit. A server that
starts with another checkpoint finds the claim, and tags its own keys.

The backends store nothing but pages, so a claim is two pages whose keys carry the
information and whose contents are never read.
"""

from __future__ import annotations

import hashlib
import logging
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController

logger = logging.getLogger(__name__)


def _key(name: str) -> str:
    return hashlib.sha256(f"sglang-weights-claim-v1:{name}".encode()).hexdigest()


_IS_CLAIMED = _key("")


def is_claimed_by_other(controller: HiCacheController, content: str) -> bool:
    # In the reverse order of `write_claim`, in case another replica is starting too.
    exists = controller.storage_backend.batch_exists
    try:
        return bool(exists([_IS_CLAIMED]) and not exists([_key(content)]))
    except Exception:
        # SGLang too takes a failed lookup for a miss, and starts.
        logger.exception("Could not ask the store which weights its pages are from.")
        return False


def write_claim(controller: HiCacheController, owner: str | None) -> None:
    """Queues the writes, which all ranks must do alike. Writing again keeps a claim
    from being evicted. A server that is not the owner passes None."""
    any_page = torch.arange(controller.page_size)
    for key in (_key(owner), _IS_CLAIMED) if owner else (_IS_CLAIMED,):
        controller.write_storage(any_page, [], [key])
