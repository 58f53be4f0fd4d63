"""What an operator reads from a run's timeline."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np

from ...policy.cost import PrefillCost
from ...traces.lengths import LENGTH_CLASSES, length_class
from .clients import Timeline


class Figures(msgspec.Struct, kw_only=True):
    """Of the requests that were served. Times count from when one was sent."""

    requests: int
    flops_saved_pct: float
    turn_s: float
    first_token_s: float
    first_token_median_s: float
    first_token_p99_s: float
    first_token_max_s: float


class Summary(Figures, kw_only=True):
    # By SGLang, as with --max-queued-requests. They count in no figure.
    aborted: int
    turns_per_min: float
    by_prompt_length: dict[str, Figures]


def summarize(timeline: Timeline, cost: PrefillCost) -> Summary:
    served, prompts = ~timeline.aborted, timeline.prompt_tokens.tolist()
    if not served.any():
        raise ValueError("With these flags SGLang aborts every request.")
    whole_flops = np.array([float(cost.of_prefix(tokens)) for tokens in prompts])

    def figures(rows: np.ndarray) -> dict[str, Any]:
        waits = timeline.first_token_s[rows] - timeline.sent_s[rows]
        redone = timeline.prefill_flops[rows].sum() / whole_flops[rows].sum()
        return {
            "requests": len(waits),
            "flops_saved_pct": float(100 * (1 - redone)),
            "turn_s": float((timeline.ended_s - timeline.sent_s)[rows].mean()),
            "first_token_s": float(waits.mean()),
            "first_token_median_s": float(np.median(waits)),
            "first_token_p99_s": float(np.percentile(waits, 99)),
            "first_token_max_s": float(waits.max()),
        }

    classes = np.array([length_class(tokens) for tokens in prompts])
    minutes = (timeline.ended_s.max() - timeline.sent_s.min()) / 60
    return Summary(
        **figures(served),
        aborted=int(timeline.aborted.sum()),
        turns_per_min=float(served.sum() / minutes),
        by_prompt_length={
            name: Figures(**figures(rows))
            for name in LENGTH_CLASSES
            if (rows := served & (classes == name)).any()
        },
    )
