"""Reads kv-cache-tester's traces, which have a JSON object for each conversation."""

from __future__ import annotations

import itertools
import logging
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from .arrivals import build_trace
from .blocks import as_words, hash_groups
from .lines import decode, decode_lines, read_lines
from .reading import BlockTokens, Duration, RawRequest, RawTrace, ReadOptions, Tokens
from .trace import Trace

logger = logging.getLogger(__name__)

MAX_FILE_CHARS = 256 << 20
SPREAD_S = 3600
_ROUNDING_S = 0.01
# Past this many bytes of files, blocks are merged, so that the trace fits in memory.
_LARGE_BYTES, _MERGED_TOKENS = 64 << 20, 512


class _Call(msgspec.Struct):
    # Seconds since the conversation began.
    t: Duration
    type: str = ""
    input_length: Tokens | None = msgspec.field(name="in", default=None)
    output_length: Tokens | None = msgspec.field(name="out", default=None)
    # Decoded one call at a time, since a file can have millions.
    hash_ids: msgspec.Raw = msgspec.Raw(b"")
    # Seconds since the previous call ended.
    think_time: Duration | None = None
    # A sub-agent's calls, if this entry is a sub-agent.
    requests: list[_Call] = []


class _Conversation(msgspec.Struct):
    block_size: BlockTokens
    requests: list[_Call]
    hash_id_scope: Literal["local", "global"] = "local"


def read(paths: Sequence[Path], name: str, options: ReadOptions) -> Trace:
    """Reads files that are a conversation each."""
    return _read(_whole_files(paths), paths, name, options)


def read_by_line(paths: Sequence[Path], name: str, options: ReadOptions) -> Trace:
    """Reads files with a conversation on each line, as AgentX has them."""
    decoded = decode_lines(read_lines(paths, MAX_FILE_CHARS), _Conversation)
    return _read(((str(line), each) for line, each in decoded), paths, name, options)


def _read(
    conversations: Iterator[tuple[str, _Conversation]],
    paths: Sequence[Path],
    name: str,
    options: ReadOptions,
) -> Trace:
    raw, block, dropped = RawTrace(name), options.block_size, 0
    for (place, conversation), start_s in zip(conversations, _starts_s(), strict=False):
        own = conversation.block_size
        block = block or _choose_block(own, paths, name)
        if block % own:
            raise ValueError(
                f"{place}: its blocks of {own} tokens cannot be merged into blocks of "
                f"{block}. Set --block-size to a multiple of every file's."
            )
        scope = (own, place if conversation.hash_id_scope == "local" else None)
        for where, session, at_s, call in _calls(
            conversation.requests, place, place, 0
        ):
            if call.input_length == 0:
                dropped += 1
                continue
            prompt, answer = call.input_length, call.output_length
            if prompt is None or answer is None or not call.hash_ids:
                raise ValueError(f"{where}: it needs `in`, `out` and `hash_ids`.")
            ids = decode(call.hash_ids, list[int], f"{where}, hash_ids")
            contents = _merge(as_words(ids[: -(-prompt // own)]), block // own)
            delay_ms = None if call.think_time is None else 1000 * call.think_time
            turn = session, delay_ms, None if session == place else place
            blocks = raw.ids.chain(contents, scope)
            raw.add(RawRequest(start_s + at_s, prompt, answer, blocks, *turn))
    trace = build_trace(raw, block or 1, options, "s")
    logger.warning(
        "%s: conversations start at random over an hour.%s",
        name,
        f" Empty calls left out: {dropped:,}." if dropped else "",
    )
    return trace


def _calls(
    calls: Sequence[_Call], place: str, session: str, began_s: float
) -> Iterator[tuple[str, str, float, _Call]]:
    """Yields each call with its place, its session and its time in the conversation."""
    # A sub-agent's times count from the conversation's start, but in old files from the
    # sub-agent's start.
    offset_s = began_s if calls and calls[0].t + _ROUNDING_S < began_s else 0.0
    for index, call in enumerate(calls):
        where = f"{place}, request {index + 1}"
        if call.type == "subagent":
            yield from _calls(call.requests, where, where, offset_s + call.t)
        else:
            yield where, session, offset_s + call.t, call


def starts_s(count: int) -> list[float]:
    return list(itertools.islice(_starts_s(), count))


def _starts_s() -> Iterator[float]:
    """Draws start times, as the files have no common clock. The seed is that of our
    benchmark's trace."""
    draw = random.Random(1)
    while True:
        yield draw.random() * SPREAD_S


def _whole_files(paths: Sequence[Path]) -> Iterator[tuple[str, _Conversation]]:
    lines = read_lines(paths, MAX_FILE_CHARS)
    for path, own_lines in itertools.groupby(lines, lambda line: line.path):
        text = bytearray()
        for line in own_lines:
            text += line.text.encode()
            if len(text) > MAX_FILE_CHARS:
                raise ValueError(
                    f"{path} is longer than the limit of {MAX_FILE_CHARS >> 20} MiB."
                )
        yield str(path), decode(text, _Conversation, path)


def _choose_block(own: int, paths: Sequence[Path], name: str) -> int:
    large = sum(path.stat().st_size for path in paths) > _LARGE_BYTES
    if not large or own >= _MERGED_TOKENS:
        return own
    merged = _MERGED_TOKENS // own * own
    logger.warning(
        "%s is large, so its blocks are merged into %d tokens. --block-size overrides "
        "that.",
        *(name, merged),
    )
    return merged


def _merge(words: np.ndarray, size: int) -> np.ndarray:
    """Merges each `size` blocks into one, and a short last group too."""
    padding = np.full(-len(words) % size, np.iinfo(np.uint64).max, np.uint64)
    return hash_groups(np.append(words, padding), size)
