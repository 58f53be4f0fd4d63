"""Keeps the KV of different weights apart, by a tag in each request's cache namespace.

The namespace seeds the keys of every storage backend, so no page has to be deleted, and
replicas that still serve the old weights keep their pages.
"""

from __future__ import annotations

import secrets
import weakref
from typing import TYPE_CHECKING

from sglang.srt.disaggregation.utils import decode_offloads_kvcache
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_parallel

from .weights_digest import WeightsDigest, identify

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler


def has_storage(scheduler: Scheduler) -> bool:
    """Whether KV is currently written to a store that survives a cache flush."""
    tree = scheduler.tree_cache
    return bool(
        getattr(tree, "enable_storage", False)
        or getattr(tree, "linker", None)
        or decode_offloads_kvcache()
    )


class WeightsTag:
    """Tags requests with the current weights, but only while there is storage. The
    weights loaded at launch have no tag, so that existing stores still hit."""

    def __init__(self, scheduler: Scheduler):
        """A collective of all the server's ranks."""
        self._scheduler, world = scheduler, get_parallel().world_group
        own = None
        if world.is_first_rank:
            is_dummy = (
                scheduler.tp_worker.model_runner.load_config.load_format == "dummy"
            )
            own = None if is_dummy else self._identify(), secrets.token_hex(16)
        self.launch: WeightsDigest | None
        self.launch, self._seed = world.broadcast_object(own)
        self.tag = ""
        self._tags = {self.launch: self.tag} if self.launch else {}
        self._loaded, self._updates = self.launch, 0
        self._in_update_session = False
        # Whether the cache has KV of tagged weights under untagged keys.
        self._has_untagged_kv = False
        # The original `extra_key` of each tagged request.
        self._original_keys: weakref.WeakKeyDictionary[Req, str | None] = (
            weakref.WeakKeyDictionary()
        )

    @staticmethod
    def for_scheduler(scheduler: Scheduler) -> WeightsTag | None:
        """Returns None for a server that has no storage, and cannot attach any."""
        if has_storage(scheduler) or scheduler.enable_hierarchical_cache:
            return WeightsTag(scheduler)
        return None

    def tag_launch_weights(self) -> None:
        """Tags the launch weights too. Call this if the store's untagged pages are
        known to come from other weights."""
        assert self.launch is not None
        self.tag = self._tags[self.launch] = self.launch.content

    def on_request(self, req: Req) -> None:
        """Puts a request that has no KV yet in the namespace of the present weights."""
        if not has_storage(self._scheduler):
            self._has_untagged_kv |= bool(self.tag)
            return
        if req in self._original_keys:
            req.extra_key = self._original_keys.pop(req)
        if self.tag:
            self._original_keys[req] = key = req.extra_key
            req.extra_key = f"{key or ''}|weights={self.tag}"

    def on_weights_update(self, request: io_struct.BaseReq, succeeded: bool) -> None:
        """Call after each message that may have changed the weights."""
        from_disk = isinstance(request, io_struct.UpdateWeightFromDiskReqInput)
        from_ipc = isinstance(request, io_struct.UpdateWeightsFromIPCReqInput)
        # SGLang refuses other kinds of update outside an update session. Within a
        # session, a trainer may also write the weights directly, so the session's start
        # and end both count as updates.
        was_in_session = self._in_update_session
        self._in_update_session = self._scheduler.weight_updater._session is not None
        if not (from_disk or from_ipc or was_in_session or self._in_update_session):
            return
        if not self._choose_tag(from_disk, succeeded):
            return
        if has_storage(self._scheduler):
            self._apply_to_live_requests()
        else:
            self._has_untagged_kv = True

    def on_storage_attached(self) -> None:
        # SGLang attaches a backend only while it is idle, so the flush succeeds.
        if self._has_untagged_kv:
            self._has_untagged_kv = not self._scheduler.flush_cache(empty_cache=False)

    def _identify(self) -> WeightsDigest | None:
        config = self._scheduler.tp_worker.model_runner.model_config
        return identify(config.model_path, config.revision)

    def _choose_tag(self, from_disk: bool, succeeded: bool) -> bool:
        """Chooses the tag after an attempted weight update, and returns whether the tag
        changed. All ranks of a pipeline stage must call this together."""
        found = None
        # Pipeline stages update one after another, and so cannot compare their files.
        if from_disk and get_parallel().pp_size == 1:
            own = self._identify()
            reports = control_request_all_gather_object((own, succeeded))
            found, succeeded = reports[0][0], all(ok for _, ok in reports)
        # After a failed update, SGLang has kept the weights or reloaded the old path.
        self._loaded = found if succeeded or found == self._loaded else None
        self._updates += 1
        old, self.tag = self.tag, self._tag_of(self._loaded)
        return self.tag != old

    def _tag_of(self, checkpoint: WeightsDigest | None) -> str:
        if checkpoint is None:
            # Not `weight_version`, which another training run may use again.
            return f"{self._seed}.{self._updates}"
        if checkpoint not in self._tags:
            # An edited copy of a checkpoint that was served before may have the same
            # samples. In that case, tag it by its files' paths and times.
            is_alike = any(seen.content == checkpoint.content for seen in self._tags)
            self._tags[checkpoint] = (
                checkpoint.files if is_alike else checkpoint.content
            )
        return self._tags[checkpoint]

    def _apply_to_live_requests(self) -> None:
        for reqs in self._scheduler.request_lists().values():
            for req in reqs:
                if req.kv.holds_kv or req.kv.retraction_backup is not None:
                    # Not cacheable: the request's KV now mixes old and new weights.
                    req.skip_radix_cache_insert = True
                else:
                    self.on_request(req)
