"""A checkpoint: SGLang's insert of a request's tokens so far into the tree."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch

from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    from ..events import Request
    from .supervisor import PolicySupervisor


class Checkpoint(NamedTuple):
    cache: UnifiedRadixCache
    req: Req
    # None for a health check, which the policy does not see.
    request: Request | None
    up_to: int

    def is_wasted_on_answer(self, supervisor: PolicySupervisor) -> bool:
        """Whether the checkpoint would add only a finished request's answer, and that
        answer fills no page or would be evicted at once. Skipping such an insert saves
        a walk over the whole context."""
        cache, req, request, up_to = self
        if request is None or not req.finished() or cache.enable_session_radix_cache:
            return False
        prompt_tokens = key_tokens(cache, len(request.prompt))
        end_tokens = key_tokens(cache, up_to)
        if not 0 < prompt_tokens == req.kv.cache_inserted_len:
            return False
        return end_tokens == prompt_tokens or bool(
            supervisor.ask(
                lambda policy: policy.would_be_evicted_at_once(request, end_tokens)
            )
        )

    def try_fast_insert(self) -> bool:
        """Does the work of SGLang's checkpoint, or does nothing and returns False.

        SGLang's checkpoint supports every kind of tree. It copies the token ids four
        times, inserts twice, and reads the whole path's slots back, which for a long
        context takes more CPU time than the eviction policy. This fast path requires
        that nodes hold only latents.
        """
        cache, req, _, up_to = self
        token_ids, kv = req.full_untruncated_fill_ids, req.kv
        end = key_tokens(cache, min(up_to, len(token_ids)))
        prompt_end = key_tokens(cache, len(req.origin_input_ids))
        # SGLang's second insert splits the path at the end of the prompt, unless the
        # last checkpoint ended there, as it usually has.
        needs_split = 0 < prompt_end < end and prompt_end != kv.cache_inserted_len
        if end <= 0 or needs_split or _needs_stock_checkpoint(cache, req):
            return False

        is_bigram, start = cache.tree_core.is_eagle, kv.cache_protected_len
        rows = cache.req_to_token_pool
        key = RadixKey.from_req(
            req, token_ids, is_bigram=is_bigram, limit=end + is_bigram
        )
        result = cache.insert(
            InsertParams(
                key=key,
                value=rows.req_to_token[kv.req_pool_idx, :end].to(
                    torch.int64, copy=True
                ),
                prev_prefix_len=start,
                inserted_len=kv.cache_inserted_len,
                priority=req.priority or 0,
                session_id=req.session_id,
            )
        )
        kv.record_insert(end)
        node = result.last_device_node
        if result.prefix_len > start:
            # The tree already had some of these tokens, and has freed the request's
            # duplicate slots.
            slots = cache.path_device_indices(node)[start:]
            rows.write((kv.req_pool_idx, slice(start, end)), slots)
        cache.unlock(req.lock)
        req.lock, req.last_node = cache.lock(node), node
        kv.protect_prefix(end)
        return True


def key_tokens(cache: UnifiedRadixCache, tokens: int) -> int:
    """Returns the tree key's length for `tokens`, rounded down to whole pages."""
    return (tokens - cache.tree_core.is_eagle) // cache.page_size * cache.page_size


def _needs_stock_checkpoint(cache: UnifiedRadixCache, req: Req) -> bool:
    return (
        req.bidir_prefix_len >= 0
        or req.kv_rotation_base is not None
        or cache.request_mamba_only
        or cache.linker is not None
        or cache.enable_session_radix_cache
        # The Python core may keep the key, which shares the request's token array.
        or isinstance(cache.tree_core, UnifiedTreeCore)
    )
