"""The census kernel: counts each row's pages, and which of them no other row has.

One pass suffices because each page has a scratch word, to which a row atomically adds
2^16 plus the row's id. The row that finds the word zero is the page's first holder, and
counts the page as exclusive. The second row reads the first holder's id from the word,
and decrements that holder's count. The totals do not depend on the order of the rows.
"""

import torch
import triton
import triton.language as tl

from .twin import COLUMNS

# Ids take 15 bits, and this many holders of one page cannot overflow its word.
MAX_ROWS = 1 << 14
BLOCK = 1024
_COLUMNS = tl.constexpr(COLUMNS)


# Specialisation is off, so that the trial launch at start-up compiles the only variant.
# ROCm would otherwise specialise a pointer on whether its tensor is within 2 GiB.
@triton.jit(
    do_not_specialize=["slots_ptr", "row_stride", "page_size", "pool_pages"],
    do_not_specialize_on_alignment=["holders_ptr"],
)
def _census_kernel(
    slots_ptr: tl.tensor,  # [rows, width]: the slot of each token
    batch_ptr: tl.tensor,  # [requests, 3]: row, allocated tokens, locked tokens
    result_ptr: tl.tensor,  # [requests, COLUMNS], zeroed
    holders_ptr: tl.tensor,  # [pool_pages], zeroed
    row_stride: int,
    page_size: int,
    pool_pages: int,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    start = tl.program_id(1) * BLOCK
    tokens = tl.load(batch_ptr + 3 * request + 1)
    if start < tl.cdiv(tokens, page_size):
        row = tl.load(batch_ptr + 3 * request).to(tl.int64)
        locked_tokens = tl.load(batch_ptr + 3 * request + 2)
        position = (start + tl.arange(0, BLOCK)) * page_size
        slot = tl.load(
            slots_ptr + row * row_stride + position, mask=position < tokens, other=0
        )
        # Page 0 is SGLang's dummy. The range check keeps a corrupt slot from causing an
        # out-of-bounds write.
        page = slot // page_size - 1
        valid = (page >= 0) & (page < pool_pages)
        private = (position >= locked_tokens).to(tl.int32)

        # Skip the atomic if the page has two holders already, to avoid contention on a
        # widely shared prefix.
        known = tl.load(holders_ptr + page, mask=valid, other=0, volatile=True)
        arrives = valid & (known < (2 << 16))
        mark = (1 << 16) + 2 * request + private
        before = tl.atomic_add(holders_ptr + page, mark, mask=arrives, sem="relaxed")
        first = (arrives & (before == 0)).to(tl.int32)
        second = arrives & ((before >> 16) == 1)

        out = result_ptr + _COLUMNS * request
        first_seen, own_private = tl.sum(first), tl.sum(first * private)
        tl.atomic_add(out, first_seen - own_private, sem="relaxed")
        tl.atomic_add(out + 1, own_private, sem="relaxed")
        tl.atomic_add(out + 2, first_seen, sem="relaxed")
        tl.atomic_add(out + 3, tl.sum(valid.to(tl.int32)), sem="relaxed")
        if start == 0:
            tl.store(out + 4, tl.cdiv(tokens, page_size) * page_size - tokens)

        # The pages of a shared prefix usually have the same first holder, so a single
        # atomic updates that holder's count for all of them.
        holder = before & 0xFFFF
        own_count = _COLUMNS * (holder >> 1) + (holder & 1)
        usual = tl.max(tl.where(second, own_count, 0))
        is_usual = second & (own_count == usual)
        taken = tl.sum(is_usual.to(tl.int32))
        tl.atomic_add(result_ptr + usual, -taken, mask=taken > 0, sem="relaxed")
        others = second & (own_count != usual)
        tl.atomic_add(result_ptr + own_count, -1, mask=others, sem="relaxed")


def count_pages(
    slots: torch.Tensor,
    batch: torch.Tensor,
    page_size: int,
    pool_pages: int,
    row_pages: list[int],
) -> torch.Tensor:
    """Same as `twin.count_pages`. Uses four bytes of scratch memory per page."""
    requests = len(row_pages)
    if requests > MAX_ROWS:
        raise ValueError(f"The census kernel takes {MAX_ROWS} rows, not {requests}.")
    # One buffer, so that a single launch zeroes both the result and the holders.
    scratch = batch.new_zeros(requests * COLUMNS + pool_pages)
    result, holders = scratch[: requests * COLUMNS], scratch[requests * COLUMNS :]
    if blocks := triton.cdiv(max(row_pages, default=0), BLOCK):
        _census_kernel[requests, blocks](
            slots, batch, result, holders, slots.stride(0), page_size, pool_pages, BLOCK
        )
    return result.view(requests, COLUMNS)
