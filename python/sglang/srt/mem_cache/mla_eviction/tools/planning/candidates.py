"""The layouts that `plan` tries for a launch line that names no parallelism."""

from __future__ import annotations

import json
from typing import NamedTuple

from sglang.srt.configs.model_config import is_deepseek_dsa

from ...config import CONFIG_FLAG, parse_config
from ..simulate.flag_parsing import Parsed, parse
from ..sizing.launch_plan import Machine, wants_host_tier
from ..sizing.model_config import load_mla_model
from ..sizing.nodes import NODE_MEMORY

_HOST = "--enable-hierarchical-cache"
_WRITE_BACK = "--hicache-write-policy", "write_back"
_DISK = "--hicache-storage-backend", "fast_file"


class Candidate(NamedTuple):
    line: Parsed
    # Whether `plan` chooses the host tier's size, which then fills the RAM.
    fills_ram: bool = False
    # A name suffix, to tell apart candidates with the same parallelism.
    variant: str = ""

    @property
    def name(self) -> str:
        given = self.line.given
        name = f"TP{given.tp_size}"
        if given.attn_dp_size > 1:
            name += f" with DP{given.attn_dp_size} attention"
        if given.dcp_size > 1:
            name += f" with DCP{given.dcp_size}"
        if given.dp_size > 1:
            name = f"{given.dp_size} replicas of {name}"
        return name + self.variant


def candidates(
    model_path: str, line: Parsed, machine: Machine, adds_host: bool, has_variants: bool
) -> list[list[Candidate]]:
    """Returns a group of candidates each for TP, DP attention and DCP, on all of a
    node's GPUs. With `has_variants`, a group also has the other possible host and
    storage tiers."""
    gpus = str(NODE_MEMORY[machine.node].gpus)
    is_sparse = is_deepseek_dsa(load_mla_model(model_path).hf_config)
    words, groups = line.words_without({"model_path"}), []
    may_add_disk = machine.storage_gb and not line.given.hicache_storage_backend
    for more in ((), ("--attn-dp-size", gpus), ("--dcp-size", gpus)):
        # With sparse attention, SGLang has no HiCache under DCP on NVIDIA's GPUs.
        fills_ram = adds_host and not (is_sparse and "--dcp-size" in more)
        base = ["--tp-size", gpus, *more, *words, *[_HOST] * fills_ram]
        # With storage, keep SGLang's default of write-through, so that the cache
        # survives a crash.
        is_set = line.named & {"hicache_write_policy", "hicache_storage_backend"}
        ram = [*base, *(_WRITE_BACK if fills_ram and not is_set else ())]
        groups.append(group := [Candidate(parse(ram), fills_ram)])
        if not (has_variants and wants_host_tier(group[0].line.given)):
            continue
        if (
            not more
            and parse_config(line.given.mla_eviction_config).host_sharing is None
        ):
            one_copy = with_config(group[0].line, host_sharing="machine")
            group.append(Candidate(one_copy, fills_ram, ", one copy for the machine"))
        if may_add_disk:
            group.append(Candidate(parse([*base, *_DISK]), fills_ram, ", with a disk"))
    return groups


def with_config(line: Parsed, **keys: object) -> Parsed:
    """Returns the launch line with `keys` added to its --mla-eviction-config."""
    config = json.loads(line.given.mla_eviction_config or "{}") | keys
    words = line.words_without({"mla_eviction_config"})
    return parse([*words, CONFIG_FLAG, json.dumps(config)])
