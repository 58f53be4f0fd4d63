"""Scores a leaf by the prefill that it saves, per page and per unit of time held."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .cost import PrefillCost
from .features import Features, Kind, features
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
        for owner, _, end_tokens in known:
            if not owner.running:
                self._follow(owner, end_tokens, visit.number)
        self.model.learn(visit.number)

    def end(self, visit: Visit) -> None:
        layout: Layout = visit.notes
        tokens = visit.prompt_tokens + visit.answer_tokens
        layout.add_answer(tokens // visit.grain_tokens * visit.grain_tokens)
        for segment in layout.segments:
            self._describe_segment(visit, segment, visit.last_used)
            # One that was reused while the visit ran is a later visit's to watch.
            if not segment.is_reused_by(visit.taken_tokens):
                self._watch(visit, segment)
        self._leave_behind(visit, visit.last_used)

    def forget(self, visit: Visit, now: int) -> None:
        for segment in visit.notes.segments:
            self._stop_watching(segment, now, reused=False)

    def borders(self, visit: Visit) -> Sequence[int]:
        return [segment.end_tokens for segment in visit.notes.segments[:-1]]

    def score(self, visit: Visit, end_tokens: int, age: int) -> float:
        layout: Layout = visit.notes
        end_tokens -= end_tokens % visit.grain_tokens
        now, segment = visit.last_used + age, layout.segment_at(end_tokens)
        rate = self._rate(segment, now)
        if segment.kind in (Kind.ANSWER, Kind.LEFT):
            rate = self._rate_with_prompt(visit, segment, end_tokens, rate, now)
        # The tail has to go before the cheaper tokens above it can, so the
        # conversation's own tokens are priced together.
        start = min(layout.own_start_tokens, end_tokens)
        cost = self._cost.at_depth((start + end_tokens) // 2) / self._cost.per_token
        return rate * cost / (1 + age * _TIE_BREAK_PER_AGE)

    # What was learned alone, whatever a subclass makes of it.
    learned_score = score

    def forecast(
        self, visit: Visit, known: Sequence[Run], depth_tokens: int, answer_tokens: int
    ) -> float:
        """The score that a prompt's tokens at this depth would have after its visit."""
        layout = lay_out(visit, known)
        part = layout.segment_at(depth_tokens)
        described = self._describe(
            part.kind, part.repeats, part.pause, layout.new_tokens, answer_tokens
        )
        cost = self._cost.at_depth(depth_tokens) / self._cost.per_token
        return self.model.reuse_rate(described, 0) * cost

    def _rate(self, segment: Segment, now: int) -> float:
        assert segment.features is not None
        return self.model.reuse_rate(segment.features, now - segment.idle_since)

    def _rate_with_prompt(
        self, visit: Visit, tail: Segment, end_tokens: int, rate: float, now: int
    ) -> float:
        """Keeping a short tail keeps all that is above it. So its rate is at most the
        average with the segments above, as far as no later visit has taken them."""
        segments = visit.notes.segments
        tokens = max(end_tokens - tail.start_tokens, 1)
        reuses = rate * tokens
        for above in reversed(segments[: segments.index(tail)]):
            if above.end_tokens <= visit.taken_tokens:
                break
            size = above.end_tokens - above.start_tokens
            reuses, tokens = reuses + self._rate(above, now) * size, tokens + size
            rate = min(rate, reuses / tokens)
        return rate

    def _follow(self, owner: Visit, matched_tokens: int, now: int) -> None:
        """A later prompt repeats this much of the tokens of `owner`."""
        for segment in owner.notes.segments:
            if segment.is_reused_by(matched_tokens):
                self._stop_watching(segment, now, reused=True)
        self._leave_behind(owner, now)

    def _leave_behind(self, visit: Visit, now: int) -> None:
        """What the next turn did not repeat no longer awaits that turn."""
        layout: Layout = visit.notes
        segments, start = layout.segments, visit.taken_tokens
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
        self._describe_segment(visit, left, now)
        self._watch(visit, left)

    def _describe_segment(self, visit: Visit, segment: Segment, now: int) -> None:
        segment.idle_since = now
        segment.features = self._describe(
            segment.kind,
            segment.repeats,
            segment.pause,
            visit.notes.new_tokens,
            visit.answer_tokens,
        )

    def _watch(self, visit: Visit, segment: Segment) -> None:
        assert segment.features is not None
        tokens = max(segment.end_tokens - segment.start_tokens, visit.grain_tokens)
        segment.sample = self.model.samples.watch(
            segment.features, tokens, visit.number, segment.idle_since
        )

    def _stop_watching(self, segment: Segment, now: int, reused: bool) -> None:
        if segment.sample is not None:
            self.model.samples.stop_watching(segment.sample, now, reused)
        segment.sample = None
