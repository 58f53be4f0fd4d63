"""Sends a request to the rank where it costs least, counted in tokens of prefill.

The cost on a rank is the sum of the queueing delay, the prefill of the uncached tokens,
the slowdown from the other requests that decode there, and the recomputation that the
new tokens cause if the rank is short of memory.
"""

from __future__ import annotations

import enum
import math
from array import array
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..reuse.hang_ups import RecentHangUps, fingerprint
from ..reuse.next_turn import is_next_turn
from ..reuse.pauses import RecentPauses
from .prefix_table import BLOCK_ENDS, Block, PrefixTable, hash_blocks
from .rank_loads import RankLoad, RankLoads

# A context moves off an overflowing rank only if this share of the destination's cache
# would stay free.
_HEADROOM_SHARE = 0.125
# The assumed length of an answer, since most answers end long before their limit.
_ANSWER_TOKENS = 256
# The chance that a rank will overflow is estimated as its fill to this power.
_FILL_POWER = 4
# A rank's lead in new contexts is capped at _MAX_LEAD, and counts as a load of at most
# _MAX_LEAD_REQUESTS requests. So the lead decides only between almost idle ranks.
_MAX_LEAD, _MAX_LEAD_REQUESTS = 8, 2
# Reading a token from a shared store is assumed to cost this share of prefilling it.
_READ_SHARE = 0.125
# A context counts as live until its idle time exceeds this quantile of the latest
# pauses between turns.
_LIVE_QUANTILE, _PAUSES_REMEMBERED = 0.75, 256
# An abort carries only a request id, so recent ids are remembered. This many last ten
# minutes at 100 requests a second.
_MAX_REQUEST_IDS = 1 << 16


class PlacementOutcome(enum.StrEnum):
    # Sent to the rank that has the request's context, or that got its previous attempt.
    CONTINUED = enum.auto()
    # A new context, sent to the rank where it costs least.
    NEW = enum.auto()
    # Sent away from the rank with its context, which overflows, is busy or is silent.
    MOVED = enum.auto()
    # Sent to the rank that a router or a client asked for.
    NAMED = enum.auto()


class _Option(NamedTuple):
    """The cache match and the load that a request would find on one rank."""

    matched_blocks: int
    uncached_tokens: int
    load: RankLoad
    # The rank's live tokens plus this request's, as a share of its cache's capacity.
    fill: float


class _Match(NamedTuple):
    # For a next turn: the previous turn's rank, and the time since that turn.
    home: int | None = None
    pause_s: float | None = None
    # How many requests have shared this prompt's longest known prefix without being a
    # next turn.
    branches: int = 0


