"""What a new context would displace, on the device and the host together."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import islice

import msgspec

from ..history import Run, Visit
from ..scorer import Scorer

# Victims are sought among this many of the oldest contexts, so that the work for a
# request does not grow with the pool.
_CANDIDATES = 32


class _Context(msgspec.Struct, gc=False):
    """The `tokens` that one visit was the last to use, which end at `end_tokens`."""

    tokens: int
    end_tokens: int


class Room:
    """A model of the cache, with one entry for each context.

    The tree ranks leaves, and on the device alone. The model may drop another context
    than the tree does, which is put right when either of the two returns.
    """

    def __init__(self, scorer: Scorer, capacity_tokens: int):
        self._scorer, self._free_tokens = scorer, capacity_tokens
        self._running: dict[Visit, _Context] = {}
        self._idle: OrderedDict[Visit, _Context] = OrderedDict()

    def admit(self, visit: Visit, known: Sequence[Run], hit_tokens: int) -> None:
        for owner, start, end in known:
            if context := self._idle.get(owner) or self._running.get(owner):
                self._take(owner, context, min(end, context.end_tokens) - start)
        # A hit that is too fine for the history stays with whoever brought it.
        borrowed = max(hit_tokens - (known[-1].end_tokens if known else 0), 0)
        context = _Context(visit.prompt_tokens - borrowed, visit.prompt_tokens)
        self._running[visit] = context
        self._free_tokens -= context.tokens
        for _, victim, tokens in list(self._victims(0, visit.number)):
            context = self._idle[victim]
            context.end_tokens -= tokens
            self._take(victim, context, tokens)

    def release(self, visit: Visit) -> None:
        if (context := self._running.pop(visit, None)) is None:
            # It was running already when admission was switched on.
            context = _Context(visit.prompt_tokens, visit.prompt_tokens)
            self._free_tokens -= context.tokens
        context.tokens += visit.answer_tokens
        context.end_tokens += visit.answer_tokens
        self._free_tokens -= visit.answer_tokens
        if context.tokens:
            self._idle[visit] = context
            if not self._score(visit, context, visit.last_used):
                self._idle.move_to_end(visit, last=False)

    def loss(self, new_tokens: int, now: int) -> float:
        """The summed score of the tokens that would have to go. Infinite if running
        requests leave too little."""
        loss, missing = 0.0, new_tokens - self._free_tokens
        for score, _, tokens in self._victims(new_tokens, now):
            loss, missing = loss + score * tokens, missing - tokens
        return math.inf if missing > 0 else loss

    def _victims(self, new_tokens: int, now: int) -> Iterator[tuple[float, Visit, int]]:
        """Each one's score, and the tokens that it has to give up."""
        missing, oldest = new_tokens - self._free_tokens, iter(self._idle.items())
        while missing > 0 and (candidates := list(islice(oldest, _CANDIDATES))):
            scored = [(self._score(*pair, now), *pair) for pair in candidates]
            for score, visit, context in sorted(scored, key=lambda row: row[0]):
                yield score, visit, min(context.tokens, missing)
                if (missing := missing - context.tokens) <= 0:
                    return

    def _score(self, visit: Visit, context: _Context, now: int) -> float:
        # At its middle, since the tail may be an answer that nobody sends back.
        middle = context.end_tokens - context.tokens // 2
        return self._scorer.score(visit, middle, now - visit.last_used)

    def _take(self, visit: Visit, context: _Context, tokens: int) -> None:
        tokens = min(max(tokens, 0), context.tokens)
        context.tokens -= tokens
        self._free_tokens += tokens
        if not context.tokens:
            self._idle.pop(visit, None)
