"""Time a few requests on an idle server, and print simulate's --hardware for it."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Sequence

import msgspec

from ...plugin.compatibility import check_sglang_version
from ..reports import JSON_VERSION
from ..simulate.hardware import DEFAULT_NODE, NODES
from .options import MODEL_HELP, Add, add_kv_dtype, add_server_url, show

# The probe cannot measure these figures, so `simulate` keeps the values of its --node.
_UNMEASURED = ("host_gb_s", "draft_ms", "dcp_ms", "dcp_prefill_us")


def add_arguments(add: Add) -> None:
    add("--model-path", required=True, help=MODEL_HELP)
    add_kv_dtype(add)
    add_server_url(add)


def run(options: argparse.Namespace, _: Sequence[str]) -> int:
    check_sglang_version()
    from ..calibrate import Probe, read_limits
    from ..simulate.fitting import fit
    from ..sizing.sizes import model_costs
    from ..validate import HttpServer

    costs = model_costs(options.model_path, options.kv_dtype)
    server = HttpServer(options.server_url, os.environ.get("SGLANG_API_KEY"))
    limits = read_limits(server)
    samples = Probe(server, limits).samples()
    host_gb_s = NODES[DEFAULT_NODE].hardware.host_gb_s
    hardware, errors = fit(
        costs, samples, host_gb_s, attn_dp_size=limits.attn_dp_size, prices_hits=True
    )
    left_out = (*_UNMEASURED, *(("sync_ms",) if limits.attn_dp_size == 1 else ()))
    figures = {
        name: value
        for name, value in msgspec.structs.asdict(hardware).items()
        if name not in left_out and value is not None
    }
    mean, largest = 100 * float(abs(errors).mean()), 100 * float(abs(errors).max())
    report = {"version": JSON_VERSION, "hardware": figures}
    report |= {"mean_misfit_pct": mean, "largest_misfit_pct": largest}
    text = (
        f"--hardware '{json.dumps(figures)}'\n\nThese figures fit {len(samples)} "
        f"timings with a mean error of {mean:.0f}%, and {largest:.0f}% at most."
    )
    show(options, report, text)
    return 0
