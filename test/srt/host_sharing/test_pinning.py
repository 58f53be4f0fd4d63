"""Two processes pin one memfd, and each reads what the other's device wrote.

Needs no SGLang. The processes share a GPU if there is only one.
"""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing import spawn

from mla_eviction.host_sharing.mapping import map_shared
from mla_eviction.host_sharing.peers import Peers

RANKS, CHUNKS = 2, 64


def chunks(buffer, writer, device):
    """Each part of the buffer with its bytes, which differ by part and by writer."""
    random = torch.Generator().manual_seed(writer)
    shape = (len(buffer) // CHUNKS,)
    first = torch.randint(256, shape, generator=random, dtype=torch.uint8).to(device)
    for number, chunk in enumerate(buffer.chunk(CHUNKS)):
        yield chunk, first ^ number


def write(buffer, writer, device):
    for chunk, expected in chunks(buffer, writer, device):
        chunk.copy_(expected, non_blocking=True)
    torch.get_device_module(device).synchronize()


def check(buffer, writer, device):
    for chunk, expected in chunks(buffer, writer, device):
        assert torch.equal(chunk.to(device, non_blocking=True), expected)


def pin(buffer, rank):
    """Makes SGLang's call, and says what it took."""
    free_bytes, start = torch.cuda.mem_get_info()[0], time.monotonic()
    status = torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)
    seconds = time.monotonic() - start
    assert int(status) == 0, status
    taken_bytes = free_bytes - torch.cuda.mem_get_info()[0]
    print(
        f"\nRank {rank} pinned {buffer.nbytes / 1e9:.2f} GB in {seconds:.2f} s. That "
        f"took {taken_bytes / 1e6:.1f} MB of its {torch.cuda.get_device_name()}.",
        flush=True,
    )


def run_rank(rank, rendezvous, size_bytes, on_gpu):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", rendezvous, world_size=RANKS, rank=rank)
    buffer = map_shared(Peers(dist.group.WORLD, timeout_s=300), size_bytes)
    device = "cpu"
    if on_gpu:
        torch.cuda.set_device(device := f"cuda:{rank % torch.cuda.device_count()}")
        # Creates the device's context, which is no cost of pinning.
        torch.zeros(1, device=device).item()
        # In turn, so that a shared GPU's free memory shows one rank's cost at a time.
        for turn in range(RANKS):
            dist.barrier()
            if turn == rank:
                pin(buffer, rank)
    for writer in range(RANKS):
        dist.barrier()
        if writer == rank:
            write(buffer, writer, device)
        dist.barrier()
        check(buffer, writer, device)
    if on_gpu:
        assert int(torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())) == 0
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU.")
def test_each_gpu_reads_what_the_other_wrote_to_pinned_memory(tmp_path):
    # A GPU hands out its memory in steps of 2 MiB, which hide a small buffer's cost.
    spawn(run_rank, (f"file://{tmp_path}/rendezvous", 4 << 30, True), RANKS)


@pytest.mark.matrix
def test_each_process_reads_what_the_other_wrote(tmp_path):
    # More than one stripe, so that both ranks fault in pages.
    spawn(run_rank, (f"file://{tmp_path}/rendezvous", 96 << 20, False), RANKS)
