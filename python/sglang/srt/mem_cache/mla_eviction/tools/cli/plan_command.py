"""Show what a model's latents take and cost. Needs no weights."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from ...plugin import check_seams, check_sglang_version
from ..reports import JSON_VERSION
from ..reports.plan_report import describe
from .options import MODEL_HELP, Add, add_kv_dtype, number, show

MAX_MEMORY_GIB = 1 << 20


def add_arguments(add: Add) -> None:
    add("--model-path", required=True, help=MODEL_HELP)
    add_kv_dtype(add)
    add(
        "--memory-gib",
        type=number(float, 0, MAX_MEMORY_GIB),
        default=40.0,
        help="KV memory on one GPU, which sets the pool of its data-parallel rank",
    )


def run(options: argparse.Namespace, _: Sequence[str]) -> int:
    report: dict[str, object] = {"version": JSON_VERSION, "model": options.model_path}
    try:
        check_sglang_version()
        check_seams()
    except ValueError as reason:
        report |= {"active": False, "reason": str(reason)}
    else:
        from ..plan import plan

        report |= plan(options.model_path, options.kv_dtype, options.memory_gib)
    show(options, report, describe(report))
    return 0
