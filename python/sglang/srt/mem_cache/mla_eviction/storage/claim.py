"""Records in the store which weights its untagged pages belong to.

SGLang's storage keys name the model but not its weights. The first checkpoint that is
served with a store claims the untagged keys, so that the pages already in the store
still hit. A server that starts with another checkpoint finds the claim, and tags its
own keys.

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
    # Read the keys in the reverse order of `write_claim`, so that a claim that another
    # replica has half written is not misread.
    exists = controller.storage_backend.batch_exists
    try:
        return bool(exists([_IS_CLAIMED]) and not exists([_key(content)]))
    except Exception:
        # SGLang also treats a failed lookup as a miss, and starts anyway.
        logger.exception("Could not ask the store which weights its pages are from.")
        return False


def write_claim(controller: HiCacheController, owner: str | None) -> None:
    """Queues the writes of the claim. All ranks must make the same call. Rewriting a
    claim keeps the store from evicting it. A server whose weights do not own the claim
    passes None as `owner`."""
    any_page = torch.arange(controller.page_size)
    for key in (_key(owner), _IS_CLAIMED) if owner else (_IS_CLAIMED,):
        controller.write_storage(any_page, [], [key])
