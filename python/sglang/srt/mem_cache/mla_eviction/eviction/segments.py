"""Divides a request's tokens into segments, each with its own chance of reuse."""

from __future__ import annotations

import math
from collections.abc import Sequence

import msgspec

from ..reuse.history import AccessRecord, KnownSpan
from ..reuse.next_turn import is_next_turn
from .covariates import Covariates, SegmentKind
from .samples import Sample


class Segment(msgspec.Struct, eq=False, gc=False):
    """A run of one request's tokens."""

    kind: SegmentKind
    start_tokens: int
    end_tokens: int
    # How many times these tokens or their conversation came back, and the usual pause
    # between uses, in admitted requests.
    repeats: int = 0
    pause: float = 0.0
    # Set once the request has ended.
    covariates: Covariates | None = None
    sample: Sample | None = None
    idle_since: int = 0

    def again(self, kind: SegmentKind, start: int, end: int, pause: int) -> Segment:
        """Returns this segment's successor in a later request."""
        usual = math.sqrt(pause * self.pause) if self.repeats else pause
        return Segment(kind, start, end, self.repeats + 1, max(usual, 1.0))

    def is_reused_by(self, matched_tokens: int) -> bool:
        """Whether a later prompt's match covers at least half of this segment."""
        start, end = self.start_tokens, self.end_tokens
        return matched_tokens > start and 2 * matched_tokens >= start + end


class SegmentLayout(msgspec.Struct, eq=False, gc=False):
    """A request's segments, from the root down."""

    segments: list[Segment]
    # The prompt's tokens that belong to this conversation and no other.
    own_start_tokens: int
    own_end_tokens: int
    new_tokens: int
    # Carries the conversation's `repeats` and `pause`, which the next turn updates.
    turn: Segment

    def segment_at(self, depth_tokens: int) -> Segment:
        """Returns the segment with the token just before this depth."""
        for segment in self.segments:
            if depth_tokens <= segment.end_tokens:
                break
        return segment

    def is_continued_by(self, matched_tokens: int) -> bool:
        """Whether a later prompt's match covers at least half of the tokens that belong
        to this conversation alone."""
        start, end = self.own_start_tokens, self.own_end_tokens
        return matched_tokens > start and is_next_turn(
            matched_tokens, end, (end - start) / 2
        )

    def add_answer(self, end_tokens: int) -> None:
        if end_tokens > (start := self.own_end_tokens):
            turn = self.turn
            answer = Segment(
                SegmentKind.ANSWER, start, end_tokens, turn.repeats, turn.pause
            )
            self.segments.append(answer)


def layout_of(record: AccessRecord) -> SegmentLayout:
    """Returns the layout that the learned scorer has stored on `record`."""
    assert isinstance(record.scorer_state, SegmentLayout)
    return record.scorer_state


def lay_out(record: AccessRecord, known: Sequence[KnownSpan]) -> SegmentLayout:
    """Divides a prompt into segments. The part that earlier requests used becomes at
    most two segments: the deepest span, and everything above that span."""
    length = record.prompt_tokens // record.sub_block_tokens * record.sub_block_tokens
    if not known:
        new = Segment(SegmentKind.NEW, 0, length)
        return SegmentLayout([new], 0, length, record.prompt_tokens, new)

    owner, run_start, end = known[-1]
    earlier = layout_of(owner)
    if continues := earlier.is_continued_by(end):
        kind, source, start = (
            SegmentKind.CONTEXT,
            earlier.turn,
            earlier.own_start_tokens,
        )
    else:
        kind, source = SegmentKind.SHARED, earlier.segment_at(end)
        start = source.start_tokens if source.start_tokens < end else 0
    start = max(start, run_start)
    deepest = source.again(kind, start, end, record.number - owner.last_used)
    segments, new = [deepest], Segment(SegmentKind.NEW, end, length)
    if continues:
        new.repeats, new.pause = deepest.repeats, deepest.pause
    if length > end:
        segments.append(new)
    if start:
        above = next(run.owner for run in known if start <= run.end_tokens)
        source, pause = (
            layout_of(above).segment_at(start),
            record.number - above.last_used,
        )
        segments.insert(0, source.again(SegmentKind.SHARED, 0, start, pause))
    own_start = start if continues else end
    return SegmentLayout(segments, own_start, length, record.prompt_tokens - end, new)
