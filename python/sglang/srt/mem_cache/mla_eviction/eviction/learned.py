"""Scores a leaf by the prefill that it saves, per page and per unit of time held.

The score is a hit density (expected hits for each unit of space and time held) as in
LHD, weighted here by recompute cost. See Beckmann, Chen and Cidon, "LHD: Improving
Cache Hit Rate by Maximizing Hit Density", NSDI 2018.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..model.cost import PrefillCost
from ..reuse.history import AccessRecord, KnownSpan
from .covariates import Covariates, SegmentKind, covariates_of
from .hazard import HazardModel
from .scorer import Scorer
from .segments import Segment, lay_out, layout_of

# Breaks ties within an age bin, where the rate can be flat, so that the older leaf is
# evicted first. The term is too small to reorder other leaves.
_TIE_BREAK_PER_AGE = 1e-7


class LearnedScorer(Scorer):
    def __init__(
        self,
        cost: PrefillCost,
        model: HazardModel | None = None,
        describe: Callable[..., Covariates] = covariates_of,
    ):
        self._cost, self._describe = cost, describe
        self.model = model or HazardModel()

    def begin(self, record: AccessRecord, known: Sequence[KnownSpan]) -> None:
        record.scorer_state = lay_out(record, known)
        for owner, _, end_tokens in known:
            if not owner.running:
                self._note_reuse(owner, end_tokens, record.number)
        self.model.learn(record.number)

    def end(self, record: AccessRecord) -> None:
        layout = layout_of(record)
        tokens = record.prompt_tokens + record.answer_tokens
        layout.add_answer(tokens // record.sub_block_tokens * record.sub_block_tokens)
        for segment in layout.segments:
            self._describe_segment(record, segment, record.last_used)
            # If a later request reused the segment while this request ran, the later
            # request opens the sample instead.
            if not segment.is_reused_by(record.reused_tokens):
                self._open_sample(record, segment)
        self._mark_abandoned(record, record.last_used)

    def forget(self, record: AccessRecord, now: int) -> None:
        for segment in layout_of(record).segments:
            self._close_sample(segment, now, reused=False)

    def split_depths(self, record: AccessRecord) -> Sequence[int]:
        return [segment.end_tokens for segment in layout_of(record).segments[:-1]]

    def score(self, record: AccessRecord, end_tokens: int, age: int) -> float:
        layout = layout_of(record)
        end_tokens -= end_tokens % record.sub_block_tokens
        now, segment = record.last_used + age, layout.segment_at(end_tokens)
        rate = self._rate(segment, now)
        if segment.kind in (SegmentKind.ANSWER, SegmentKind.ABANDONED):
            rate = self._rate_with_prompt(record, segment, end_tokens, rate, now)
        # A tail must be evicted before the cheaper tokens above it can be, so all of
        # the conversation's own tokens get the cost at their middle depth.
        start = min(layout.own_start_tokens, end_tokens)
        cost = self._cost.at_depth((start + end_tokens) // 2) / self._cost.per_token
        return rate * cost / (1 + age * _TIE_BREAK_PER_AGE)

    def _rate(self, segment: Segment, now: int) -> float:
        assert segment.covariates is not None
        return self.model.reuse_rate(segment.covariates, now - segment.idle_since)

    def _rate_with_prompt(
        self,
        record: AccessRecord,
        tail: Segment,
        end_tokens: int,
        rate: float,
        now: int,
    ) -> float:
        """Caps a tail segment's rate at the token-weighted average of the tail and the
        segments above it, since keeping the tail also keeps those segments. Segments
        that a later request has reused are left out."""
        segments = layout_of(record).segments
        tokens = max(end_tokens - tail.start_tokens, 1)
        reuses = rate * tokens
        for above in reversed(segments[: segments.index(tail)]):
            if above.end_tokens <= record.reused_tokens:
                break
            size = above.end_tokens - above.start_tokens
            reuses, tokens = reuses + self._rate(above, now) * size, tokens + size
            rate = min(rate, reuses / tokens)
        return rate

    def _note_reuse(self, owner: AccessRecord, matched_tokens: int, now: int) -> None:
        """Notes that a later prompt repeats the first `matched_tokens` of `owner`."""
        for segment in layout_of(owner).segments:
            if segment.is_reused_by(matched_tokens):
                self._close_sample(segment, now, reused=True)
        self._mark_abandoned(owner, now)

    def _mark_abandoned(self, record: AccessRecord, now: int) -> None:
        """Makes an ABANDONED segment of the tokens that the next turn left out."""
        layout = layout_of(record)
        segments, start = layout.segments, record.reused_tokens
        last = segments[-1]
        if not layout.is_continued_by(start) or start >= last.end_tokens:
            return
        if last.kind == SegmentKind.ABANDONED and last.start_tokens == start:
            return
        turn = layout.turn
        abandoned = Segment(
            SegmentKind.ABANDONED, start, last.end_tokens, turn.repeats, turn.pause
        )
        while segments[-1].start_tokens >= start:
            self._close_sample(segments.pop(), now, reused=False)
        self._close_sample(segments[-1], now, reused=False)
        segments[-1].end_tokens = start
        segments.append(abandoned)
        self._describe_segment(record, abandoned, now)
        self._open_sample(record, abandoned)

    def _describe_segment(
        self, record: AccessRecord, segment: Segment, now: int
    ) -> None:
        segment.idle_since = now
        segment.covariates = self._describe(
            segment.kind,
            segment.repeats,
            segment.pause,
            layout_of(record).new_tokens,
            record.answer_tokens,
        )

    def _open_sample(self, record: AccessRecord, segment: Segment) -> None:
        assert segment.covariates is not None
        tokens = max(segment.end_tokens - segment.start_tokens, record.sub_block_tokens)
        segment.sample = self.model.samples.open_sample(
            segment.covariates, tokens, record.number, segment.idle_since
        )

    def _close_sample(self, segment: Segment, now: int, reused: bool) -> None:
        if segment.sample is not None:
            self.model.samples.close_sample(segment.sample, now, reused)
        segment.sample = None
