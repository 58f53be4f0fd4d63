"""Token ids that share prefixes as a trace's blocks do."""

from __future__ import annotations

from array import array

import msgspec
import numpy as np

from .trace import TraceRequest

# No request has this id, so a simulation can end answers with it.
END_OF_TEXT = 0
# Half of the token ids stand for blocks, and half for requests' unique tokens. SGLang
# treats higher ids as image placeholders.
_IDS = 499_979
VOCABULARY = 2 * _IDS + 1
# Each lap shifts the blocks' ids by this much, which spreads the laps evenly.
_LAP_STEP = 309_004


def answer_length(request: TraceRequest) -> int:
    return max(1, request.output_length)


def ending_at_a_block(request: TraceRequest, block: int) -> TraceRequest:
    """Truncates the prompt to one token past its last whole block.

    Some models can resume only where an earlier request ended. A trace cannot repeat a
    partial last block, so without truncation no later turn would match up to that
    point.
    """
    blocks = request.input_length // block
    if not 0 < blocks <= len(request.blocks) <= blocks + 1:
        return request
    length = min(request.input_length, blocks * block + 1)
    return msgspec.structs.replace(request, input_length=length)


def prompt_and_answer(
    request: TraceRequest, index: int, block: int, lap: int = 0
) -> tuple[array, array]:
    """Returns token ids in which each block is one id repeated.

    Tokens outside any block are unique to this request. Each `lap` of a repeated trace
    has its own prefixes.
    """
    length = request.input_length + answer_length(request)
    blocks = request.blocks[: -(-length // block)]
    ids = array("q", [1 + _IDS + index % _IDS]) * max(length, len(blocks) * block)
    # Written in place, since a long prompt takes megabytes.
    rows = np.frombuffer(ids, np.int64, len(blocks) * block).reshape(-1, block)
    rows[:] = 1 + (blocks[:, None] + lap * _LAP_STEP % _IDS) % _IDS
    # A shifted id may equal another block's id in another lap. The unshifted second
    # token keeps such prompts distinct.
    rows[:1, 1:2] = 1 + blocks[:1, None] % _IDS
    del rows
    answer = ids[request.input_length : length]
    del ids[request.input_length :]
    return ids, answer
