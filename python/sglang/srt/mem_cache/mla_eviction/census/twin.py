"""The census kernel in plain torch, for devices that Triton does not support."""

import torch

# The result's columns. A row's OWN pages are the pages that no other row has. PADDING
# is in tokens. FIRST_SEEN counts each distinct page once, under an arbitrary row.
OWN_LOCKED, OWN_PRIVATE, FIRST_SEEN, PAGES, PADDING = range(5)
COLUMNS = 5


def count_pages(
    slots: torch.Tensor,
    batch: torch.Tensor,
    page_size: int,
    pool_pages: int,
    row_pages: list[int],
) -> torch.Tensor:
    """Returns int32 [requests, COLUMNS], without waiting for the device.

    `slots` is the request table. `batch` is int32 [requests, 3]: each request's row,
    allocated tokens and locked tokens. `row_pages` has the rows' lengths on the host.
    Slots outside the pool are not counted.
    """
    result = batch.new_zeros(len(row_pages), COLUMNS)
    if not (total := sum(row_pages)):
        return result
    row, tokens, locked_tokens = batch.long().unbind(1)
    lengths = (tokens + page_size - 1) // page_size
    request = torch.repeat_interleave(lengths, output_size=total)
    index = torch.arange(total, device=slots.device)
    position = (index - (lengths.cumsum(0) - lengths)[request]) * page_size
    page = slots[row[request], position].long() // page_size
    valid = (page > 0) & (page <= pool_pages)
    page = page * valid

    # Not bincount, which reads its largest input back to the host.
    holders = batch.new_zeros(pool_pages + 1).index_add_(0, page, valid.int())
    own = valid & (holders[page] == 1)
    private = position >= locked_tokens[request]
    counts = torch.stack([own & ~private, own & private, valid], dim=1).int()
    counts = batch.new_zeros(len(row_pages), 3).index_add_(0, request, counts)
    result[:, : OWN_PRIVATE + 1], result[:, PAGES] = counts[:, :2], counts[:, 2]
    result[0, FIRST_SEEN] = torch.count_nonzero(holders)
    result[:, PADDING] = lengths * page_size - tokens
    return result
