"""How many more tokens a shared host tier holds in the RAM that stock would use."""

# Every rank pins the whole pool. For each 4 KiB, the driver then keeps 16 bytes and the
# kernel 8.
PAGE_TABLE_SHARE = 24 / 4096
# What every rank keeps for a host token: SGLang's free list (9), the tree's key and
# slot (16), and our history and rankings (7).
BOOKKEEPING_BYTES = 32


def host_growth(ranks: int, shared_bytes: float, private_bytes: float = 0) -> float:
    """Returns the tier's tokens over stock's, when `ranks` share one copy.

    A token takes `shared_bytes` once, and `private_bytes` on every rank.
    """
    own_bytes = private_bytes + BOOKKEEPING_BYTES
    own_bytes += (shared_bytes + private_bytes) * PAGE_TABLE_SHARE
    return ranks * (shared_bytes + own_bytes) / (shared_bytes + ranks * own_bytes)
