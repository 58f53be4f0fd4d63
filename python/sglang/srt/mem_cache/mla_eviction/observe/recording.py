"""The format that a server records in: Mooncake's, with a few more fields."""

from typing import Annotated, Literal

import msgspec

# New fields leave it alone, since readers skip what they do not know.
RECORDING_VERSION = 1

WritePolicy = Literal["write_through", "write_back", "write_through_selective"]
_Tokens = Annotated[int, msgspec.Meta(ge=1, le=1 << 32)]
MAX_TP_SIZE = 1024
_Ranks = Annotated[int, msgspec.Meta(ge=1, le=MAX_TP_SIZE)]


class RecordedSharing(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A host tier of which `ranks` kept one copy."""

    scope: Literal["socket", "machine"]
    ranks: _Ranks
    # What the same launch line would have held without sharing.
    stock_host_tokens: _Tokens
    # A hybrid's host slots for recurrent states, over stock's.
    state_growth: Annotated[float, msgspec.Meta(gt=0, le=1 << 20)] = 1.0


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
    # The ranks that hold the same latents. Early recordings lack it.
    attn_tp_size: _Ranks | None = None
    host_sharing: RecordedSharing | None = None
    # False if those ranks had a host tier, and a reason not to share it.
    can_share_host: bool = True

    def __post_init__(self) -> None:
        if (shared := self.host_sharing) is not None:
            growth = (self.host_tokens or 0) / shared.stock_host_tokens
            # A hybrid's two pools may have taken RAM from each other.
            if not growth or (
                shared.state_growth == 1 and not 1 <= growth <= shared.ranks
            ):
                raise ValueError(
                    "`host_tokens` must be from 1 to `ranks` times `stock_host_tokens`"
                )

    @property
    def stock_host_tokens(self) -> int | None:
        shared = self.host_sharing
        return self.host_tokens if shared is None else shared.stock_host_tokens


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
    # How often the cache had been flushed when it ended. Early recordings lack it.
    flushes: int = 0
    # A keyed hash of its cache namespace. Left out for the default one.
    namespace: int | msgspec.UnsetType = msgspec.UNSET
    priority: int | msgspec.UnsetType = msgspec.UNSET
