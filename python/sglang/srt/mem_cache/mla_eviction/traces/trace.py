"""A trace in memory, whatever form its file had."""

import msgspec
import numpy as np


class Request(msgspec.Struct, frozen=True):
    arrival_ms: float
    input_length: int
    output_length: int
    # Each id stands for a block together with everything before it.
    blocks: np.ndarray


class Trace(msgspec.Struct, frozen=True):
    block_size: int
    requests: list[Request]
