"""Show what a model's latents take and cost. With --node, or SGLang's own flags, also
estimate how many contexts a node holds. Needs no GPU or weights."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import msgspec

from ...plugin.compatibility import check_seams, check_sglang_version
from ..isolation import isolated
from ..reports import JSON_VERSION, Json
from ..reports.plan_report import describe
from ..simulate.hardware import DEFAULT_NODE, NODES
from ..simulate.seams import check_simulator_seams
from .options import (
    Add,
    add_context_tokens,
    add_host_ram,
    add_model,
    launch_words,
    number,
    require_model,
    show,
)
from .storage_options import add_storage_size, storage_of

MAX_MEMORY_GIB = 1 << 20
_MEMORY_GIB, _KV_DTYPE = 40.0, "bf16"
# SGLang's names for our short ones.
_LONG_DTYPES = {"fp8": "fp8_e4m3", "fp4": "fp4_mx_block16"}


def add_arguments(add: Add) -> None:
    add_model(add)
    add(
        "--kv-dtype",
        help="of the pool: bf16, fp8, fp4, or a value of SGLang's --kv-cache-dtype; by "
        f"default {_KV_DTYPE}, or for a node what SGLang would choose",
    )
    add(
        "--memory-gib",
        type=number(float, 0, MAX_MEMORY_GIB),
        help="KV memory on one GPU, which sets the pool of its data-parallel rank; by "
        f"default {_MEMORY_GIB:g}, or for a node what the weights leave",
    )
    add(
        "--node",
        choices=NODES,
        help=f"the kind of GPU; {DEFAULT_NODE} if only SGLang's flags are given",
    )
    add_host_ram(add)
    add_storage_size(add)
    add_context_tokens(add, "the length of the contexts that are counted")
    add(
        "--agents",
        type=number(int, 1, 10**9),
        metavar="N",
        help="rank the layouts for this many agents on the node, and recommend one; "
        "with --storage-gb, also those with a disk",
    )


def takes_sglang_flags(_: argparse.Namespace) -> bool:
    return True


def run(options: argparse.Namespace, sglang_flags: Sequence[str]) -> int:
    report: Json = {"version": JSON_VERSION, "model": options.model_path}
    own = options.node, options.host_ram_gb, options.context_tokens, options.config
    try:
        check_sglang_version()
        check_seams()
    except ValueError as reason:
        report |= {"active": False, "reason": str(reason)}
    else:
        if sglang_flags or any(own) or options.storage_gb or options.agents:
            with isolated():
                report |= _plan_node(options, sglang_flags)
        else:
            report |= _plan_model(options)
    show(options, report, describe(report))
    return 0


def _plan_model(options: argparse.Namespace) -> Json:
    from ..planning.latents import plan

    require_model(options.model_path)
    memory_gib = _MEMORY_GIB if options.memory_gib is None else options.memory_gib
    return plan(options.model_path, options.kv_dtype or _KV_DTYPE, memory_gib)


def _plan_node(options: argparse.Namespace, sglang_flags: Sequence[str]) -> Json:
    check_simulator_seams()
    from ..planning.latents import plan
    from ..planning.node import plan_node, read_flags
    from ..sizing.launch_plan import Machine
    from ..sizing.model_config import NotMLA

    words = launch_words(options, sglang_flags)
    if dtype := options.kv_dtype:
        words += "--kv-cache-dtype", _LONG_DTYPES.get(dtype, dtype)
    line = read_flags(words)
    model = require_model(options.model_path or line.given.model_path)
    storage_gb = options.storage_gb or 0.0
    # With --agents, a disk that the line does not name is one more choice.
    if line.given.hicache_storage_backend or not options.agents:
        storage_gb = storage_of(options, line.given).size_gb
    node = options.node or DEFAULT_NODE
    machine = Machine(node, options.host_ram_gb, options.memory_gib, storage_gb)
    try:
        found = plan_node(model, line, machine, options.context_tokens, options.agents)
    except NotMLA as reason:
        return {"model": model, "active": False, "reason": str(reason)}
    first = next(layout.sizes for layout in found.layouts if layout.sizes)
    latents = plan(model, first.kv_dtype, first.pool_gib, first.kernels)
    # A draft's rows, a window or recurrent states may take some of that memory.
    latents["tokens_that_fit"] = first.pool_tokens
    return {"model": model, **latents, "estimated": True, **msgspec.to_builtins(found)}
