"""Warns when a hybrid model runs out of state slots before it runs out of latents."""

import logging

logger = logging.getLogger(__name__)


class StateAdvice:
    """Warns once, when evictions for state slots have freed one pool's worth of tokens
    more than all other evictions."""

    def __init__(self, pool_tokens: int, applies: bool):
        self._pool_tokens, self._is_due = pool_tokens, applies
        # Latent tokens that were evicted to free a state slot, minus all other evicted
        # latent tokens.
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
