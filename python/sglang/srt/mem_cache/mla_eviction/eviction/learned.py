"""Scores a leaf by the prefill that it saves, per page and per unit of time held."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..model.cost import PrefillCost
from ..reuse.history import AccessRecord, KnownSpan
from .covariates import Covariates, Kind, features
from .hazard import HazardModel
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
        describe: Callable[..., Covariates] = features,
    ):
        self._cost, self._describe = cost, describe
        self.model = model or HazardModel()

    def begin(self, record: AccessRecord, known: Sequence[KnownSpan]) -> None:
        record.notes = lay_out(record, known)
        for owner, _, end_tokens in known:
            if not owner.running:
                self._follow(owner, end_tokens, record.number)
        self.model.learn(record.number)

    def end(self, record: AccessRecord) -> None:
        layout: Layout = record.notes
        tokens = record.prompt_tokens + record.answer_tokens
        layout.add_answer(tokens // record.sub_block_tokens * record.sub_block_tokens)
        for segment in layout.segments:
            self._describe_segment(record, segment, record.last_used)
            # One that was reused while the visit ran is a later visit's to watch.
            if not segment.is_reused_by(record.taken_tokens):
                self._watch(record, segment)
        self._leave_behind(record, record.last_used)

    def forget(self, record: AccessRecord, now: int) -> None:
        for segment in record.notes.segments:
            self._stop_watching(segment, now, reused=False)

    def borders(self, record: AccessRecord) -> Sequence[int]:
        return [segment.end_tokens for segment in record.notes.segments[:-1]]

    def score(self, record: AccessRecord, end_tokens: int, age: int) -> float:
        layout: Layout = record.notes
        end_tokens -= end_tokens % record.sub_block_tokens
        now, segment = record.last_used + age, layout.segment_at(end_tokens)
        rate = self._rate(segment, now)
        if segment.kind in (Kind.ANSWER, Kind.LEFT):
            rate = self._rate_with_prompt(record, segment, end_tokens, rate, now)
        # The tail has to go before the cheaper tokens above it can, so the
        # conversation's own tokens are priced together.
        start = min(layout.own_start_tokens, end_tokens)
        cost = self._cost.at_depth((start + end_tokens) // 2) / self._cost.per_token
        return rate * cost / (1 + age * _TIE_BREAK_PER_AGE)

    def _rate(self, segment: Segment, now: int) -> float:
        assert segment.features is not None
        return self.model.reuse_rate(segment.features, now - segment.idle_since)

    def _rate_with_prompt(
        self,
        record: AccessRecord,
        tail: Segment,
        end_tokens: int,
        rate: float,
        now: int,
    ) -> float:
        """Keeping a short tail keeps all that is above it. So its rate is at most the
        average with the segments above, as far as no later visit has taken them."""
        segments = record.notes.segments
        tokens = max(end_tokens - tail.start_tokens, 1)
        reuses = rate * tokens
        for above in reversed(segments[: segments.index(tail)]):
            if above.end_tokens <= record.taken_tokens:
                break
            size = above.end_tokens - above.start_tokens
            reuses, tokens = reuses + self._rate(above, now) * size, tokens + size
            rate = min(rate, reuses / tokens)
        return rate

    def _follow(self, owner: AccessRecord, matched_tokens: int, now: int) -> None:
        """A later prompt repeats this much of the tokens of `owner`."""
        for segment in owner.notes.segments:
            if segment.is_reused_by(matched_tokens):
                self._stop_watching(segment, now, reused=True)
        self._leave_behind(owner, now)

    def _leave_behind(self, record: AccessRecord, now: int) -> None:
        """What the next turn did not repeat no longer awaits that turn."""
        layout: Layout = record.notes
        segments, start = layout.segments, record.taken_tokens
        last = segments[-1]
        if not layout.is_continued_by(start) or start >= last.end_tokens:
            return
        if last.kind == Kind.LEFT and last.start_tokens == start:
            return
        turn = layout.turn
        left = Segment(Kind.LEFT, start, last.end_tokens, turn.repeats, turn.pause)
        while segments[-1].start_tokens >= start:
            self._stop_watching(segments.pop(), now, reused=False)
        self._stop_watching(segments[-1], now, reused=False)
        segments[-1].end_tokens = start
        segments.append(left)
        self._describe_segment(record, left, now)
        self._watch(record, left)

    def _describe_segment(
        self, record: AccessRecord, segment: Segment, now: int
    ) -> None:
        segment.idle_since = now
        segment.features = self._describe(
            segment.kind,
            segment.repeats,
            segment.pause,
            record.notes.new_tokens,
            record.answer_tokens,
        )

    def _watch(self, record: AccessRecord, segment: Segment) -> None:
        assert segment.features is not None
        tokens = max(segment.end_tokens - segment.start_tokens, record.sub_block_tokens)
        segment.sample = self.model.samples.watch(
            segment.features, tokens, record.number, segment.idle_since
        )

    def _stop_watching(self, segment: Segment, now: int, reused: bool) -> None:
        if segment.sample is not None:
            self.model.samples.stop_watching(segment.sample, now, reused)
        segment.sample = None
