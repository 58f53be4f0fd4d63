"""From a launch line to the ranks of a node, and what their passes yield."""

from __future__ import annotations

import argparse
from typing import Any

from .hardware import Speculation

MAX_RANKS = 64
# What SGLang chooses for a DeepSeek-style MTP layer.
_DRAFT_STEPS = 3


def node_fields(
    given: argparse.Namespace, router: str | None, acceptance_length: float | None
) -> dict[str, Any]:
    """Those of `Setup`."""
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
        "in_step": given.attn_dp_size,
        "gpus_per_replica": gpus,
        "routing": router or method,
        "speculation": _speculation(given, acceptance_length),
    }


def _speculation(given: argparse.Namespace, length: float | None) -> Speculation:
    if length is None:
        if given.speculative_algorithm:
            raise ValueError(
                "--speculative-algorithm needs --acceptance-length: the tokens that a "
                "request gains in a pass, which the server logs as `accept len`."
            )
        return Speculation()
    steps = given.speculative_num_steps or _DRAFT_STEPS
    verified = given.speculative_num_draft_tokens or steps + 1
    if not 1 <= length <= min(verified, steps + 1):
        raise ValueError(
            f"--acceptance-length must be from 1 to {min(verified, steps + 1)}, with "
            f"{steps} draft steps and {verified} tokens verified."
        )
    return Speculation(length, steps, verified)
