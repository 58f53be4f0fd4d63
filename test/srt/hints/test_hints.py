"""Retention hints, on a real cache."""

import pytest
from support.admission_driver import AdmissionDriver
from support.harness import flush, follow, new_driver, record_events
from support.hints import action, envelope
from support.inputs import fresh

from sglang.srt.managers.kv_hints import decode_kv_hints_envelope
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang_mla_eviction.admission.controller import Verdict
from sglang_mla_eviction.events import RequestAdmitted
from sglang_mla_eviction.eviction.learned import LearnedScorer
from sglang_mla_eviction.hints.listener import HintListener

POOL_TOKENS = 4096


class Hinted:
    """The cache with its LRU guard, once it has served traffic that it learned
    from. A new guard keeps most of the cache in LRU's order."""

    def __init__(self):
        self.driver, self.now_s = new_driver(POOL_TOKENS, page=4), 0.0
        self.listener = HintListener(self.driver.cache, lambda: self.now_s)
        follow(self.driver.cache, self.listener)
        returning = [fresh(256) for _ in range(8)]
        for turn in range(100):
            self.serve(returning[turn % 8] + fresh(1))
            self.serve(fresh(512))
        assert self.driver.cache.supervisor.policy.lru_guard.lru_fraction == 0
        flush(self.driver)

    def serve(self, prompt, *actions, seconds=None):
        if seconds is not None:
            actions = (action(seconds=seconds),)
        hints = decode_kv_hints_envelope(envelope(*actions))
        return self.driver.serve(prompt, kv_hints=hints)

    def churn(self):
        for _ in range(40):
            self.serve(fresh(256))

    def evict(self, tokens):
        self.driver.cache.evict(EvictParams(num_tokens=tokens))


@pytest.fixture
def cache():
    yield (cache := Hinted())
    assert cache.driver.cache.policy_active


def test_a_conversation_that_wont_return_goes_first_with_all_its_turns(cache):
    older, ended = fresh(256), fresh(256)
    cache.serve(older)
    cache.serve(ended)
    cache.serve(ended := ended + fresh(64), seconds=0)
    cache.evict(320)
    assert [cache.serve(prompt + [1]) for prompt in (older, ended)] == [256, 0]


@pytest.mark.parametrize("seconds", [0, 60])
def test_a_hint_leaves_a_shared_prefix_alone(cache, seconds):
    document, scorer = fresh(512), cache.listener.scorer
    cache.serve(document + fresh(64))
    admitted = record_events(cache.driver.cache, RequestAdmitted)
    cache.serve(document + fresh(64), seconds=seconds)
    record, _ = cache.driver.cache.supervisor.reuse.access_of(admitted[0].request)
    assert scorer.score(record, 512, 1) == LearnedScorer.score(scorer, record, 512, 1)
    assert scorer.score(record, 576, 1) != LearnedScorer.score(scorer, record, 576, 1)


def test_a_context_is_kept_until_its_time_is_up(cache):
    plain, kept, expired = fresh(256), fresh(256), fresh(256)
    cache.serve(plain)
    cache.serve(kept, seconds=100)
    cache.serve(expired, seconds=10)
    cache.churn()
    cache.now_s += 11
    cache.churn()
    assert [cache.serve(p + [1]) for p in (kept, expired, plain)] == [256, 0, 0]
    assert cache.listener.scorer.kept_tokens == 0


def test_kept_contexts_hold_a_quarter_at_most_and_never_fail_an_allocation(cache):
    prompts = [fresh(256) for _ in range(8)]
    for prompt in prompts:
        cache.serve(prompt, seconds=100)
    assert cache.listener.counts == {"applied": 4, "over_share": 4}
    cache.serve(fresh(POOL_TOKENS - 4))
    assert cache.serve(prompts[0]) <= 4


@pytest.mark.parametrize(
    "actions",
    [
        *(
            [action(seconds=bad)]
            for bad in (-1, 1e9, "60", None, [1], True, float("nan"))
        ),
        [action()],
        [action(version="2", seconds=1)],
        [action(seconds=0), action(seconds=9)],
    ],
)
def test_a_malformed_hint_is_counted_and_ignored(cache, actions):
    cache.serve(fresh(64), *actions)
    cache.serve(fresh(64), action("someone.elses", seconds="x"))
    cache.serve(fresh(64), seconds=5)
    assert cache.listener.counts == {"malformed": 1, "applied": 1}


def test_admission_counts_contexts_that_wont_return_as_room():
    def verdict(seconds):
        hinted = Hinted()
        server = AdmissionDriver(hinted.driver)
        contexts = [fresh(900) for _ in range(4)]
        for context in contexts * 8:
            server.serve(context, pause_s=0.01)
        hints = decode_kv_hints_envelope(envelope(action(seconds=seconds)))
        server.serve(contexts[-1], kv_hints=hints)
        return server.verdict_of(server.arrive(fresh(800)))

    assert (verdict(5), verdict(0)) == (Verdict.HOLD, Verdict.IN_TURN)
