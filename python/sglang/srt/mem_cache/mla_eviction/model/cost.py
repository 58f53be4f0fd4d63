"""The compute that a cached token saves."""

from __future__ import annotations

import msgspec


class PrefillCost(msgspec.Struct, frozen=True, kw_only=True):
    """FLOPs to prefill one token, as a function of the context before it."""

    per_token: int
    # Dense attention, or DSA's indexer: paid for each token of context.
    per_context_token: int
    # DSA's attention: paid for at most `top_k` tokens of context.
    per_selected_token: int = 0
    top_k: int = 0

    def weighted(self, weight: float) -> PrefillCost:
        """Returns a copy whose depth-dependent terms are scaled by `weight`."""
        return msgspec.structs.replace(
            self,
            per_context_token=round(weight * self.per_context_token),
            per_selected_token=round(weight * self.per_selected_token),
        )

    def at_depth(self, depth: int) -> int:
        return (
            self.per_token
            + self.per_context_token * depth
            + self.per_selected_token * min(depth, self.top_k)
        )

    def of_prefix(self, tokens: int) -> int:
        """Sums `at_depth` over the first `tokens` positions."""
        below = min(tokens, self.top_k)
        selected = below * (below - 1) // 2 + (tokens - below) * self.top_k
        return (
            self.per_token * tokens
            + self.per_context_token * (tokens * (tokens - 1) // 2)
            + self.per_selected_token * selected
        )
