"""Writes the traffic as a Mooncake-format trace, with no text and no token ids."""

from __future__ import annotations

import hashlib
import logging
import os
import queue
import threading
import time
from array import array
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from sglang.srt.constants import is_health_check_request
from sglang.srt.mem_cache.radix_cache import RadixKey

from ..radix_cache import MLARadixCache, namespace_hash
from .attach import observe

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# Blocks are whole pages, and no more than this many fit the pool or a line.
_BLOCKS_PER_POOL = 65536
# A writer that falls this far behind ends the recording, which bounds our memory.
_MAX_QUEUED_TOKENS = 16 << 20


class _Finished(NamedTuple):
    arrival_s: float
    namespace: int
    prompt_tokens: int
    tokens: array


class Recorder:
    """A recording that has to stop says why, once. It never has gaps."""

    def __init__(self, cache: MLARadixCache, folder: Path, max_bytes: int, rank: int):
        pages = cache.token_to_kv_pool_allocator.size // cache.page_size
        self._block = cache.page_size * -(-pages // _BLOCKS_PER_POOL)
        # Never stored, so nobody can test a guessed prompt against the hashes.
        self._secret = os.urandom(32)
        self._room = max_bytes
        self._start_s = time.perf_counter()
        self._queue: queue.Queue[_Finished] = queue.Queue()
        # Each is written by one thread only.
        self._tokens_queued = self._tokens_written = 0
        self.stopped = False

        started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self.path = folder / f"trace-{started}-dp{rank}-{os.getpid()}.jsonl"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("xb", buffering=0)
        except OSError as error:
            raise ValueError(
                f"Cannot record to {folder}: {error}. Set record_dir to a writable "
                "folder, or drop it."
            ) from None
        logger.info("Recording traffic to %s", self.path)
        threading.Thread(target=self._write_forever, daemon=True).start()
        observe(cache, "the recording", claim_kv_row=self._on_release)

    def _on_release(self, _: bool, req: Any) -> None:
        # An unfinished request is being retracted, and is released again later.
        if self.stopped or not req.finished() or is_health_check_request(req.rid):
            return
        key = RadixKey.from_req(req, req.origin_input_ids + req.output_ids)
        self._tokens_queued += len(key)
        if self._tokens_queued - self._tokens_written > _MAX_QUEUED_TOKENS:
            self._stop("the disk does not keep up")
            return
        arrival = req.time_stats.scheduler_recv_time or time.perf_counter()
        prompt = len(req.origin_input_ids)
        self._queue.put(_Finished(arrival, namespace_hash(key), prompt, key.token_ids))

    def _write_forever(self) -> None:
        while True:
            request = self._queue.get()
            try:
                if not self.stopped:
                    self._write(self._line(request))
            except OSError as error:
                self._stop(str(error))
            self._tokens_written += len(request.tokens)
            self._queue.task_done()

    def _write(self, line: bytes) -> None:
        self._room -= len(line)
        if self._room < 0:
            self._stop("it has reached record_max_mb")
        elif self._file.write(line) != len(line):
            self._stop("the disk is full")

    def _line(self, request: _Finished) -> bytes:
        digest = hashlib.blake2b(key=self._secret, digest_size=8)
        digest.update(request.namespace.to_bytes(8, "little"))
        hash_ids = []
        for end in range(self._block, len(request.tokens) + 1, self._block):
            digest.update(request.tokens[end - self._block : end])
            # 53 bits, which every JSON reader keeps exact.
            hash_ids.append(int.from_bytes(digest.digest(), "little") >> 11)
        row = {
            "timestamp": round(1000 * (request.arrival_s - self._start_s), 3),
            "input_length": request.prompt_tokens,
            "output_length": len(request.tokens) - request.prompt_tokens,
            "hash_ids": hash_ids,
            "block_size": self._block,
            "version": FORMAT_VERSION,
        }
        return msgspec.json.encode(row) + b"\n"

    def _stop(self, reason: str) -> None:
        self.stopped = True
        logger.warning("The recording %s has stopped: %s.", self.path, reason)
