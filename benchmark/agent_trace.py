"""Prints the benchmark's agent trace, from kv-cache-tester's `traces` folder."""

import argparse
import json
import sys
from pathlib import Path

from sglang_mla_eviction.traces import kv_cache_tester
from sglang_mla_eviction.traces.mooncake import MOONCAKE_BLOCK_TOKENS
from sglang_mla_eviction.traces.reading import Reading

CONVERSATIONS, CONTEXT_TOKENS = 355, 131_072


def rows(folder):
    """One hour, with no sub-agents. A conversation ends where it gets too long."""
    files = sorted(folder.glob("*.json"))[:CONVERSATIONS]
    if not files:
        raise ValueError(f"{folder} has no .json files.")
    reading = Reading(block_size=MOONCAKE_BLOCK_TOKENS)
    trace = kv_cache_tester.read(files, str(folder), reading)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for row in rows(parser.parse_args().folder):
        print(json.dumps(row, separators=(",", ":")))


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        sys.exit(str(error))
