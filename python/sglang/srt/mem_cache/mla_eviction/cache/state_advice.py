"""Tells the operator of a hybrid when its state slots choose most of the victims."""

import logging

logger = logging.getLogger(__name__)


class StateAdvice:
    """Warns once, when state evictions have freed a pool more than the others."""

    def __init__(self, pool_tokens: int, applies: bool):
        self._pool_tokens, self._is_due = pool_tokens, applies
        # Of the latents that have left: those that went with a state, less the others.
        self._excess_tokens = 0

    def count(self, freed_tokens: int, for_a_state: bool) -> None:
        self._excess_tokens += freed_tokens if for_a_state else -freed_tokens
        self._excess_tokens = max(self._excess_tokens, 0)
        if self._is_due and self._excess_tokens > self._pool_tokens:
            self._is_due = False
            logger.warning(
                "MLA-aware eviction: the recurrent state slots fill before the latents "
                "do, so LRU chooses most victims. Add --radix-eviction-policy "
                "state_cost, or raise --mamba-full-memory-ratio."
            )
