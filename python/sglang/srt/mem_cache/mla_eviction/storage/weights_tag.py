"""Keeps the KV of different weights apart, by a tag in each request's cache namespace.

The namespace seeds the keys of every storage backend, so no page has to be deleted and
replicas that still serve the old weights keep theirs.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.runtime_context import get_parallel

from .checkpoint import Checkpoint, identify

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler


class WeightsTag:
    def __init__(
        self, scheduler: Scheduler, launch: Checkpoint | None, tag: str, seed: str
    ):
        """`tag` is that of the `launch` weights, which is empty unless others have
        claimed the store. `seed` is random. All ranks pass the same values."""
        self._scheduler, self._seed, self.tag = scheduler, seed, tag
        self._tags = {launch: tag} if launch else {}
        self._loaded, self._updates = launch, 0
        # The requests that have a tag, with the `extra_key` that they came with.
        self._untagged: weakref.WeakKeyDictionary[Req, str | None] = (
            weakref.WeakKeyDictionary()
        )

    def apply(self, req: Req) -> None:
        """Puts a request that has no KV yet in the namespace of the present weights."""
        if req in self._untagged:
            req.extra_key = self._untagged.pop(req)
        if self.tag:
            self._untagged[req] = key = req.extra_key
            req.extra_key = f"{key or ''}|weights={self.tag}"

    def after_update(self, from_disk: bool, succeeded: bool) -> bool:
        """Chooses the tag after an attempt to change the weights, which all ranks of a
        pipeline stage report together. Returns whether the tag has changed."""
        found = None
        # Pipeline stages update one after another, and so cannot compare their files.
        if from_disk and get_parallel().pp_size == 1:
            config = self._scheduler.tp_worker.model_runner.model_config
            own = identify(config.model_path, config.revision)
            reports = control_request_all_gather_object((own, succeeded))
            found, succeeded = reports[0][0], all(ok for _, ok in reports)
        # After a failure, SGLang has kept the weights or read the old path again.
        self._loaded = found if succeeded or found == self._loaded else None
        self._updates += 1
        old, self.tag = self.tag, self._tag_of(self._loaded)
        return self.tag != old

    def _tag_of(self, checkpoint: Checkpoint | None) -> str:
        if checkpoint is None:
            # Not `weight_version`, which another training run may use again.
            return f"{self._seed}.{self._updates}"
        if checkpoint not in self._tags:
            # The samples may have missed an edit of a checkpoint that was served here.
            is_alike = any(seen.content == checkpoint.content for seen in self._tags)
            self._tags[checkpoint] = (
                checkpoint.files if is_alike else checkpoint.content
            )
        return self._tags[checkpoint]

    def apply_to_live_requests(self) -> None:
        for reqs in self._scheduler.request_lists().values():
            for req in reqs:
                if req.kv.holds_kv or req.kv.retraction_backup is not None:
                    # What it computes from now on mixes both weights.
                    req.skip_radix_cache_insert = True
                else:
                    self.apply(req)