class Placer:
    def __init__(self, capacity_tokens: int, has_shared_store: bool = False):
        """`capacity_tokens` is the size of each rank's cache. With a shared store, each
        rank can read what any other rank has prefilled."""
        self.has_shared_store = has_shared_store
        self._capacity_tokens, self._max_ranks = capacity_tokens, 0
        self.table, self.loads = PrefixTable(), RankLoads()
        # Pauses are keyed by the bit length of the prompt's length. The key None holds
        # the pauses of all returning contexts.
        self._pauses, self._live_s = RecentPauses(_PAUSES_REMEMBERED), 0.0
        # By id, the fingerprints and ranks of the latest requests.
        self._placed: OrderedDict[str, tuple[int, int]] = OrderedDict()
        self._hang_ups: RecentHangUps[int] = RecentHangUps()
        self._first_in_ties = 0
        # Each rank's lead: how many more new contexts it got than the rank with fewest.
        self._leads: Counter[int] = Counter()

    def place(
        self,
        prompt: array,
        namespace: int,
        ranks: Sequence[int],
        now_s: float,
        named: int | None = None,
        request_id: str = "",
    ) -> tuple[int, PlacementOutcome]:
        """Chooses one of `ranks`, or `named` if given, and records that the chosen rank
        has the prompt."""
        self._max_ranks = max(self._max_ranks, len(ranks))
        cache_tokens = self._max_ranks * self._capacity_tokens
        self.table.expire(now_s - self._live_s, cache_tokens)
        hashes, length = hash_blocks(prompt, namespace), len(prompt)
        first = self._first_in_ties = (self._first_in_ties + 1) % len(ranks)
        options = {
            rank: self._option(rank, hashes, length, self.loads.load(rank, length))
            for rank in (*ranks[first:], *ranks[:first])
        }
        home, pause_s, branches = self._match(options, hashes, prompt, namespace, now_s)
        self._count_pause(length, pause_s)
        if self.has_shared_store and home is not None:
            options = _with_reads(options, options[home].uncached_tokens)
        responsive = self.loads.responsive(ranks, now_s)
        choices = {rank: options[rank] for rank in options if rank in responsive}

        key = fingerprint(prompt, namespace)
        last_rank = self._hang_ups.take(key, now_s)
        if named is not None:
            rank, outcome = named, PlacementOutcome.NAMED
        elif last_rank is not None and last_rank in choices:
            # A retry keeps its place in the queue only on the rank of its last attempt.
            rank, outcome = last_rank, PlacementOutcome.CONTINUED
        elif home is None:
            rank = self._for_new_context(choices, length, branches)
            outcome = PlacementOutcome.NEW
        else:
            if home in choices:
                choices[home] = self._home_option(home, hashes, length)
                arrivals = self.loads.arrivals_per_token()
                choices = _for_next_turn(choices, home, arrivals)
            rank = self._cheapest(choices, length, branches)
            stays = rank == home
            outcome = PlacementOutcome.CONTINUED if stays else PlacementOutcome.MOVED

        chosen = options[rank]
        if home is not None and home != rank:
            left = hashes[chosen.matched_blocks : options[home].matched_blocks]
            self.table.drop_own(home, left)
        self.table.add(rank, hashes, length, key, _ANSWER_TOKENS, now_s)
        self.loads.count(rank, length, chosen.uncached_tokens, now_s)
        self._placed[request_id] = key, rank
        if len(self._placed) > _MAX_REQUEST_IDS:
            self._placed.popitem(last=False)
        return rank, outcome

    def aborted(self, request_id: str, now_s: float) -> None:
        if (placed := self._placed.pop(request_id, None)) is not None:
            key, rank = placed
            self._hang_ups.add(key, now_s, rank)

    def forget(self, ranks: Collection[int]) -> None:
        """Forgets the prefixes and requests sent to ranks that were flushed or left."""
        self.table.forget(ranks)
        self.loads.forget(ranks)

    def _count_pause(self, length: int, pause_s: float | None) -> None:
        """`pause_s` is the time since the request's last turn, if it had one."""
        self._pauses.add(length.bit_length(), math.inf if pause_s is None else pause_s)
        if pause_s is not None:
            self._pauses.add(None, pause_s)
            pauses_s = sorted(self._pauses.returns(None).pauses_s)
            self._live_s = pauses_s[int(_LIVE_QUANTILE * len(pauses_s))]

    def _option(
        self, rank: int, hashes: list[int], length: int, load: RankLoad
    ) -> _Option:
        blocks = self.table.match(rank, hashes)
        uncached_tokens = length - BLOCK_ENDS[blocks]
        # A thrashing rank answers late, so its contexts look as if they had ended. Use
        # the load's tokens as a lower bound.
        tokens = max(self.table.live_tokens[rank], load.tokens) + uncached_tokens
        return _Option(blocks, uncached_tokens, load, tokens / self._capacity_tokens)

    def _home_option(self, home: int, hashes: list[int], length: int) -> _Option:
        """Returns the option of staying on `home`, counting only reported load.

        A move costs a prefill, so only load that is certain may cause a move. One
        request is subtracted, since a late report may still include this conversation's
        previous turn.
        """
        load = self.loads.reported_load(home, length)
        load = load._replace(requests=max(load.requests - 1, 0))
        return self._option(home, hashes, length, load)

    def _match(
        self,
        options: dict[int, _Option],
        hashes: list[int],
        prompt: array,
        namespace: int,
        now_s: float,
    ) -> _Match:
        """Finds the prompt's previous turn, or else counts a branch at the end of the
        longest known prefix. A prefix that several ranks have is treated as shared, and
        not as one conversation's."""
        if not (blocks := max(o.matched_blocks for o in options.values())):
            return _Match()
        found = ((rank, self.table.block(rank, hashes[blocks - 1])) for rank in options)
        ends = {rank: block for rank, block in found if block is not None}
        (rank, last), *others = ends.items()
        if (
            not others
            and len(prompt) > last.prompt_tokens
            and is_next_turn(BLOCK_ENDS[blocks + 1], last.prompt_tokens)
            and (
                not self.loads.is_after_report(rank, last.used_s)
                or _repeats_whole(prompt, namespace, last)
            )
        ):
            return _Match(rank, now_s - last.used_s, last.branches)
        branches = 1 + max(block.branches for block in ends.values())
        for block in ends.values():
            block.branches = branches
        return _Match(branches=branches)

    def _for_new_context(
        self, options: dict[int, _Option], length: int, branches: int
    ) -> int:
        """Chooses the rank for a new context.

        Load reports do not show a conversation between its turns, so an idle rank that
        has the system prompt would get every new context. To prevent that, a rank's
        lead is a lower bound on its number of requests.
        """
        leads, raised = self._leads, {}
        for rank, option in options.items():
            requests = max(option.load.requests, min(leads[rank], _MAX_LEAD_REQUESTS))
            raised[rank] = option._replace(load=option.load._replace(requests=requests))
        leads[chosen := self._cheapest(raised, length, branches)] += 1
        least = min(leads[rank] for rank in options)
        for rank in options:
            leads[rank] = min(leads[rank] - least, _MAX_LEAD)
        return chosen

    def _cheapest(self, options: dict[int, _Option], length: int, branches: int) -> int:
        returned_s, first_turns = self._pauses.returns(length.bit_length())
        turns = len(returned_s) / (first_turns + 1)
        new_tokens = min(option.uncached_tokens for option in options.values())

        def cost(rank: int) -> float:
            _, uncached_tokens, load, fill = options[rank]
            # A second copy of a prefix will serve about as many requests as the first.
            prefill = new_tokens + (uncached_tokens - new_tokens) / max(branches, 1)
            # On a rank that overflows, each later turn prefills these tokens again.
            displaced = prefill * turns * min(fill, 1) ** _FILL_POWER
            return _delay_tokens(load) + prefill + displaced

        return min(options, key=cost)


