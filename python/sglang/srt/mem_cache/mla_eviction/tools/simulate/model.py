"""Replaces the model: a pass takes simulated time, and yields the trace's tokens."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Mapping

import torch

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.mem_cache.base_prefix_cache import InitLoadBackParams

from ...model.cost import PrefillCost
from .fast_forward import skip_passes, skippable_passes
from .hardware import Work


class SimulatedModel:
    def __init__(
        self,
        scheduler: Scheduler,
        answers: Mapping[str, array],
        cost: PrefillCost,
        fast_forward: bool,
        step: Callable[[Work], int],
        record_prefill: Callable[[str, int, int | None, bool], None],
    ):
        """`step` advances the clock, and returns how many extra passes to skip."""
        self._scheduler, self._answers, self._cost = scheduler, answers, cost
        self._fast_forward, self._step, self._record_prefill = (
            fast_forward,
            step,
            record_prefill,
        )
        self._loaded_tokens, self._chunked_rid = 0, None
        scheduler.model_worker.forward_batch_generation = self._forward
        cache = scheduler.tree_cache
        cache.init_load_back = functools.partial(self._load, cache.init_load_back)

    def _load(
        self,
        load_back: Callable[[InitLoadBackParams], tuple[int, int]],
        params: InitLoadBackParams,
    ) -> tuple[int, int]:
        tokens, node = load_back(params)
        self._loaded_tokens += tokens
        return tokens, node

    def _forward(self, batch: ScheduleBatch, **_: object) -> GenerationBatchResult:
        if batch.forward_mode.is_decode():
            self._decode(batch)
        else:
            self._prefill(batch)
        tokens = [self._answers[req.rid][len(req.output_ids)] for req in batch.reqs]
        return GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None),
            next_token_ids=torch.tensor(tokens),
        )

    def _prefill(self, batch: ScheduleBatch) -> None:
        ends = batch.seq_lens_cpu.tolist()
        # A mixed chunk has the decoding requests last.
        count = len(ends) - len(batch.decoding_reqs or ())
        spans = list(zip(batch.prefix_lens[:count], ends[:count], strict=True))
        flops, chunked = self._cost.of_prefix, self._scheduler.chunked_req
        has_more = self._fast_forward and chunked is not None
        self._step(Work(spans, ends[count:], self._loaded_tokens, 0, has_more))
        self._loaded_tokens = 0
        for req, (start, end) in zip(batch.reqs[:count], spans, strict=True):
            begins = not req.output_ids and req.rid != self._chunked_rid
            self._record_prefill(
                req.rid,
                flops(end) - flops(start),
                start if begins else None,
                not req.output_ids and req is not chunked,
            )
        self._chunked_rid = chunked and chunked.rid

    def _decode(self, batch: ScheduleBatch) -> None:
        most = 0
        if self._fast_forward:
            left = min(
                len(self._answers[r.rid]) - len(r.output_ids) for r in batch.reqs
            )
            most = skippable_passes(self._scheduler, batch, left - 1)
        wanted = self._step(Work((), batch.seq_lens_cpu.tolist(), skippable=most))
        skipped = skip_passes(self._scheduler, batch, wanted)
        for req in batch.reqs:
            done = len(req.output_ids)
            req.output_ids.extend(self._answers[req.rid][done : done + skipped])
