"""Divides a request's tokens into the runs that are likely to share their fate."""

from __future__ import annotations

import math
from collections.abc import Sequence

import msgspec

from .features import Features, Kind
from .history import Run, Visit
from .samples import Sample


class Segment(msgspec.Struct, eq=False, gc=False):
    """The blocks [start, end) of one visit."""

    kind: Kind
    start_block: int
    end_block: int
    # How often these tokens or their conversation came back, and the usual pause.
    repeats: int = 0
    pause: float = 0.0
    reused: bool = False
    # Both are set when the visit ends.
    features: Features | None = None
    sample: Sample | None = None

    def again(self, kind: Kind, start: int, end: int, pause: int) -> Segment:
        """This segment's successor in a later visit."""
        usual = math.sqrt(pause * self.pause) if self.repeats else pause
        return Segment(kind, start, end, self.repeats + 1, max(usual, 1.0))

    def is_reused_by(self, matched_blocks: int) -> bool:
        return _covers_half(matched_blocks, self.start_block, self.end_block)


class Layout(msgspec.Struct, eq=False, gc=False):
    """A visit's segments, from the root down."""

    segments: list[Segment]
    # The prompt's blocks that belong to this conversation and no other.
    own_blocks: range
    new_tokens: int

    def segment_of(self, block: int) -> Segment:
        found = (segment for segment in self.segments if block < segment.end_block)
        return next(found, self.segments[-1])

    def add_answer(self, end_block: int) -> None:
        last, start = self.segments[-1], self.own_blocks.stop
        answer = Segment(Kind.ANSWER, start, end_block, last.repeats, last.pause)
        self.segments.append(answer)


def lay_out(visit: Visit, known: Sequence[Run]) -> Layout:
    """What is known of the prompt makes at most two segments: its deepest run, and
    all that is above that."""
    blocks = visit.prompt_tokens // visit.block_tokens
    if not known:
        new = Segment(Kind.NEW, 0, blocks)
        return Layout([new], range(blocks), visit.prompt_tokens)

    owner, run_start, end = known[-1]
    earlier: Layout = owner.notes
    # A hit on the system prompt alone is not the conversation coming back.
    continues = _covers_half(end, earlier.own_blocks.start, earlier.own_blocks.stop)
    if continues:
        kind, source = Kind.CONTEXT, earlier.segments[-1]
        start = earlier.own_blocks.start
    else:
        kind, source = Kind.SHARED, earlier.segment_of(end - 1)
        start = source.start_block if source.start_block < end else 0
    start = max(start, run_start)
    deepest = source.again(kind, start, end, visit.number - owner.last_used)
    segments = [deepest, Segment(Kind.NEW, end, blocks)]
    if continues:
        segments[1].repeats, segments[1].pause = deepest.repeats, deepest.pause
    if start:
        above = next(run.owner for run in known if start <= run.end_block)
        source = above.notes.segment_of(start - 1)
        pause = visit.number - above.last_used
        segments.insert(0, source.again(Kind.SHARED, 0, start, pause))
    new_tokens = visit.prompt_tokens - end * visit.block_tokens
    return Layout(segments, range(start if continues else end, blocks), new_tokens)


def _covers_half(matched_blocks: int, start: int, end: int) -> bool:
    return matched_blocks > start and 2 * matched_blocks >= start + end
