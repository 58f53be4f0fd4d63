"""Starts a real server with two CPU ranks and HiCache, without and with the flag, and
compares the tokens that their host tiers hold and the RAM that they take."""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchlib import cli, host_tier
from benchlib.server import serve

from sglang.srt.mem_cache.host_memory import available_host_memory_bytes
from sglang.srt.mem_cache.pool_host.base import HICACHE_HOST_MEMORY_RESERVE_BYTES
from sglang_cpu_platform.model import build_tiny_model
from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.tools.cli.options import number

RANKS, POOL_TOKENS = 2, 2048
FLAGS = ("--tp-size", RANKS, "--max-total-tokens", POOL_TOKENS, "--page-size", 16)
FLAGS += ("--enable-hierarchical-cache", "--enable-metrics", "--skip-tokenizer-init")
# The server's processes, before they have a host tier.
SERVER_BYTES = 4e9


class Measured(NamedTuple):
    host_tokens: int
    ram_bytes: int
    outputs: list[list[int]]


def missing_gb(hicache_size: int) -> float:
    """How much more free RAM SGLang would ask for, since it leaves some untouched."""
    needed = RANKS * hicache_size * 1e9 + SERVER_BYTES
    needed += HICACHE_HOST_MEMORY_RESERVE_BYTES
    return max(needed - available_host_memory_bytes(), 0) / 1e9


def measure(model: Path, label: str, *flags: object) -> Measured:
    print(f"Starting SGLang with {RANKS} ranks ({label}) ...", flush=True)
    with serve(model, *FLAGS, *flags, env=host_tier.one_core_a_rank()) as server:
        outputs, figures = host_tier.revisit(server, POOL_TOKENS, 2 * POOL_TOKENS)
        if not float(figures["on the host"]):
            sys.exit(f"FAILED: nothing was loaded from the host.\n{server.log}")
        tokens, ram_bytes = host_tier.host_tokens(server), host_tier.ram_bytes(server)
        return Measured(tokens, ram_bytes, outputs)


def compare(model: Path, hicache_size: int) -> str:
    size = "--hicache-size", hicache_size
    stock = measure(model, "stock", *size)
    ours = measure(model, "with the flag", *size, FLAG)
    if stock.outputs != ours.outputs:
        sys.exit("FAILED: the outputs differ.")
    lines = [
        f"{RANKS} tensor-parallel ranks, with --hicache-size {hicache_size}",
        f"{'':24}{'stock':>10}{'with the flag':>16}{'ratio':>8}",
    ]
    for name, before, after in (
        ("Host tokens", stock.host_tokens, ours.host_tokens),
        ("Server's RAM by PSS, MB", stock.ram_bytes / 1e6, ours.ram_bytes / 1e6),
    ):
        lines += [f"{name:24}{before:>10,.0f}{after:>16,.0f}{after / before:>7.2f}x"]
    return "\n".join([*lines, f"All {len(ours.outputs)} outputs are identical."])


def host_memory(*, hicache_size=2):
    if gb := missing_gb(hicache_size):
        raise ValueError(f"This needs {gb:.1f} GB more of free RAM.")
    with tempfile.TemporaryDirectory() as folder:
        print(f"\n{compare(build_tiny_model(Path(folder)), hicache_size)}")


if __name__ == "__main__":
    size = {"type": number(int, 1), "help": "GB for each rank; default: %(default)s"}
    cli.main(host_memory, hicache_size=size)
