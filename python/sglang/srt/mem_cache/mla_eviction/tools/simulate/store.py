"""A storage tier in simulated time: all ranks share its pages and its bandwidth."""

from __future__ import annotations

import enum
import heapq
import itertools
import math
from collections import OrderedDict, defaultdict, deque
from typing import NamedTuple

import msgspec

# SGLang's STORAGE_BATCH_SIZE.
BATCH_PAGES = 128


class StorageTier(msgspec.Struct, frozen=True, kw_only=True):
    """The defaults are those of four NVMe drives."""

    size_gb: float = 30_000
    # For reads and writes together.
    gb_s: float = 25
    # The latency of each batch of pages that is looked up, read or written.
    latency_ms: float = 1
    # If True, the store starts with the clients' contexts from before the run, as after
    # a drain.
    is_drained: bool = False


class Kind(enum.Enum):
    LOOKUP = enum.auto()
    READ = enum.auto()
    WRITE = enum.auto()
    # These get no reply.
    AWAIT_WRITE = enum.auto()
    CANCEL_READ = enum.auto()
    PRELOAD = enum.auto()


class Job(NamedTuple):
    kind: Kind
    number: int
    keys: list[int]
    issued_s: float


class JobProgress(NamedTuple):
    number: int
    pages: int
    is_done: bool


class _Task(msgspec.Struct):
    job: Job
    done_pages: int = 0
    # The pages of the batch in progress.
    batch_pages: int = 0
    is_last_batch: bool = False


# As in SGLang, each rank has one thread for each kind of job.
_Thread = tuple[int, Kind]


class Store:
    """Evicts the least recently used page. The threads take turns, batch by batch."""

    def __init__(self, tier: StorageTier, page_bytes: int, readers: int):
        """Each page that a cache reads is transferred `readers` times."""
        self._most_pages = int(tier.size_gb * 1e9 / page_bytes)
        self._latency_s, write_s = tier.latency_ms / 1e3, page_bytes / tier.gb_s / 1e9
        self._page_s = {Kind.READ: readers * write_s, Kind.WRITE: write_s}
        self._pages: OrderedDict[int, None] = OrderedDict()
        self._tasks: defaultdict[_Thread, deque[_Task]] = defaultdict(deque)
        # When each busy thread's batch ends.
        self._ends: list[tuple[float, int, _Thread]] = []
        self._order = itertools.count()
        self._now_s = self._free_s = 0.0
        self._read_page_bytes, self.read_bytes = readers * page_bytes, 0
        self._progress: defaultdict[int, dict[int, JobProgress]] = defaultdict(dict)

    def submit(self, rank: int, job: Job) -> float:
        """Returns the time until which the rank has to wait."""
        self._advance(job.issued_s)
        if job.kind is Kind.AWAIT_WRITE:
            writes = self._tasks[rank, Kind.WRITE]
            while writes and writes[0].job.number <= job.number:
                self._advance(self._ends[0][0])
            return self._now_s
        if job.kind is Kind.PRELOAD:
            self._add(job.keys)
        elif job.kind is Kind.CANCEL_READ:
            for task in self._tasks[rank, Kind.READ]:
                if task.job.number == job.number:
                    del task.job.keys[task.done_pages + task.batch_pages :]
        else:
            (tasks := self._tasks[rank, job.kind]).append(_Task(job))
            if len(tasks) == 1:
                self._start_batch((rank, job.kind))
        return job.issued_s

    def take_progress(self, rank: int, now_s: float) -> list[JobProgress]:
        self._advance(now_s)
        return list(self._progress.pop(rank, {}).values())

    @property
    def next_s(self) -> float:
        """A lower bound on when the next job ends."""
        return min(
            (self._earliest_end_s(*each) for each in self._ends), default=math.inf
        )

    def _earliest_end_s(self, batch_end_s: float, _: int, thread: _Thread) -> float:
        task = self._tasks[thread][0]
        # A write skips pages that are already stored, so it may use no bandwidth.
        if task.is_last_batch or task.job.kind is not Kind.READ:
            return batch_end_s
        left_pages = len(task.job.keys) - task.done_pages - task.batch_pages
        return batch_end_s + left_pages * self._page_s[Kind.READ]

    def _advance(self, now_s: float) -> None:
        while self._ends and self._ends[0][0] <= now_s:
            self._now_s, _, thread = heapq.heappop(self._ends)
            self._end_batch(thread)
            if self._tasks[thread]:
                self._start_batch(thread)
        self._now_s = max(self._now_s, now_s)

    def _start_batch(self, thread: _Thread) -> None:
        task = self._tasks[thread][0]
        kind, keys, first = task.job.kind, task.job.keys, task.done_pages
        if kind is not Kind.LOOKUP:
            keys = keys[first : first + BATCH_PAGES]
        if kind is Kind.WRITE:
            task.batch_pages = len(keys)
            moved_pages = sum(key not in self._pages for key in keys)
        else:
            found = list(itertools.takewhile(self._pages.__contains__, keys))
            task.batch_pages = moved_pages = len(found)
            if kind is Kind.READ:
                self._add(found)
                self.read_bytes += moved_pages * self._read_page_bytes
        task.is_last_batch = task.batch_pages < len(keys) or (
            first + task.batch_pages == len(task.job.keys)
        )
        if kind is Kind.LOOKUP:
            end_s = self._now_s + (moved_pages // BATCH_PAGES + 1) * self._latency_s
        else:
            start_s = max(self._now_s + self._latency_s, self._free_s)
            end_s = self._free_s = start_s + moved_pages * self._page_s[kind]
        heapq.heappush(self._ends, (end_s, next(self._order), thread))

    def _end_batch(self, thread: _Thread) -> None:
        (rank, kind), task = thread, self._tasks[thread][0]
        first, number = task.done_pages, task.job.number
        task.done_pages, task.batch_pages = first + task.batch_pages, 0
        if kind is Kind.WRITE:
            self._add(task.job.keys[first : task.done_pages])
        if task.is_last_batch:
            self._tasks[thread].popleft()
        progress = JobProgress(number, task.done_pages, task.is_last_batch)
        self._progress[rank][number] = progress

    def _add(self, keys: list[int]) -> None:
        for key in keys:
            self._pages[key] = None
            self._pages.move_to_end(key)
        while len(self._pages) > self._most_pages:
            self._pages.popitem(last=False)
