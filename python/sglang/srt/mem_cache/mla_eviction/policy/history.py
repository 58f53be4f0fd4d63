"""Remembers which request last used each prefix, for longer than the cache holds it.

That tells a returning conversation from a new one, and gives the reuse model its
examples, whether or not the tokens were still cached when they came back.
"""

from __future__ import annotations

import math
from array import array
from collections import OrderedDict
from itertools import count, takewhile
from typing import cast

import msgspec
import xxhash

from .reuse import Features, Kind, ReuseModel, Sample, features


def chain_hashes(tokens: array, block: int, seed: int) -> list[int]:
    """A hash for each whole block of `tokens`, which also covers all before it."""
    hashes = []
    with memoryview(tokens) as view:
        for end in range(block, len(tokens) + 1, block):
            seed = xxhash.xxh3_64_intdigest(view[end - block : end], seed)
            hashes.append(seed)
    return hashes


class Segment(msgspec.Struct, eq=False, gc=False):
    """The blocks [start, end) of one visit, which are likely to share their fate."""

    kind: Kind
    start: int
    end: int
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


class Visit(msgspec.Struct, eq=False, gc=False):
    """One request's use of a chain of tokens."""

    number: int
    last_used: int
    segments: list[Segment]
    prompt_tokens: int
    new_tokens: int
    # The prompt's blocks that belong to this conversation and no other.
    own: range
    # Where hashing resumes once the answer is known.
    last_hash: int
    unhashed: array
    running: bool = True
    answer_tokens: int = 0
    # The leaf that was last scored by this visit.
    leaf: int | None = None

    def segment_of(self, block: int) -> Segment:
        return next((s for s in self.segments if block < s.end), self.segments[-1])

    def is_continued_by(self, matched_blocks: int) -> bool:
        """A hit on the system prompt alone is not the conversation coming back."""
        return _covers_half(matched_blocks, self.own.start, self.own.stop)


def _covers_half(matched_blocks: int, start: int, end: int) -> bool:
    return matched_blocks > start and 2 * matched_blocks >= start + end


class History:
    def __init__(self, model: ReuseModel, block: int, capacity_blocks: int):
        # The clock counts admitted requests, which all ranks see alike.
        self.now = 0
        self.block = block
        self._model = model
        self._capacity = capacity_blocks
        self._last_visit: OrderedDict[int, Visit] = OrderedDict()

    def begin(self, prompt: array, namespace: int) -> Visit:
        self.now += 1
        hashes = chain_hashes(prompt, self.block, namespace)
        lookups = takewhile(bool, map(self._last_visit.get, hashes))
        owners = cast(list[Visit], list(lookups))
        known = len(owners)
        # The conversation's last turn, if it has one.
        previous = owners[-1] if owners and owners[-1].is_continued_by(known) else None

        segments = self._known_segments(owners, previous)
        new, own_start = Segment(Kind.NEW, known, len(hashes)), known
        if previous is not None:
            context = segments[-1]
            new.repeats, new.pause = context.repeats, context.pause
            own_start = context.start
        visit = Visit(
            number=self.now,
            last_used=self.now,
            segments=[*segments, new],
            prompt_tokens=len(prompt),
            new_tokens=len(prompt) - known * self.block,
            own=range(own_start, len(hashes)),
            last_hash=hashes[-1] if hashes else namespace,
            unhashed=prompt[len(hashes) * self.block :],
        )

        for owner, end in dict(zip(owners, count(1))).items():
            for segment in owner.segments:
                if _covers_half(end, segment.start, segment.end):
                    self._close(segment, reused=True)
        self._remember(visit, hashes)
        return visit

    def end(self, visit: Visit, answer: array) -> None:
        """The visit's idle time starts here."""
        start, last = visit.own.stop, visit.segments[-1]
        hashes = chain_hashes(visit.unhashed + answer, self.block, visit.last_hash)
        visit.unhashed = answer[:0]
        self._remember(visit, [h for h in hashes if h not in self._last_visit])
        visit.segments.append(
            Segment(Kind.ANSWER, start, start + len(hashes), last.repeats, last.pause)
        )
        visit.running, visit.last_used = False, self.now
        visit.answer_tokens = len(answer)
        for segment in visit.segments:
            self._open(visit, segment)

    def features_at(self, visit: Visit, depth: int) -> Features:
        """Of the tokens that end at `depth`, in a visit that has ended."""
        segment = visit.segments[-1]
        if depth <= visit.prompt_tokens:
            segment = visit.segment_of(max(depth // self.block - 1, 0))
        assert segment.features is not None
        return segment.features

    def _known_segments(
        self, owners: list[Visit], previous: Visit | None
    ) -> list[Segment]:
        """At most two: the deepest run of known blocks, and all that is above it."""
        if not owners:
            return []
        known, deepest = len(owners), owners[-1]
        if previous is not None:
            kind, source, start = (
                Kind.CONTEXT,
                previous.segments[-1],
                previous.own.start,
            )
        else:
            kind, source = Kind.SHARED, deepest.segment_of(known - 1)
            start = source.start if source.start < known else 0
        start = max(start, owners.index(deepest))
        segments = [source.again(kind, start, known, self.now - deepest.last_used)]
        if start:
            above = owners[start - 1]
            source, pause = above.segment_of(start - 1), self.now - above.last_used
            segments.insert(0, source.again(Kind.SHARED, 0, start, pause))
        return segments

    def _open(self, visit: Visit, segment: Segment) -> None:
        segment.features = features(
            segment.kind,
            segment.repeats,
            segment.pause,
            visit.new_tokens,
            visit.answer_tokens,
        )
        if (blocks := segment.end - segment.start) > 0 and not segment.reused:
            segment.sample = self._model.watch(
                segment.features, blocks, visit.number, self.now
            )

    def _close(self, segment: Segment, reused: bool) -> None:
        if segment.sample is not None:
            self._model.stop_watching(segment.sample, self.now, reused)
        segment.sample = None
        segment.reused |= reused

    def _remember(self, visit: Visit, hashes: list[int]) -> None:
        last_visit = self._last_visit
        # Backwards, so that a chain is forgotten from its tail.
        for block_hash in reversed(hashes):
            last_visit[block_hash] = visit
            last_visit.move_to_end(block_hash)
        excess = range(len(last_visit) - self._capacity)
        for owner in {last_visit.popitem(last=False)[1]: None for _ in excess}:
            # A return could no longer be seen, so its absence is no evidence.
            for segment in owner.segments:
                self._close(segment, reused=False)
