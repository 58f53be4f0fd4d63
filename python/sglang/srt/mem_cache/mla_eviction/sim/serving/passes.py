"""Takes the model's place: a pass moves the clock, and yields the trace's tokens."""

from __future__ import annotations

import bisect
import functools
from array import array
from collections.abc import Mapping
from typing import Any

import torch

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult

from .clients import Clients
from .clock import Clock
from .hardware import Hardware, ModelCosts, pass_seconds
from .strides import skip_passes, skippable_passes


class Passes:
    def __init__(
        self,
        scheduler: Any,
        clock: Clock,
        clients: Clients,
        answers: Mapping[str, array],
        hardware: Hardware,
        costs: ModelCosts,
        strides: bool,
    ):
        self._scheduler, self._clock, self._clients = scheduler, clock, clients
        self._answers, self._cost, self._strides = answers, costs.prefill, strides
        self._seconds = functools.partial(pass_seconds, hardware, costs)
        self._loaded_tokens = 0
        scheduler.model_worker.forward_batch_generation = self._forward
        cache = scheduler.tree_cache
        cache.init_load_back = functools.partial(self._load, cache.init_load_back)

    def _load(self, load_back: Any, params: Any) -> Any:
        tokens, node = load_back(params)
        self._loaded_tokens += tokens
        return tokens, node

    def _forward(self, batch: Any, **_: Any) -> GenerationBatchResult:
        if batch.forward_mode.is_decode():
            self._decode(batch)
        else:
            self._prefill(batch)
        tokens = [self._answers[req.rid][len(req.output_ids)] for req in batch.reqs]
        return GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None),
            next_token_ids=torch.tensor(tokens),
        )

    def _prefill(self, batch: Any) -> None:
        ends = batch.seq_lens_cpu.tolist()
        # A mixed chunk has the decoding requests last.
        count = len(ends) - len(batch.decoding_reqs or ())
        spans = list(zip(batch.prefix_lens[:count], ends[:count], strict=True))
        self._clock.now_s += self._seconds(spans, ends[count:], self._loaded_tokens)
        self._loaded_tokens = 0
        timeline, flops = self._clients.timeline, self._cost.of_prefix
        for req, (start, end) in zip(batch.reqs[:count], spans, strict=True):
            timeline.prefill_flops[int(req.rid)] += flops(end) - flops(start)
            if not req.output_ids and req is not self._scheduler.chunked_req:
                timeline.first_token_s[int(req.rid)] = self._clock.now_s

    def _decode(self, batch: Any) -> None:
        contexts = batch.seq_lens_cpu.tolist()
        first_s = self._seconds(decodes=contexts)
        growth_s = self._seconds(decodes=[tokens + 1 for tokens in contexts]) - first_s
        start_s = self._clock.now_s

        def end_s(skipped: int) -> float:
            return start_s + (skipped + 1) * (first_s + skipped * growth_s / 2)

        skipped = 0
        if self._strides:
            left = min(
                len(self._answers[r.rid]) - len(r.output_ids) for r in batch.reqs
            )
            most = min(left - 1, skippable_passes(self._scheduler, batch))
            # The pass that is under way when a request arrives is the last.
            wanted = bisect.bisect_left(range(most), self._clients.next_s, key=end_s)
            skipped = skip_passes(self._scheduler, batch, wanted)
            for req in batch.reqs:
                done = len(req.output_ids)
                req.output_ids.extend(self._answers[req.rid][done : done + skipped])
        self._clock.now_s = end_s(skipped)
