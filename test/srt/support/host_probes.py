"""Loaded into a test server's schedulers, to check the bytes that they load from the
host, and to slow or break their copies. It needs the CPU platform's late copies.

A request whose id is ["host-probe", PATH, NAME, ARGUMENT...], in JSON, calls NAME as it
is released. Each rank then writes its report to PATH.RANK.
"""

import json
import os
import re
import time
from collections import Counter, defaultdict
from pathlib import Path

import torch

from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache.pool_host import base
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage.fast_file.fast_file_store import HiCacheFastFile
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang_cpu_platform.cuda_runtime import runtime
from sglang_mla_eviction.host_sharing import trial
from sglang_mla_eviction.host_sharing.ordering import CopyOrder
from support.probes import wrap

RANK = torch.distributed.get_rank()
FENCE = {name: vars(CopyOrder)[name] for name in ("begin", "_wait_for_conflicts")}

# Since the last report.
counts = Counter()
# For each layer and host slot, the checksum that a pool of this rank's own would have.
expected = defaultdict(dict)
ever_backed_up, used_slots, written_in_this_pass = set(), set(), set()
storage_faults = set()

# What SGLang may spend on all ranks' host pools, whatever else the machine runs.
base.available_host_memory_bytes = lambda **_: (
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES + int(os.environ.get("SPARE_BYTES", 4 << 30))
)

if os.environ.get("RANK_THAT_CANNOT_SHARE") == str(RANK):
    runtime.limit_bytes = int(os.environ["PIN_LIMIT_BYTES"])

# Lets the trial pass under that limit.
if trial_bytes := os.environ.get("TRIAL_BYTES"):
    trial.FULL_TRIAL_BYTES = int(trial_bytes)


class FromStorage:
    """Equals the checksum of any row that this rank has ever backed up."""

    def __eq__(self, checksum):
        return checksum in ever_backed_up


def report(cache):
    pass


def break_storage(cache, rank=None, fault=None):
    """Ends any earlier fault."""
    storage_faults.clear()
    if rank == RANK:
        storage_faults.add(fault)


def delay(cache, write_s, load_s):
    """Each is a list, with a delay for every rank."""
    engine = cache.cache_controller.l2_transfer_engine
    engine.device_to_host_stream.delay_s = write_s[RANK]
    engine.host_to_device_stream.delay_s = load_s[RANK]


def remove_from_fence(cache, *names):
    """Puts back all that it does not name."""
    for name, method in FENCE.items():
        setattr(CopyOrder, name, (lambda *_: None) if name in names else method)


def erase(cache):
    """A page that is read too early must not hold the right bytes from before."""
    latents(cache.cache_controller).kv_buffer.zero_()


def drift(cache, rank):
    """This rank has the same free slots as the others, in another order."""
    if rank == RANK:
        pool = latents(cache.cache_controller)
        pool.free_slots = pool.free_slots.roll(pool.page_size)


def latents(controller):
    return controller.mem_pool_host.anchor_entry.host_pool


def checksums(rows):
    return rows.flatten(1).view(torch.int32).sum(1).tolist()


def mapping_of(tensor):
    """The kernel's account of the memory that holds it."""
    head = r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+) *([^\n]*)\n.*?^Pss: +(\d+)"
    found = re.findall(head, Path("/proc/self/smaps").read_text(), re.M | re.S)
    for start, end, inode, path, pss_kib in found:
        if int(start, 16) <= tensor.data_ptr() < int(end, 16):
            return {"inode": int(inode), "path": path, "pss_bytes": int(pss_kib) << 10}


def describe(pool):
    buffer = pool.temporal_buffer if isinstance(pool, MambaPoolHost) else pool.kv_buffer
    return {"slots": pool.size, "bytes": buffer.nbytes, **mapping_of(buffer)}


@wrap(UnifiedRadixCache, "claim_kv_row")
def _release(original, cache, req):
    if req.rid.startswith('["host-probe"'):
        _, path, name, *arguments = json.loads(req.rid)
        globals()[name](cache, *arguments)
        controller = cache.cache_controller
        found = {
            "counts": counts,
            "pools": [describe(e.host_pool) for e in controller.mem_pool_host.entries],
            "registrations": sorted(runtime.registrations.values()),
            "io": [controller.io_backend, controller.mem_pool_host.layout],
            "write_policy": controller.write_policy,
        }
        unfinished = Path(f"{path}-{RANK}")
        unfinished.write_text(json.dumps(found))
        unfinished.rename(f"{path}.{RANK}")
        counts.clear()
    return original(cache, req)


