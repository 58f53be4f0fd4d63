"""Measures the host tier of a real server, which needs --enable-metrics."""

import contextlib
import os
import random
from statistics import median
from typing import NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families

from sglang_mla_eviction.host_sharing.sockets import sockets_of

from . import agents

CONTEXTS_A_POOL = 8
_MOST_CPU_RANKS = 16


class Revisit(NamedTuple):
    outputs: list[list[int]]
    figures: dict[str, str]


def one_core_a_rank() -> dict[str, str]:
    """SGLang otherwise wants a NUMA node for each CPU rank. One socket fills first."""
    cores = sorted(os.sched_getaffinity(0), key=lambda core: sockets_of({core}))
    ranks = (str(cores[rank % len(cores)]) for rank in range(_MOST_CPU_RANKS))
    return {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(ranks)}


def samples(server, name: str) -> list[float]:
    families = text_string_to_metric_families(server.get("/metrics").text)
    return [s.value for family in families for s in family.samples if s.name == name]


def host_tokens(server) -> int:
    """Of one cache. SGLang sets this gauge once it has served a request."""
    return int(max(samples(server, "sglang:hicache_host_total_tokens")))


def ram_bytes(server) -> int:
    """The PSS of all its processes, in which a page that several map counts once.

    Files are left out, since their share depends on what else the machine runs."""
    first = psutil.Process(server.pid)
    total_kib = 0
    for process in (first, *first.children(recursive=True)):
        path = f"/proc/{process.pid}/smaps_rollup"
        # The process may have ended, and some sandboxes have no such file.
        with contextlib.suppress(OSError), open(path) as lines:
            own = (line for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
            total_kib += sum(int(line.split()[1]) for line in own)
    return total_kib << 10


def revisit(server, pool_tokens: int, total_tokens: int, **fields) -> Revisit:
    """Caches contexts of `total_tokens` in all, and asks for each again, the last
    first. So the hits are what the two tiers hold."""
    draw, length = random.Random(0), pool_tokens // CONTEXTS_A_POOL
    contexts = [
        draw.choices(agents.TOKEN_IDS, k=length) for _ in range(total_tokens // length)
    ]
    server.flush_cache()
    for context in contexts:
        server.generate(context, 1, **fields)
    replies = [agents.send(server, context, 2, **fields) for context in contexts[::-1]]
    sent = len(contexts) * length
    loaded = [reply for reply in replies if reply.host_tokens]
    figures = {
        "Tokens hit, %": f"{100 * sum(r.cached_tokens for r in replies) / sent:.1f}",
        "on the host": f"{100 * sum(r.host_tokens for r in replies) / sent:.1f}",
    }
    if loaded:
        first_token_s = median(reply.first_token_s for reply in loaded)
        figures["First token after a load, s"] = f"{first_token_s:.3f}"
    # Only a GPU times its copies.
    if seconds := sum(samples(server, "sglang:load_back_duration_seconds_sum")):
        moved_bytes = sum(samples(server, "sglang:load_back_bytes_total"))
        figures["Loads, GB/s"] = f"{moved_bytes / seconds / 1e9:.1f}"
    return Revisit([reply.output for reply in replies], figures)
