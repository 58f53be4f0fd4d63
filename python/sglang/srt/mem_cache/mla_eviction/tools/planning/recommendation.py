"""Ranks the layouts for a number of agents, with the flag and without."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import msgspec

from .layout import Layout

# Contexts vary in length and grow, and sub-agents add contexts of their own. So a cache
# with room for only one context per agent already thrashes.
_CONTEXTS_PER_AGENT = 1.5
# The estimates are too rough to rank layouts whose times are within this ratio.
_TIE_RATIO = 1.1


class Choice(msgspec.Struct, frozen=True, kw_only=True):
    layout: str
    # "stock" or "ours".
    side: str
    contexts_kept: int
    keeps_all: bool
    round_s: float | None
    ranks: int


class Recommendation(msgspec.Struct, frozen=True, kw_only=True):
    agents: int
    contexts_needed: int
    # The recommended layout and side. If no layout keeps enough contexts, this is the
    # layout that keeps the most.
    layout: str
    side: str
    verdict: str
    ranking: list[Choice]


def recommend(layouts: Sequence[Layout], agents: int) -> Recommendation:
    """Layouts that keep every context rank first, ordered by speed. A tie goes to the
    earlier layout, which has the simpler tiers."""
    needed = math.ceil(_CONTEXTS_PER_AGENT * agents)
    ranking = sorted(_choices(layouts, needed), key=_order)
    best = ranking[0]
    stock = next(choice for choice in ranking if choice.side == "stock")
    if not best.keeps_all:
        best = next(choice for choice in ranking if choice.side == "ours")
        verdict = _none_fits(best, needed)
    elif stock.keeps_all and _order(stock)[1] <= _TIE_RATIO * _order(best)[1]:
        best = stock
        verdict = f"Stock SGLang is enough, as {stock.layout}."
        if stock.ranks > 1:
            verdict += (
                " It needs the flag or a router to keep each session on its rank."
            )
    else:
        verdict = f"Run {best.layout}, with the flag. "
        if stock.keeps_all:
            verdict += f"Stock's best, {stock.layout}, keeps enough too but is slower."
        else:
            verdict += f"Stock keeps at most {stock.contexts_kept:,} contexts."
    verdict += (
        f" {agents:,} agents are assumed to need room for {needed:,} contexts. Check "
        "this advice with the `simulate` command below."
    )
    return Recommendation(
        agents=agents,
        contexts_needed=needed,
        layout=best.layout,
        side=best.side,
        verdict=verdict,
        ranking=ranking,
    )


def _choices(layouts: Sequence[Layout], needed: int) -> Iterator[Choice]:
    stock_lines = set()
    for layout in layouts:
        for name, side in (("stock", layout.stock), ("ours", layout.ours)):
            # Layouts that differ only in our config are the same for stock.
            if side is None or layout.sizes is None or side.launch_line in stock_lines:
                continue
            stock_lines.add(side.launch_line)
            kept = side.contexts_cached + side.contexts_added_by_storage
            yield Choice(
                layout=layout.name,
                side=name,
                contexts_kept=kept,
                keeps_all=kept >= needed,
                round_s=side.round_s,
                ranks=layout.sizes.ranks,
            )


def _order(choice: Choice) -> tuple[bool, float]:
    if choice.keeps_all and choice.round_s is not None:
        return False, choice.round_s
    return True, -choice.contexts_kept


def _none_fits(most: Choice, needed: int) -> str:
    if not most.contexts_kept:
        return "Warning: no layout keeps even one context. Use larger GPUs, or more."
    return (
        f"Warning: no layout keeps every context. With the flag, {most.layout} keeps "
        f"the most, {most.contexts_kept:,}, and holds the other agents back. Use "
        f"{math.ceil(needed / most.contexts_kept):,} such nodes, or plan a larger disk "
        "with --storage-gb."
    )