@wrap(UnifiedRadixCache, "check_hicache_events")
def _start_pass(original, cache):
    written_in_this_pass.clear()
    return original(cache)


@wrap(UnifiedRadixCache, "_fence_write_back_on_streams")
def _fence_on_streams(original, cache):
    original(cache)
    counts["writes_left_running"] += bool(cache._fenced_write_acks)


@wrap(HiCacheController, "start_writing")
def _start_writing(original, controller):
    for operation in controller.write_queue:
        slots = operation.host_indices.tolist()
        for layer, rows in enumerate(latents(controller).device_kv_buffers):
            sums = checksums(rows[operation.device_indices])
            expected[layer].update(zip(slots, sums, strict=True))
            ever_backed_up.update(sums)
        counts["rewritten"] += len(used_slots.intersection(slots))
        used_slots.update(slots)
        written_in_this_pass.update(slots)
    return original(controller)


@wrap(UnifiedRadixCache, "_handle_prefetch_result")
def _prefetched(original, cache, operation):
    slots = operation.host_indices[: operation.completed_tokens].tolist()
    for layer in range(latents(cache.cache_controller).layer_num):
        expected[layer].update(dict.fromkeys(slots, FromStorage()))
    counts["prefetched"] += len(slots)
    return original(cache, operation)


@wrap(HiCacheFastFile, "_read_page_buffers")
def _read_page(original, backend, *args):
    counts["pages_read"] += 1
    if "slow" in storage_faults:
        time.sleep(0.01)
    if "failed" in storage_faults:
        raise OSError("injected")
    # "skipped" claims to have read a page that it has not.
    return "skipped" in storage_faults or original(backend, *args)


@wrap(HiCacheFastFile, "_writev_exact")
def _write_page(original, backend, fd, buffers):
    if "slow_writes" in storage_faults:
        time.sleep(0.2)
    if "full" not in storage_faults:
        return original(backend, fd, buffers)
    with open("/dev/full", "wb") as full:
        return original(backend, full.fileno(), buffers)


@wrap(MLATokenToKVPoolHost, "backup_from_device_all_layer")
def _back_up(original, pool, device_pool, host_indices, *args, **more):
    counts["written"] += len(host_indices)
    return original(pool, device_pool, host_indices, *args, **more)


@wrap(MambaPoolHost, "backup_from_device_all_layer")
def _back_up_states(original, pool, device_pool, host_indices, indices, *args, **more):
    counts["states_written"] += len(host_indices)
    # The platform skips linear attention, so nothing else writes or reads a state.
    (states,) = pool.buffer_info.temporal
    states[indices] = torch.randn_like(states[indices])
    sums = checksums(states[indices])
    expected["states"].update(zip(host_indices.tolist(), sums, strict=True))
    return original(pool, device_pool, host_indices, indices, *args, **more)


@wrap(MambaPoolHost, "load_to_device_per_layer")
def _load_states(original, pool, device_pool, host_indices, indices, *args, **more):
    original(pool, device_pool, host_indices, indices, *args, **more)
    right = [expected["states"].get(slot) for slot in host_indices.tolist()]
    counts["states_loaded"] += len(right)
    _check_on_stream(pool.buffer_info.temporal[0], indices.clone(), right)


@wrap(MLATokenToKVPoolHost, "load_to_device_per_layer")
def _load(original, pool, device_pool, host_indices, indices, layer, *args, **more):
    original(pool, device_pool, host_indices, indices, layer, *args, **more)
    slots, indices = host_indices.tolist(), indices.clone()
    right = [expected[layer].get(slot) for slot in slots]
    if layer == 0:
        counts["loaded"] += len(slots)
        counts["loaded_in_same_pass"] += len(written_in_this_pass.intersection(slots))
    _check_on_stream(pool.device_kv_buffers[layer], indices, right)


def _check_on_stream(rows, indices, right):
    def check():
        found = checksums(rows[indices])
        counts["wrong"] += sum(a != b for a, b in zip(found, right, strict=True))

    torch.cpu.current_stream().submit(check)
