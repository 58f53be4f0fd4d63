"""From a launch line to the ranks of a node."""

from __future__ import annotations

import argparse
from typing import Any

MAX_RANKS = 64


def node_fields(given: argparse.Namespace, router: str | None) -> dict[str, Any]:
    """Those of `Scenario`."""
    if given.dp_size * given.attn_dp_size > MAX_RANKS:
        raise ValueError(f"A simulation has at most {MAX_RANKS} data-parallel ranks.")
    # The default of 1 says nothing, since --node stands for eight GPUs.
    gpus = given.tp_size if given.tp_size > 1 else 8
    if gpus % given.attn_dp_size:
        raise ValueError(f"--attn-dp-size must divide the {gpus} GPUs of a replica.")
    if given.load_balance_method == "follow_bootstrap_room":
        raise ValueError("Cannot simulate follow_bootstrap_room: there are no rooms.")
    method = given.load_balance_method.replace("auto", "round_robin")
    return {
        "replicas": given.dp_size,
        "attn_dp_size": given.attn_dp_size,
        "gpus_per_replica": gpus,
        "routing": router or method,
    }
