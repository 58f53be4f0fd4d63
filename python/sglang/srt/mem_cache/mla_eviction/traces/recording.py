"""The format that a server records in: Mooncake's, with two more fields."""

import msgspec

RECORDING_VERSION = 1


class RecordedRequest(msgspec.Struct, kw_only=True):
    """One line of a recording."""

    # Milliseconds since the recording began.
    timestamp: float
    input_length: int
    output_length: int
    # Of the prompt and the answer. Each stands for a block and all before it.
    hash_ids: list[int]
    block_size: int
    version: int = RECORDING_VERSION
