"""How many more tokens a shared host tier holds in the RAM that stock would use."""

from typing import NamedTuple

# The RAM that one rank spends on pinning a byte, in the kernel's page tables and the
# driver's. On an H200 machine that was 56 bytes for each 4 KiB.
PINNING_RAM_SHARE = 56 / 4096
# The device memory that it spends, which was 8 bytes for each 4 KiB.
PINNING_DEVICE_SHARE = 8 / 4096
# What every rank keeps for a host token: SGLang's free list (9), the tree's key and
# slot (16), and our history and rankings (7).
BOOKKEEPING_BYTES = 32
# A conversation whose client does not send the answers back needs two recurrent states:
# one where its last prompt left the one before, and one where its last answer ended.
STATES_PER_CONTEXT = 2
# Assumed where the config gives no `context_tokens`.
DEFAULT_CONTEXT_TOKENS = 65_536


class Growth(NamedTuple):
    """A shared tier's tokens over stock's."""

    factor: float
    # What keeps the factor below what the RAM allows, if anything does.
    limit: str = ""


def host_growth(
    ranks: int,
    shared_bytes: float,
    private_bytes: float = 0,
    pinning_share: float = PINNING_RAM_SHARE,
) -> float:
    """Returns the tier's tokens over stock's, when `ranks` share one copy.

    A token takes `shared_bytes` once, and `private_bytes` on every rank. Every rank
    pins both.
    """
    own_bytes = private_bytes + BOOKKEEPING_BYTES
    own_bytes += (shared_bytes + private_bytes) * pinning_share
    return ranks * (shared_bytes + own_bytes) / (shared_bytes + ranks * own_bytes)


class HybridTier(NamedTuple):
    """A hybrid's host pools under stock, beside its pools on the device."""

    tokens: float
    state_slots: float
    device_tokens: int
    device_state_slots: int
    # Of a token's latents, and of one rank's part of a recurrent state.
    token_bytes: float
    state_bytes: int

    def state_growth(self, growth: float, context_tokens: int | None) -> float:
        """Returns the state slots over stock's at which both pools fill together.

        `growth` is that of the tokens if the slots keep stock's number. Without
        `context_tokens`, neither pool gets smaller than stock's.
        """
        slot_tokens = self._tokens_per_slot(growth)
        ram_tokens = growth * self.tokens + slot_tokens * self.state_slots
        length = context_tokens or DEFAULT_CONTEXT_TOKENS
        slots = ram_tokens / (length / STATES_PER_CONTEXT + slot_tokens)
        least_tokens, least_slots = self.tokens, self.state_slots
        if context_tokens is not None:
            # A value that is far off must still leave both pools usable.
            least_tokens = min(least_tokens, self.device_tokens) / 2
            least_slots = min(least_slots, self.device_state_slots)
        most_slots = (ram_tokens - least_tokens) / slot_tokens
        return max(min(slots, most_slots), least_slots) / self.state_slots

    def token_growth(self, growth: float, state_growth: float) -> float:
        """Returns the tokens over stock's that the RAM holds beside those slots."""
        more_slots = (state_growth - 1) * self.state_slots
        return growth - more_slots * self._tokens_per_slot(growth) / self.tokens

    def _tokens_per_slot(self, growth: float) -> float:
        """The shared tokens that fit in the RAM of one slot, which every rank keeps."""
        return growth * self.state_bytes / (self.token_bytes + BOOKKEEPING_BYTES)


def hybrid_contexts(tokens: int, state_slots: int, context_tokens: int) -> int:
    """Counts the contexts that a pair of pools holds."""
    return min(tokens // context_tokens, state_slots // STATES_PER_CONTEXT)
