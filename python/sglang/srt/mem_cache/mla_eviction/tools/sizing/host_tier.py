"""Converts between a host tier's tokens and SGLang's --hicache-ratio."""

# SGLang's.
DEFAULT_HOST_RATIO = 2


def host_tokens_at(ratio: float, pool_tokens: int, page: int) -> int:
    """Sizes the tier as SGLang does, which rounds down to a page and adds one."""
    return (int(ratio * pool_tokens) // page + 1) * page


def host_ratio_for(host_tokens: int, pool_tokens: int, page: int) -> float:
    """Inverts `host_tokens_at`. Half a page less is safe from rounding errors."""
    return (max(host_tokens, page) - page / 2) / pool_tokens
