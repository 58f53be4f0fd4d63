"""Converts between a host tier's tokens and SGLang's --hicache-ratio."""

# SGLang's default --hicache-ratio.
DEFAULT_HOST_RATIO = 2


def host_tokens_at(ratio: float, pool_tokens: int, page: int) -> int:
    """Sizes the tier as SGLang does, which rounds down to a page and adds one."""
    return (int(ratio * pool_tokens) // page + 1) * page


def host_slots_at(ratio: float, state_slots: int) -> int:
    """Sizes a hybrid's host pool of recurrent states, whose pages have one slot."""
    return state_slots and host_tokens_at(ratio, state_slots, 1)


def host_ratio_for(host_tokens: int, pool_tokens: int, page: int) -> float:
    """Inverts `host_tokens_at`. Subtracting half a page avoids rounding errors."""
    return (max(host_tokens, page) - page / 2) / pool_tokens
