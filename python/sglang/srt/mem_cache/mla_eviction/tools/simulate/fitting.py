"""Fits the hardware figures to passes whose time is known."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.optimize import nnls

from .hardware import Hardware, ModelCosts, Speculation, Work, step_seconds

_RATES = ("prefill_tflops", "attention_tflops", "decode_tflops", "memory_gb_s")
# The smallest and largest figures that `Hardware` accepts.
_LEAST, _MOST = 1e-6, 1e9


class Timed(NamedTuple):
    passes: Sequence[Work]
    seconds: float


def fit(
    costs: ModelCosts,
    samples: Sequence[Timed],
    host_gb_s: float,
    relative: bool = True,
    attn_dp_size: int = 1,
    prices_hits: bool = False,
) -> tuple[Hardware, np.ndarray]:
    """Returns the least-squares figures, and each sample's relative error.

    With `prices_hits`, also fits `prefill_pass_ms` and `prefix_attention_tflops`, which
    make a cache hit save less time than its FLOPs suggest.
    """
    rates = _RATES + ("indexer_tflops",) * bool(costs.prefill.top_k)
    fixed = ("pass_ms", "prefill_pass_ms") if prices_hits else ("pass_ms",)
    rates += ("prefix_attention_tflops",) * prices_hits
    free = Hardware(
        pass_ms=0, sync_ms=0, host_gb_s=host_gb_s, **dict.fromkeys(rates, np.inf)
    )
    # A pass's time is linear in each fixed cost, and in the inverse of each rate.
    units = [msgspec.structs.replace(free, **{name: 1}) for name in (*fixed, *rates)]

    def term(unit: Hardware, passes: Sequence[Work]) -> float:
        return sum(
            step_seconds(unit, costs, Speculation(), attn_dp_size, [w]) for w in passes
        )

    terms = np.array([[term(unit, passes) for unit in units] for passes, _ in samples])
    seconds, scale = np.array([sample.seconds for sample in samples]), terms.max(axis=0)
    scale[scale == 0] = 1
    per = seconds if relative else np.ones_like(seconds)
    weights = nnls(terms / scale / per[:, None], seconds / per)[0] / scale
    fixed_ms, inverses = np.split(weights, [len(fixed)])
    values = np.clip([*fixed_ms, *(1 / np.maximum(inverses, 1 / _MOST))], _LEAST, _MOST)
    figures = zip((*fixed, *rates), values, strict=True)
    rounded = {name: float(f"{value:.3g}") for name, value in figures}
    # Under DP attention, the measured pass_ms already includes the ranks' sync.
    rounded["sync_ms"] = _LEAST
    return msgspec.structs.replace(free, **rounded), terms @ weights / seconds - 1
