"""Takes the place of SGLang's storage threads, and hands their work to the `Store`."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Iterator
from queue import Queue
from typing import TYPE_CHECKING, Any

from sglang.srt.managers.cache_controller import HiCacheController, PrefetchAck
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str

from ...plugin.wrapping import wrap_method
from .store import Job, JobProgress, Kind

if TYPE_CHECKING:
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache


def patch_out_the_threads() -> None:
    HiCacheController._start_storage_worker_threads = lambda _: None
    HiCacheController.dead_storage_workers = lambda _: []


class StorageThreads:
    """Consumes the storage threads' input queues, and fills their output queues."""

    def __init__(self, cache: UnifiedRadixCache, now_s: Callable[[], float]):
        self._controller, self._now_s = cache.cache_controller, now_s
        self._numbers = itertools.count()
        self._operations: dict[int, tuple[Kind, Any]] = {}
        self._reads: dict[int, Any] = {}
        self._jobs: list[Job] = []
        wrap_method(self._controller.ack_backup_queue, "get", self._wait_for_write)

    def _wait_for_write(self, original: Callable[[], Any]) -> Any:
        """Simulated time cannot pass within an eviction. So the oldest write is
        reported as done at once, and the rank waits for that write after this pass."""
        if self._controller.ack_backup_queue.empty():
            self.collect()
            number = next(n for n, x in self._operations.items() if x[0] is Kind.WRITE)
            pages = len(self._operations[number][1].hash_value)
            self.report(JobProgress(number, pages, is_done=True))
            self._add(Kind.AWAIT_WRITE, number, [])
        return original()

    def preload(self, prompt: array, cache_salt: str | None) -> None:
        page = self._controller.page_size
        key = RadixKey(prompt, cache_salt=cache_salt).page_aligned(page)
        self._add(Kind.PRELOAD, -1, get_storage_hash_str(key, page_size=page))

    def collect(self) -> bool:
        """Turns new operations into jobs. Returns whether any job is unsent."""
        controller = self._controller
        for operation in _drain(controller.backup_queue):
            self._start(Kind.WRITE, operation, operation.hash_value)
        for operation in _drain(controller.prefetch_queue):
            operation.all_hash_values = get_storage_hash_str(
                operation.token_ids, operation.last_hash, controller.page_size
            )
            self._start(Kind.LOOKUP, operation, operation.all_hash_values)
        for operation in _drain(controller.prefetch_buffer):
            number = self._start(Kind.READ, operation, operation.hash_value)
            self._reads[number] = operation
        for number in [n for n, read in self._reads.items() if read.is_terminated()]:
            del self._reads[number]
            self._add(Kind.CANCEL_READ, number, [])
        return bool(self._jobs)

    def take_jobs(self) -> list[Job]:
        self.collect()
        jobs, self._jobs = self._jobs, []
        return jobs

    def report(self, progress: JobProgress) -> None:
        controller, (number, pages, is_done) = self._controller, progress
        if number not in self._operations:
            return
        (kind, operation), tokens = (
            self._operations[number],
            pages * controller.page_size,
        )
        if kind is Kind.READ:
            rid, acks = operation.request_id, controller.ack_prefetch_queue
            acks.put(PrefetchAck(rid, operation, completed_tokens=tokens))
            if is_done:
                acks.put(PrefetchAck(rid, operation, completed_req=True))
                self._reads.pop(number, None)
        elif kind is Kind.LOOKUP:
            operation.hash_value = operation.all_hash_values[:pages]
            operation.storage_hit_count = tokens
            operation.pool_storage_result.update_kv_hit_pages(pages)
            controller.prefetch_hit_queue.put(operation)
        elif is_done:
            operation.completed_tokens = tokens
            controller.ack_backup_queue.put(operation)
        if is_done:
            del self._operations[number]

    def _start(self, kind: Kind, operation: Any, hashes: list[str]) -> int:
        self._operations[number := next(self._numbers)] = kind, operation
        self._add(kind, number, hashes)
        return number

    def _add(self, kind: Kind, number: int, hashes: list[str]) -> None:
        # Integers take a third of the strings' memory, and pages number in millions.
        self._jobs.append(Job(kind, number, list(map(hash, hashes)), self._now_s()))


def _drain(queue: Queue) -> Iterator[Any]:
    while not queue.empty():
        yield queue.get()
