"""The format that a server records in: Mooncake's, with a few more fields."""

from typing import Annotated, Literal

import msgspec

# New fields leave it alone, since readers skip what they do not know.
RECORDING_VERSION = 1

WritePolicy = Literal["write_through", "write_back", "write_through_selective"]
_Tokens = Annotated[int, msgspec.Meta(ge=1, le=1 << 32)]


class RecordedServer(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The cache that a recording was made on: one data-parallel rank's."""

    pool_tokens: _Tokens
    page_size: _Tokens
    # As SGLang's --kv-cache-dtype spells it.
    kv_dtype: str | None = None
    # Both are set if it had a host tier.
    host_tokens: _Tokens | None = None
    write_policy: WritePolicy | None = None
    has_storage: bool = False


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
    # On every line, so that any part of a file has it. Early recordings lack it.
    server: RecordedServer
    # From its arrival to its end. Early recordings lack it.
    duration_ms: float | None = None
