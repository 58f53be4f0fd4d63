"""Lets warm turns into the chunks of a long prefill, which would otherwise keep them
waiting for many passes."""

from __future__ import annotations

from collections.abc import Iterable

from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler_components.prefill_admission import (
    CLIP_MAX_NEW_TOKENS,
    PrefillAdder,
)
from sglang.srt.utils.common import ceil_align

from ..cache.nodes import NodeReader
from .prefixes import Prefix

# Only this many requests are considered for each chunk, which bounds the work.
CANDIDATES = 16
# Other requests may take this share of a chunk. The long prefill keeps the rest, so
# that it always makes progress.
_CHUNK_SHARE = 0.75


def share_chunk(
    candidates: Iterable[tuple[Req, Prefix]],
    chunked_req: Req,
    adder: PrefillAdder,
    free_slots: int,
    nodes: NodeReader,
) -> dict[Req, int]:
    """Returns the requests that join this chunk, with the tokens that each may take.
    Those tokens are wasted if the scheduler then refuses the request, so this checks
    the scheduler's limits on request count and memory first."""
    page, budget = adder.page_size, adder.rem_chunk_tokens
    spare_tokens = min(_CHUNK_SHARE * budget, budget - page)
    if adder.prefill_max_requests is not None:
        free_slots = min(free_slots, adder.prefill_max_requests - 1)

    def memory_tokens(req: Req, device_tokens: int) -> int:
        answer = min(req.sampling_params.max_new_tokens, CLIP_MAX_NEW_TOKENS)
        return ceil_align(req.seqlen - device_tokens, page) + answer + page

    memory = adder.rem_total_tokens - memory_tokens(chunked_req, chunked_req.prefix_len)
    chosen: dict[Req, int] = {}
    for req, prefix in candidates:
        if len(chosen) >= free_slots:
            break
        # A match never covers the last token.
        tokens = ceil_align(req.seqlen - prefix.hit_tokens + 1, page)
        if tokens > spare_tokens:
            continue
        need = memory_tokens(req, nodes.locked_tokens(prefix.match.best_match_node))
        if need < memory:
            chosen[req] = tokens
            spare_tokens, memory = spare_tokens - tokens, memory - need
    return chosen
