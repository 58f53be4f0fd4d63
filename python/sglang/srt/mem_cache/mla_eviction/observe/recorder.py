"""Writes the traffic as a Mooncake-format trace, with no text and no token ids."""

from __future__ import annotations

import hashlib
import logging
import os
import queue
import sys
import threading
import time
from array import array
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import torch

from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.runtime_context import get_parallel

from ..cache.requests import namespace_hash
from ..events import CapacityChanged, Flushed, Handlers, RequestFinished
from ..extension.mla_pools import latent_pool
from .recording import RecordedRequest, RecordedServer, RecordedSharing

if TYPE_CHECKING:
    from ..radix_cache import MLARadixCache

logger = logging.getLogger(__name__)

# A block is a whole number of pages, sized so that the pool has at most this many
# blocks. That also bounds the number of hashes on one line of the trace.
_BLOCKS_PER_POOL = 65536
# A writer that falls this far behind ends the recording, which bounds our memory.
_MAX_QUEUED_TOKENS = 16 << 20
_DEFAULT_NAMESPACE = namespace_hash(RadixKey(array("q")))
_KV_DTYPES = {
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8_e4m3",
    torch.float8_e4m3fnuz: "fp8_e4m3",
    torch.float8_e5m2: "fp8_e5m2",
    torch.float4_e2m1fn_x2: "nvfp4",
}


class _Finished(NamedTuple):
    arrival_s: float
    ended_s: float
    namespace: int
    priority: int | None
    flushes: int
    prompt_tokens: int
    tokens: array


class Recorder:
    """Records finished requests on a thread, and stops rather than leave a gap."""

    def __init__(self, cache: MLARadixCache, folder: Path, max_bytes: int, rank: int):
        pages = cache.pool_tokens // cache.page_size
        self._block_tokens = cache.page_size * -(-pages // _BLOCKS_PER_POOL)
        self._cache, self._server = cache, _describe(cache)
        # Never stored, so nobody can test a guessed prompt against the hashes.
        self._secret = os.urandom(32)
        self._room_bytes, self._flushes = max_bytes, 0
        self._start_s = time.perf_counter()
        self._queue: queue.Queue[_Finished] = queue.Queue()
        # Each counter is written by one thread only, so neither needs a lock.
        self._tokens_queued = self._tokens_written = 0
        self.why_stopped: str | None = None

        started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self.path = folder / f"trace-{started}-dp{rank}-{os.getpid()}.jsonl"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("xb", buffering=0)
        except OSError as error:
            raise ValueError(
                f"Cannot record to {folder}: {error}. Set record_dir to a writable "
                "folder, or remove the setting."
            ) from None
        logger.info("Recording traffic to %s", self.path)
        threading.Thread(target=self._write_forever, daemon=True).start()

    def handlers(self) -> Handlers:
        return {
            RequestFinished: self._on_finished,
            CapacityChanged: self._on_resized,
            Flushed: self._on_flush,
        }

    def wait(self) -> None:
        """Returns once the writer has dealt with every request so far."""
        self._queue.join()

    def _on_resized(self, _: CapacityChanged) -> None:
        self._server = _describe(self._cache)

    def _on_flush(self, _: Flushed) -> None:
        self._flushes += 1

    def _on_finished(self, event: RequestFinished) -> None:
        if self.why_stopped:
            return
        prompt, namespace = event.request.prompt, event.request.namespace
        tokens = prompt + event.output
        self._tokens_queued += len(tokens)
        if self._tokens_queued - self._tokens_written > _MAX_QUEUED_TOKENS:
            self._stop("the disk does not keep up")
        else:
            times = event.arrival_s, time.perf_counter()
            sender = namespace, event.priority
            self._queue.put(
                _Finished(*times, *sender, self._flushes, len(prompt), tokens)
            )

    def _write_forever(self) -> None:
        while True:
            request = self._queue.get()
            try:
                if not self.why_stopped:
                    self._write(self._line(request))
            except OSError as error:
                self._stop(str(error))
            self._tokens_written += len(request.tokens)
            self._queue.task_done()

    def _write(self, line: bytes) -> None:
        self._room_bytes -= len(line)
        if self._room_bytes < 0:
            self._stop("the file has reached record_max_mb")
        elif not os.fstat(self._file.fileno()).st_nlink:
            # Writes to a deleted file succeed, but nobody could read them.
            self._stop("the file has been removed")
        elif self._file.write(line) != len(line):
            self._stop("the disk is full")

    def _line(self, request: _Finished) -> bytes:
        digest = hashlib.blake2b(key=self._secret, digest_size=8)
        digest.update(request.namespace.to_bytes(8, "little"))
        namespace = _as_id(digest)
        # Hash the flush count too, so that a reader that knows only Mooncake's fields
        # finds no hit across a flush.
        digest.update(request.flushes.to_bytes(8, "little"))
        hash_ids, size = [], self._block_tokens
        for end in range(size, len(request.tokens) + 1, size):
            digest.update(request.tokens[end - size : end])
            hash_ids.append(_as_id(digest))
        row = RecordedRequest(
            timestamp=round(1000 * (request.arrival_s - self._start_s), 3),
            input_length=request.prompt_tokens,
            output_length=len(request.tokens) - request.prompt_tokens,
            hash_ids=hash_ids,
            block_size=self._block_tokens,
            server=self._server,
            duration_ms=round(1000 * max(request.ended_s - request.arrival_s, 0), 3),
            flushes=request.flushes,
        )
        if request.namespace != _DEFAULT_NAMESPACE:
            row.namespace = namespace
        # Under priority scheduling, SGLang replaces a priority of None with the largest
        # or smallest integer, which is not worth recording.
        if type(request.priority) is int and abs(request.priority) < sys.maxsize:
            row.priority = request.priority
        return msgspec.json.encode(row) + b"\n"

    def _stop(self, reason: str) -> None:
        self.why_stopped = reason
        logger.warning("The recording %s has stopped: %s.", self.path, reason)


def _as_id(digest: hashlib.blake2b) -> int:
    """Keeps 53 bits, which every JSON reader keeps exact."""
    return int.from_bytes(digest.digest(), "little") >> 11


def _describe(cache: MLARadixCache) -> RecordedServer:
    pool = latent_pool(cache.token_to_kv_pool_allocator.get_kvcache())
    host = cache.cache_controller
    # Outside "cache" mode, host memory is only a buffer on the way to storage.
    if host is not None and cache.host_memory_mode != "cache":
        host = None
    plan, attn_tp_size = cache.host_sharing, get_parallel().attn_tp_size
    has_copies = host is not None and attn_tp_size > 1
    return RecordedServer(
        pool_tokens=cache.pool_tokens,
        page_size=cache.page_size,
        kv_dtype=_KV_DTYPES.get(pool.dtype) if pool else None,
        host_tokens=cache.host_pool_group.anchor_entry.host_pool.logical_size
        if host
        else None,
        write_policy=host.write_policy if host else None,
        has_storage=cache.capacity.has_storage,
        attn_tp_size=attn_tp_size,
        host_sharing=_describe_sharing(cache),
        can_share_host=not (has_copies and plan is not None and plan.reason),
    )


def _describe_sharing(cache: MLARadixCache) -> RecordedSharing | None:
    if (plan := cache.host_sharing) is None or (tier := plan.tier) is None:
        return None
    assert plan.mode != "off"
    return RecordedSharing(
        scope=plan.mode,
        ranks=len(tier.peers.ranks),
        stock_host_tokens=tier.stock_tokens,
        state_growth=tier.state_growth,
    )
