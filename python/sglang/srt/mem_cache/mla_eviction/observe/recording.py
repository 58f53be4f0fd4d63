"""The format that a server records in: Mooncake's, with a few more fields."""

from typing import Annotated, Literal

import msgspec

# Adding a field does not change the version, since readers skip unknown fields.
RECORDING_VERSION = 1

WritePolicy = Literal["write_through", "write_back", "write_through_selective"]
_Tokens = Annotated[int, msgspec.Meta(ge=1, le=1 << 32)]
MAX_TP_SIZE = 1024
_Ranks = Annotated[int, msgspec.Meta(ge=1, le=MAX_TP_SIZE)]


class RecordedSharing(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A host tier that `ranks` ranks shared as one copy."""

    scope: Literal["socket", "machine"]
    ranks: _Ranks
    # The host tokens that the same launch command would have had without sharing.
    stock_host_tokens: _Tokens
    # For a hybrid model, the host slots for recurrent states as a multiple of stock's.
    state_growth: Annotated[float, msgspec.Meta(gt=0, le=1 << 20)] = 1.0


class RecordedServer(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The cache of the data-parallel rank on which a recording was made."""

    pool_tokens: _Tokens
    page_size: _Tokens
    # As SGLang's --kv-cache-dtype spells it.
    kv_dtype: str | None = None
    # Both are set if the server had a host tier.
    host_tokens: _Tokens | None = None
    write_policy: WritePolicy | None = None
    has_storage: bool = False
    # The number of ranks that hold the same latents. Early recordings lack this field.
    attn_tp_size: _Ranks | None = None
    host_sharing: RecordedSharing | None = None
    # False if those ranks had a host tier, but something prevented sharing it.
    can_share_host: bool = True

    def __post_init__(self) -> None:
        if (shared := self.host_sharing) is not None:
            growth = (self.host_tokens or 0) / shared.stock_host_tokens
            # A hybrid model's two host pools may have traded RAM, so the range is only
            # checked if the state pool kept its size.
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
    # The block hashes of the prompt and the answer. Each hash covers its block and all
    # earlier blocks.
    hash_ids: list[int]
    block_size: int
    version: int = RECORDING_VERSION
    # Repeated on every line, so that any part of a file can be read alone. Early
    # recordings lack this field.
    server: RecordedServer
    # From the request's arrival to its end. Early recordings lack this field.
    duration_ms: float | None = None
    # The number of cache flushes before the request ended. Early recordings lack this
    # field.
    flushes: int = 0
    # A keyed hash of the request's cache namespace. Omitted for the default namespace.
    namespace: int | msgspec.UnsetType = msgspec.UNSET
    priority: int | msgspec.UnsetType = msgspec.UNSET
