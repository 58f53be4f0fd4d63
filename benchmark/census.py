"""Times the census end to end on a GPU, beside plain torch. Needs no SGLang."""

import sys
import time
from pathlib import Path
from statistics import median

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "python/sglang/srt/mem_cache"))

from mla_eviction.census import twin
from mla_eviction.census.counter import PageCounter, Row
from mla_eviction.tools.reports.tables import format_table

POOL_TOKENS = 4 << 20
BYTES_PER_TOKEN = 70_272


def strided_bincount(slots, batch, page_size, pool_pages, row_pages):
    """The twin's rival: dense rather than ragged, and free to sync."""
    row, tokens, locked = batch.long().unbind(1)
    strided = slots[:, : max(row_pages) * page_size : page_size]
    position = torch.arange(strided.shape[1], device=slots.device) * page_size
    valid = position < tokens[:, None]
    pages = strided[row] // page_size * valid
    holders = torch.bincount(pages[valid], minlength=pool_pages + 1)
    own, private = holders[pages] == 1, position >= locked[:, None]
    result = batch.new_zeros(len(row), twin.COLUMNS)
    result[:, twin.OWN_LOCKED] = (own & ~private).sum(1)
    result[:, twin.OWN_PRIVATE] = (own & private).sum(1)
    result[0, twin.FIRST_SEEN] = torch.count_nonzero(holders)
    result[:, twin.PAGES], result[:, twin.PADDING] = valid.sum(1), -tokens % page_size
    return result


def new_batch(requests, context, page, device):
    """Each request has half of its context to itself, or as much as the pool allows."""
    pages = context // page
    own = min(pages // 2, (POOL_TOKENS // page - pages) // requests)
    order = torch.randperm(POOL_TOKENS // page, device=device, dtype=torch.int32) + 1
    shared = order[: pages - own].expand(requests, -1)
    table = torch.cat([shared, order[pages:][: requests * own].view(requests, own)], 1)
    offsets = torch.arange(page, device=device, dtype=torch.int32)
    slots = (table[:, :, None] * page + offsets).view(requests, -1)
    return slots, [Row(i, context - 1, context - 2 * page) for i in range(requests)]


def measure(counter, rows, repeats):
    """The median time from a Python list of rows to the result, and that result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        counter.start(rows)
        while (census := counter.poll()) is None:
            pass
        times.append(time.perf_counter() - start)
    return 1e6 * median(times), census


def compare(requests, context, page, device, repeats=30):
    slots, rows = new_batch(requests, context, page, device)
    ours, ragged, dense = (
        PageCounter(slots, page, POOL_TOKENS, BYTES_PER_TOKEN, backend)
        for backend in ("triton", "torch", "torch")
    )
    dense._count_pages = strided_bincount
    times, results = zip(
        *(measure(c, rows, repeats) for c in (ours, ragged, dense)), strict=True
    )
    assert results[0] == results[1] == results[2]
    return times, lambda: ours.start(rows)


def main():
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU: the interpreter's times say nothing about one.")
    lines = []
    for page in (1, 64):
        for requests in (1, 16, 256, 1024):
            for context in (1024, 16_000, 128_000):
                times, census = compare(requests, context, page, "cuda")
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
                census()
                scratch = (
                    (torch.cuda.max_memory_allocated() - before) * page / POOL_TOKENS
                )
                cells = [f"{n:,.0f}" for n in (page, requests, context, *times)]
                lines.append(
                    [*cells, f"{min(times[1:]) / times[0]:.1f}x", f"{scratch:.2f}"]
                )
    header = ["Page", "Requests", "Context", "Triton us", "Twin us", "bincount us"]
    print(torch.cuda.get_device_name())
    print(format_table([*header, "Speed-up", "Bytes a page"], lines))


if __name__ == "__main__":
    main()
