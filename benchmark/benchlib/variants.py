"""Variants of our eviction policy for replays: with one idea off, or with hints."""

import numpy as np

from sglang.srt.managers.kv_hints import KvHintAction, KvHintsEnvelope
from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.events import RequestAdmitted
from sglang_mla_eviction.eviction.covariates import covariates_of
from sglang_mla_eviction.eviction.hazard import HazardModel
from sglang_mla_eviction.eviction.learned import LearnedScorer
from sglang_mla_eviction.eviction.queued_prefixes import QueuedPrefixes
from sglang_mla_eviction.hints.listener import HintListener
from sglang_mla_eviction.hints.parsing import ACTION_TYPE
from sglang_mla_eviction.tools.replay.scenario import ReplayPolicy


class _Untrained(HazardModel):
    def learn(self, now):
        pass


class _WithoutSplits(LearnedScorer):
    def split_depths(self, record):
        return ()


def _features_without(**fixed):
    def describe(kind, repeats, pause, new, answer):
        given = {"pause": pause, "new": new, "answer": answer}
        return covariates_of(kind, repeats, **given | fixed)

    return _with(lambda cost: LearnedScorer(cost, describe=describe))


def _with(scorer, queued=QueuedPrefixes, **options):
    def adapt(cache, trace):
        cache.use_scorer(scorer(cache.cost), queued=queued(), **options)

    return adapt


def _without_trims(cache, trace):
    cache.splitter.slack_tokens = cache.pool_tokens


_WITHOUT = {
    "learning": _with(lambda cost: LearnedScorer(cost, _Untrained())),
    "recompute cost": _with(lambda cost: LearnedScorer(cost.weighted(0))),
    "splits": _with(_WithoutSplits),
    "waiting requests": _with(LearnedScorer, lambda: QueuedPrefixes(lasts_requests=0)),
    "the LRU guard": _with(LearnedScorer, uses_lru_guard=False),
    "trims": _without_trims,
    "usual pause": _features_without(pause=0),
    "lengths": _features_without(new=0, answer=0),
}
ABLATIONS = [ReplayPolicy(name, (FLAG,), adapt) for name, adapt in _WITHOUT.items()]


def reraise(error):
    raise error


def _pauses_s(trace):
    """For each request, the time until a later prompt repeats its last whole block."""
    next_ms, pauses = {}, []
    for request in reversed(trace.requests):
        blocks = request.blocks[: request.input_length // trace.block_size].tolist()
        returns_ms = next_ms.get(blocks[-1], np.inf) if blocks else np.inf
        pauses.append((returns_ms - request.arrival_ms) / 1000)
        next_ms |= dict.fromkeys(blocks, request.arrival_ms)
    return pauses[::-1]


def _hinting(name, keep_s):
    """`keep_s` gives a hint from the pause, which is infinite if it never ends."""

    def adapt(cache, trace):
        requests, now_s = zip(trace.requests, _pauses_s(trace), strict=True), 0.0

        def add_hint(event):
            nonlocal now_s
            request, pause_s = next(requests)
            now_s, seconds = request.arrival_ms / 1000, keep_s(pause_s)
            kind = {"action_id": "", "action_type": ACTION_TYPE, "action_version": "1"}
            action = KvHintAction(**kind, payload={"seconds": seconds})
            actions = [] if seconds is None else [action]
            event.req.kv_hints = KvHintsEnvelope(
                protocol_version="1", message_id="", actions=actions
            )

        cache.events.subscribe({RequestAdmitted: add_hint}, reraise)
        cache.events.subscribe(HintListener(cache, lambda: now_s).handlers(), reraise)

    return ReplayPolicy(name, (FLAG,), adapt)


HINTING = [
    _hinting("No hints", lambda s: None),
    _hinting("True: won't return", lambda s: 0 if s == np.inf else None),
    _hinting("Also keep", lambda s: 0 if s == np.inf else 120 if s < 120 else None),
    _hinting("All lie", lambda s: 120 if s == np.inf else 0),
]
