"""What the readers share: their options, their limits and the trace they build."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Annotated, Literal

import msgspec
import numpy as np

from .blocks import BlockIds

MAX_REQUEST_TOKENS, MAX_POOL_TOKENS = 1 << 24, 1 << 27
MAX_REQUESTS, MAX_BLOCKS = 4_000_000, 100_000_000
MS_PER_TOKEN = 20.0
LOG_FLAGS = "--log-requests --log-requests-level 3 --log-requests-format json"

Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_REQUEST_TOKENS)]
BlockTokens = Annotated[int, msgspec.Meta(ge=1, le=MAX_REQUEST_TOKENS)]
# The bounds also keep out NaN and the infinities.
Time = Annotated[float, msgspec.Meta(ge=-1e24, le=1e24)]
Duration = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
# Takes a text, and whether it starts a prompt and so gets the model's special tokens.
Tokenize = Callable[[str, bool], list[int]]


class NoRequests(ValueError):
    pass


def unknown_form(place: object, cause: str) -> ValueError:
    """Returns the error for a file or folder that no reader knows."""
    return ValueError(
        f"{place}: {cause}. The forms that are read are our recordings; Mooncake's, "
        "Bailian's, AIPerf's and LMCache's traces, with one JSON object a line; "
        "kv-cache-tester's JSON; TraceLab's JSONL, or its CSV as a single file; and "
        "SGLang's request log. Each is UTF-8 text, gzipped if its name ends in .gz. "
        f"To get a trace of your own traffic, run SGLang with {LOG_FLAGS}."
    )


def _no_tokenizer(text: str, is_prompt: bool) -> list[int]:
    raise ValueError("The trace has text, and there is no tokenizer.")


class ReadOptions(msgspec.Struct, frozen=True, kw_only=True):
    """How to read a trace. None leaves the choice to its reader."""

    block_size: int | None = None
    time_unit: str | None = None
    turns: Literal["whole", "new"] | None = None
    # For the formats that have tokens or text instead of block ids.
    page_size: int = 64
    tokenize: Tokenize = _no_tokenizer
    # Used to estimate arrival times where a file has none.
    clients: int | None = None
    ms_per_token: float = MS_PER_TOKEN

    @property
    def hashed_tokens(self) -> int:
        """The block size for the formats whose tokens we hash ourselves."""
        return self.block_size or self.page_size * -(-16 // self.page_size)


class RawRequest(msgspec.Struct, gc=False):
    """A request as its file has it."""

    # In the file's unit.
    time: float | None
    input_length: int
    output_length: int
    blocks: np.ndarray
    session: Hashable | None = None
    delay_ms: float | None = None
    parent: Hashable | None = None
    duration_ms: float | None = None
    flushes: int = 0
    namespace: int = 0
    priority: int | None = None


class RawTrace:
    """A trace's requests so far, in the file's order."""

    def __init__(self, name: str):
        self.name, self.ids = name, BlockIds()
        self.requests: list[RawRequest] = []
        self._blocks = 0

    def add(self, request: RawRequest) -> RawRequest:
        if len(self.requests) == MAX_REQUESTS:
            raise ValueError(
                f"{self.name} has more than the limit of {MAX_REQUESTS:,} requests. "
                "Pass a part of it."
            )
        self.requests.append(request)
        self._count(len(request.blocks))
        return request

    def set_blocks(self, request: RawRequest, blocks: np.ndarray) -> None:
        self._count(len(blocks) - len(request.blocks))
        request.blocks = blocks

    def _count(self, blocks: int) -> None:
        self._blocks += blocks
        if self._blocks > MAX_BLOCKS:
            raise ValueError(
                f"{self.name} has more than the limit of {MAX_BLOCKS:,} blocks. "
                "Pass a part of it."
            )
