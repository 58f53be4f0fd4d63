"""How many more tokens a shared host tier holds in the RAM that stock would use."""

# The RAM that one rank spends on pinning a byte, in the kernel's page tables and the
# driver's. On an H200 machine that was 56 bytes for each 4 KiB.
PINNING_RAM_SHARE = 56 / 4096
# The device memory that it spends, which was 8 bytes for each 4 KiB.
PINNING_DEVICE_SHARE = 8 / 4096
# What every rank keeps for a host token: SGLang's free list (9), the tree's key and
# slot (16), and our history and rankings (7).
BOOKKEEPING_BYTES = 32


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
