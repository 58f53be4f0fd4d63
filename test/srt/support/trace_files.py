"""Helpers for tests that write traces and read them back."""

from sglang_mla_eviction.tools.traces.forms import read_trace
from sglang_mla_eviction.tools.traces.reading import ReadOptions


def read(path, **how):
    """Block ids are renumbered in order of use, since only their equality counts."""
    trace, ids = read_trace(path, ReadOptions(**how)), {}
    return [
        (
            round(r.arrival_ms, 3),
            r.input_length,
            r.output_length,
            [ids.setdefault(block, len(ids)) for block in r.blocks.tolist()],
        )
        for r in trace.requests
    ]


def row(ids, tokens=None, **fields):
    tokens = tokens or 512 * len(ids)
    return {"input_length": tokens, "output_length": 5, "hash_ids": ids, **fields}


def words(ids):
    return " ".join(f"w{index}" for index in ids)
