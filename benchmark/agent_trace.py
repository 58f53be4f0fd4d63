"""Prints the benchmark's agent traces, from kv-cache-tester's `traces` folder."""

import itertools
import json
from collections import defaultdict
from typing import NamedTuple

from benchlib import cli

from sglang_mla_eviction.tools.traces import kv_cache_tester
from sglang_mla_eviction.tools.traces.mooncake import MOONCAKE_BLOCK_TOKENS
from sglang_mla_eviction.tools.traces.reading import ReadOptions

CONVERSATIONS, CONTEXT_TOKENS = 355, 131_072


class Limits(NamedTuple):
    prompt_tokens: int
    turns: int
    # With it, a longer pause or a further turn starts a session that shares nothing.
    pause_s: float | None = None


CLOSED_LOOPS = {"sessions": Limits(160_000, 60, 300), "long": Limits(500_000, 200)}


def read(folder):
    files = sorted(folder.glob("*.json"))[:CONVERSATIONS]
    if not files:
        raise ValueError(f"{folder} has no .json files.")
    reading = ReadOptions(block_size=MOONCAKE_BLOCK_TOKENS)
    return files, kv_cache_tester.read(files, str(folder), reading)


def closed_loop_rows(folder, limits):
    """With no sub-agents. A conversation ends where it gets too long."""
    conversations, numbers = defaultdict(list), itertools.count()
    for request in read(folder)[1].requests:
        if request.parent is None:
            conversations[request.session].append(request)
    for turns in conversations.values():
        session, count, ids = next(numbers), 0, defaultdict(numbers.__next__)
        for turn in turns:
            delay_ms, is_full = turn.delay_ms or 0, count == limits.turns
            if turn.input_length > limits.prompt_tokens or (
                is_full and not limits.pause_s
            ):
                break
            if limits.pause_s and (is_full or delay_ms > 1000 * limits.pause_s):
                session, count, ids = next(numbers), 0, defaultdict(numbers.__next__)
            yield {
                "session_id": str(session),
                "delay": delay_ms if count else 0,
                "input_length": turn.input_length,
                "output_length": turn.output_length,
                "hash_ids": [ids[block] for block in turn.blocks.tolist()],
            }
            count += 1


def rows(folder):
    """One hour, with no sub-agents. A conversation ends where it gets too long."""
    files, trace = read(folder)
    # A trace's clock starts at its first request, and the hour a little before that.
    first_s = min(kv_cache_tester.starts_s(len(files)))
    ended = set()
    for request in (each for each in trace.requests if each.parent is None):
        timestamp = round(1000 * first_s + request.arrival_ms)
        if request.input_length + request.output_length > CONTEXT_TOKENS:
            ended.add(request.session)
        if timestamp < 1000 * kv_cache_tester.SPREAD_S and request.session not in ended:
            yield {
                "timestamp": timestamp,
                "input_length": request.input_length,
                "output_length": request.output_length,
                "hash_ids": request.blocks.tolist(),
            }


def convert(folder, *, closed_loop=None):
    limits = CLOSED_LOOPS.get(closed_loop)
    for row in closed_loop_rows(folder, limits) if limits else rows(folder):
        print(json.dumps(row, separators=(",", ":")))


if __name__ == "__main__":
    cli.main(convert, closed_loop={"choices": CLOSED_LOOPS, "help": "default: an hour"})