def _repeats_whole(prompt: array, namespace: int, last: Block) -> bool:
    """Whether the prompt starts with the whole earlier prompt. A different question
    about the same document does not: it diverges before the earlier prompt ends."""
    return fingerprint(prompt[: last.prompt_tokens], namespace) == last.prompt_key


def _with_reads(options: dict[int, _Option], new_tokens: int) -> dict[int, _Option]:
    """Prices the stored tokens that a rank lacks as a read, and not as a prefill."""
    return {
        rank: option._replace(
            uncached_tokens=new_tokens
            + int(_READ_SHARE * (option.uncached_tokens - new_tokens))
        )
        for rank, option in options.items()
    }


def _for_next_turn(
    options: dict[int, _Option], home: int, arrivals_per_token: float
) -> dict[int, _Option]:
    """Returns the ranks that a next turn may go to. `arrivals_per_token` is the number
    of requests that reach the server while a rank prefills one token."""
    at_home = options[home]
    # Skip ranks whose wait exceeds the prefill that the move needs. Moving between two
    # backlogged ranks would only make both queues longer.
    others = {
        rank: option
        for rank, option in options.items()
        if rank != home and option.load.wait_tokens < option.uncached_tokens
    }
    # A rank that overflows has to prefill some context again in any case.
    if at_home.fill > 1 and others:
        roomiest = min(others, key=lambda rank: others[rank].fill)
        if others[roomiest].fill <= 1 - _HEADROOM_SHARE:
            return {roomiest: others[roomiest]}

    def is_worth_it(option: _Option) -> bool:
        extra_tokens = option.uncached_tokens - at_home.uncached_tokens
        saved_tokens = _delay_tokens(at_home.load) - _delay_tokens(option.load)
        # The extra prefill also delays that rank's requests and those that arrive
        # meanwhile, which may move in turn. Under DP attention it slows every rank.
        delayed = 1 + option.load.requests + arrivals_per_token * extra_tokens
        return extra_tokens * delayed <= saved_tokens

    return {
        rank: option
        for rank, option in options.items()
        if rank == home or (rank in others and is_worth_it(option))
    }


def _delay_tokens(load: RankLoad) -> float:
    """The delay that a rank's load causes a new request, in tokens of prefill."""
    return load.wait_tokens + _ANSWER_TOKENS * load.requests
