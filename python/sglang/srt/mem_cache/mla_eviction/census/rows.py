"""Finds the holders of KV slots in a scheduler, other than the tree."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.mem_cache.allocator.page_interleave import page_interleave_shard_size
from sglang.srt.runtime_context import get_parallel

from .counter import Row

if TYPE_CHECKING:
    from sglang.srt.beam_search.beam_group import BeamGroup
    from sglang.srt.managers.scheduler_components.invariant_checker import (
        SchedulerInvariantChecker,
    )
    from sglang.srt.mem_cache.allocator import BaseTokenToKVPoolAllocator


def pages_are_sharded(allocator: BaseTokenToKVPoolAllocator) -> bool:
    """Whether KV is sharded, so that a slot id is not a row of this rank's pool."""
    return get_parallel().dcp_enabled or page_interleave_shard_size(allocator) > 1


def rows_in_use(checker: SchedulerInvariantChecker) -> dict[str, Row]:
    """Returns the rows of requests and sessions, keyed by a name for the log."""
    requests = checker._requests_owning_rows()
    records = [(f"request {req.rid!r}", req.kv) for req in requests]
    sessions = checker.tree_cache.session_records().items()
    records += [(f"session {name!r}", kv) for name, kv in sessions if kv.holds_kv]
    return {
        f"{name} in row {kv.req_pool_idx}": Row(
            kv.req_pool_idx, kv.kv_allocated_len, kv.cache_protected_len
        )
        for name, kv in records
    }


def beams_in_use(checker: SchedulerInvariantChecker) -> dict[str, BeamGroup]:
    """Returns the running beam searches, keyed by a name for the log. The beams other
    than the leader have rows, but no request."""
    return {
        f"the beams of request {req.rid!r}": req.beam_group
        for req in checker._requests_owning_rows()
        if req.beam_group is not None and req.beam_group.num_member_rows
    }
