"""Token ids that share prefixes as a trace's blocks do."""

from __future__ import annotations

from array import array

import msgspec
import numpy as np

from .trace import TraceRequest

# No request has this id, so a simulation can end answers with it.
END_OF_TEXT = 0
# Half of the ids name blocks, and half requests. SGLang takes those above for images.
_IDS = 499_979
VOCABULARY = 2 * _IDS + 1


def answer_length(request: TraceRequest) -> int:
    return max(1, request.output_length)


def ending_at_a_block(request: TraceRequest, block: int) -> TraceRequest:
    """Cuts the prompt just past its last whole block.

    Some models can resume only where an earlier request ended. A trace cannot repeat a
    partial last block, so no later turn would reach that end.
    """
    blocks = request.input_length // block
    if not 0 < blocks <= len(request.blocks) <= blocks + 1:
        return request
    length = min(request.input_length, blocks * block + 1)
    return msgspec.structs.replace(request, input_length=length)


def prompt_and_answer(
    request: TraceRequest, index: int, block: int
) -> tuple[array, array]:
    """Repeats each block's id as its tokens. The rest are this request's alone."""
    length = request.input_length + answer_length(request)
    ids = np.full(length, 1 + _IDS + index % _IDS, np.int64)
    shared = np.repeat(1 + request.blocks % _IDS, block)[:length]
    ids[: len(shared)] = shared
    prompt, answer = np.split(ids, [request.input_length])
    return array("q", prompt.tobytes()), array("q", answer.tobytes())
