"""A trace in memory, whatever form its file had."""

import msgspec
import numpy as np

from ...observe.recording import RecordedServer


class TraceRequest(msgspec.Struct, frozen=True):
    arrival_ms: float
    input_length: int
    output_length: int
    # Each id stands for a block together with everything before it.
    blocks: np.ndarray
    # The turns of one session have the same number, and are in order.
    session: int | None = None
    # Set if the turn is sent this long after its session's previous one has ended.
    delay_ms: float | None = None
    # If this session is a sub-agent, the number of its parent session.
    parent: int | None = None
    # The time from the request's arrival to its end, on the server that recorded it.
    duration_ms: float | None = None
    # How often that server's cache had been flushed. No block is shared across a flush.
    flushes: int = 0
    # An opaque id of the request's cache namespace. 0 is the default namespace.
    namespace: int = 0
    priority: int | None = None


class Trace(msgspec.Struct, frozen=True):
    block_size: int
    requests: list[TraceRequest]
    name: str = ""
    # Only a recording has this.
    server: RecordedServer | None = None
    # If False, the arrival times are our estimate for some number of clients.
    has_timestamps: bool = True


def count_blocks(trace: Trace) -> int:
    """Returns one more than the highest block id."""
    return 1 + max(int(request.blocks.max(initial=0)) for request in trace.requests)
