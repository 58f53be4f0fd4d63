"""Scores a leaf by the prefill that it saves, per page and per unit of time held."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .cost import PrefillCost
from .features import Features, features
from .hazard import HazardModel
from .history import Run, Visit
from .scorer import Scorer
from .segments import Layout, Segment, lay_out

# The rate is flat within an age bin, where the older leaf should go first. This is too
# small to reorder anything else.
_TIE_BREAK_PER_AGE = 1e-7


class LearnedScorer(Scorer):
    def __init__(
        self,
        cost: PrefillCost,
        model: HazardModel | None = None,
        describe: Callable[..., Features] = features,
    ):
        self._cost, self._describe = cost, describe
        self.model = model or HazardModel()

    def begin(self, visit: Visit, known: Sequence[Run]) -> None:
        visit.notes = lay_out(visit, known)
        for owner, _, end_block in known:
            for segment in owner.notes.segments:
                if segment.is_reused_by(end_block):
                    self._close(segment, visit.number, reused=True)
        self.model.learn(visit.number)

    def end(self, visit: Visit) -> None:
        layout: Layout = visit.notes
        tokens = visit.prompt_tokens + visit.answer_tokens
        layout.add_answer(tokens // visit.block_tokens)
        for segment in layout.segments:
            segment.features = self._describe(
                segment.kind,
                segment.repeats,
                segment.pause,
                layout.new_tokens,
                visit.answer_tokens,
            )
            blocks = segment.end_block - segment.start_block
            if blocks > 0 and not segment.reused:
                segment.sample = self.model.samples.watch(
                    segment.features, blocks, visit.number, visit.last_used
                )

    def forget(self, visit: Visit, now: int) -> None:
        for segment in visit.notes.segments:
            self._close(segment, now, reused=False)

    def borders(self, visit: Visit) -> Sequence[int]:
        segments = visit.notes.segments[:-1]
        return [segment.end_block * visit.block_tokens for segment in segments]

    def score(self, visit: Visit, end_tokens: int, age: int) -> float:
        layout: Layout = visit.notes
        segment = layout.segments[-1]
        if end_tokens <= visit.prompt_tokens:
            segment = layout.segment_of(max(end_tokens // visit.block_tokens - 1, 0))
        assert segment.features is not None
        # The tail has to go before the cheaper tokens above it can, so the
        # conversation's own tokens are priced together.
        start = min(layout.own_blocks.start * visit.block_tokens, end_tokens)
        cost = self._cost.at_depth((start + end_tokens) // 2) / self._cost.per_token
        rate = self.model.reuse_rate(segment.features, age)
        return rate * cost / (1 + age * _TIE_BREAK_PER_AGE)

    def _close(self, segment: Segment, now: int, reused: bool) -> None:
        if segment.sample is not None:
            self.model.samples.stop_watching(segment.sample, now, reused)
        segment.sample = None
        segment.reused |= reused
