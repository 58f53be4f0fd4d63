"""How many more tokens a shared host tier holds in the RAM of per-rank pools.

"Stock" means SGLang without sharing, where each rank has its own copy of the pools.
"""

from typing import NamedTuple

# The RAM that one rank spends per pinned byte, on the kernel's and the driver's page
# tables. Measured on an H200 machine: 56 bytes for each 4 KiB.
PINNING_RAM_SHARE = 56 / 4096
# The device memory that one rank spends per pinned byte: 8 bytes for each 4 KiB.
PINNING_DEVICE_SHARE = 8 / 4096
# The bytes that every rank keeps per host token: SGLang's free list (9), the tree's key
# and slot (16), and an eviction policy's history and rankings (7).
BOOKKEEPING_BYTES = 32
# A conversation whose client does not send the answers back needs two recurrent states:
# one where its last prompt diverged from the previous turn, and one at the end of its
# last answer.
STATES_PER_CONTEXT = 2
# The context length to assume if the operator gives no `context_tokens`.
DEFAULT_CONTEXT_TOKENS = 65_536


class Growth(NamedTuple):
    """The ratio of a shared tier's tokens to stock's."""

    factor: float
    # Names the limit that keeps the factor below what the RAM allows, if there is one.
    limit: str = ""


def host_growth(
    ranks: int,
    shared_bytes: float,
    private_bytes: float = 0,
    pinning_share: float = PINNING_RAM_SHARE,
) -> float:
    """Returns the ratio of the tier's tokens to stock's, when `ranks` share one copy.

    A token takes `shared_bytes` once, and `private_bytes` on every rank. Every rank
    pins both.
    """
    own_bytes = private_bytes + BOOKKEEPING_BYTES
    own_bytes += (shared_bytes + private_bytes) * pinning_share
    return ranks * (shared_bytes + own_bytes) / (shared_bytes + ranks * own_bytes)


class HybridTier(NamedTuple):
    """The sizes of a hybrid model's host pools under stock, and of its device pools."""

    tokens: float
    state_slots: float
    device_tokens: int
    device_state_slots: int
    # The bytes of one token's latents, and of one rank's part of a recurrent state.
    token_bytes: float
    state_bytes: int

    def state_growth(self, growth: float, context_tokens: int | None) -> float:
        """Returns the growth factor of the state slots that fills both pools together.

        `growth` is the tokens' growth factor if the number of slots stays as in stock.
        Without `context_tokens`, neither pool gets smaller than stock's.
        """
        slot_tokens = self._tokens_per_slot(growth)
        ram_tokens = growth * self.tokens + slot_tokens * self.state_slots
        length = context_tokens or DEFAULT_CONTEXT_TOKENS
        slots = ram_tokens / (length / STATES_PER_CONTEXT + slot_tokens)
        least_tokens, least_slots = self.tokens, self.state_slots
        if context_tokens is not None:
            # Both pools must stay usable even if `context_tokens` is far off.
            least_tokens = min(least_tokens, self.device_tokens) / 2
            least_slots = min(least_slots, self.device_state_slots)
        most_slots = (ram_tokens - least_tokens) / slot_tokens
        return max(min(slots, most_slots), least_slots) / self.state_slots

    def token_growth(self, growth: float, state_growth: float) -> float:
        """Returns the tokens' growth factor once the slots grow by `state_growth`."""
        more_slots = (state_growth - 1) * self.state_slots
        return growth - more_slots * self._tokens_per_slot(growth) / self.tokens

    def _tokens_per_slot(self, growth: float) -> float:
        """The shared tokens that fit in the RAM that one slot takes on all ranks."""
        return growth * self.state_bytes / (self.token_bytes + BOOKKEEPING_BYTES)


def hybrid_contexts(tokens: int, state_slots: int, context_tokens: int) -> int:
    """Counts the contexts that a pair of pools holds."""
    return min(tokens // context_tokens, state_slots // STATES_PER_CONTEXT)
