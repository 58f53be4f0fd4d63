"""Trace files, as the scripts read them."""

from pathlib import Path

from sglang_mla_eviction.tools.traces.forms import read_trace
from sglang_mla_eviction.tools.traces.trace import Trace


def read(path: Path, requests: int | None = None) -> Trace:
    """The first requests of a file, under its name without suffixes."""
    whole, name = read_trace(path), path.name.partition(".")[0]
    return Trace(whole.block_size, whole.requests[:requests], name)
