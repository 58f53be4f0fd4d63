"""A quicker twin of SGLang's CPU stand-in for its kernel that hands out slots."""

import numpy as np
import torch


def assign_prefill_slots(
    prefix_lens: torch.Tensor,
    seq_lens: torch.Tensor,
    last_loc: torch.Tensor,
    free_pages: torch.Tensor,
    out_indices: torch.Tensor,
    page_size: int,
    device: object,
) -> None:
    """Each request fills its last page, and then takes the next free ones."""
    out, pages, offsets = out_indices.numpy(), free_pages.numpy(), np.arange(page_size)
    requests = prefix_lens.tolist(), seq_lens.tolist(), last_loc.tolist()
    for start, end, last_slot in zip(*requests, strict=True):
        tokens, left_in_page = end - start, -start % page_size
        count = max(0, -((left_in_page - tokens) // page_size))
        fresh = (pages[:count, None] * page_size + offsets).ravel()
        slots = np.concatenate([last_slot + 1 + offsets[:left_in_page], fresh])
        out[:tokens] = slots[:tokens]
        out, pages = out[tokens:], pages[count:]
