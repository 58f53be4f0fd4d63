"""Never far below LRU: on traffic that once fooled us, and with a wrong scorer."""

import itertools
import random

import pytest
import sweep
from benchlib.workloads import fixed, open_loop
from support.harness import FLAG, flush, new_driver
from support.inputs import fresh, model_folder
from support.traffic import evict, returns_among_one_offs

from sglang_mla_eviction.eviction.learned import LearnedScorer
from sglang_mla_eviction.eviction.scorer import Scorer
from sglang_mla_eviction.tools.replay.playback import Playback
from sglang_mla_eviction.tools.replay.run import run as replay
from sglang_mla_eviction.tools.replay.scenario import (
    POLICIES,
    ReplayPolicy,
    ReplayScenario,
)
from sglang_mla_eviction.tools.traces.mooncake import MooncakeRow, trace_of
from sglang_mla_eviction.tools.validate import make_prompts


class NewestFirst(Scorer):
    def score(self, record, end_tokens, age):
        return float(age)


class Reversible(LearnedScorer):
    is_wrong = True

    def score(self, record, end_tokens, age):
        score = super().score(record, end_tokens, age)
        return 1 / (score + 1e-9) if self.is_wrong else score


def with_scorer(build, **options):
    return ReplayPolicy(
        "", (FLAG,), lambda cache, _: cache.use_scorer(build(cache), **options)
    )


def points(trace, pool_tokens, policy=POLICIES["ours"]):
    cache = {"model_path": str(model_folder()), "pool_tokens": pool_tokens}
    sides = (policy, POLICIES["lru"])
    ours, lru = replay([ReplayScenario(trace=trace, policy=p, **cache) for p in sides])
    return ours.flops_saved_pct - lru.flops_saved_pct


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [lambda _: NewestFirst(), lambda cache: Reversible(cache.cost)]
)
def test_a_wrong_scorer_ends_within_two_points_of_lru(build):
    trace = fixed.short_gaps(800)
    assert points(trace, 900_000, with_scorer(build, uses_lru_guard=False)) < -20
    assert points(trace, 900_000, with_scorer(build)) > -2


@pytest.mark.slow
def test_the_guard_lets_go_once_the_scorer_is_right_again():
    driver, draw = new_driver(1024, page=4), random.Random(0)
    driver.cache.use_scorer(scorer := Reversible(driver.cache.cost))
    lru_guard, recent = driver.cache.supervisor.policy.lru_guard, []
    for _ in range(150):
        recent = [*recent[-20:], fresh(32)]
        driver.serve(recent[-1])
        driver.serve(draw.choice(recent) + fresh(1))
    assert lru_guard.lru_fraction == 1
    scorer.is_wrong = False
    assert returns_among_one_offs(driver.serve, 600) > 0.9 * 300 * 16
    assert lru_guard.lru_fraction == 0


@pytest.mark.parametrize("seed", [3, 10])
@pytest.mark.slow
def test_the_guards_estimate_of_lru_is_close(seed):
    _, trace, pool_tokens = open_loop.mix(seed, 400)
    indices, estimated = range(len(trace.requests)), []
    drivers = [
        new_driver(pool_tokens, 64, f, context_tokens=1 << 18) for f in ((), (FLAG,))
    ]
    estimate = drivers[1].cache.supervisor.policy.lru_guard.lru
    admit = estimate.admit
    estimate.admit = lambda *args: estimated.append(admit(*args)) or estimated[-1]
    lru, _ = (sum(Playback(driver, trace).run(indices)) for driver in drivers)
    prompts = sum(request.input_length for request in trace.requests)
    assert -1 < 100 * (sum(estimated) - lru) / prompts < 3


def test_abandoned_documents_do_not_crowd_out_the_chats_that_follow():
    ids, rows = itertools.count(), []

    def send(seconds, blocks):
        rows.append(MooncakeRow(1000 * seconds, 64 * len(blocks), 1, blocks))

    for start in range(4):
        document = list(itertools.islice(ids, 900))
        for question in range(6):
            send(start + 30 * question, [*document, next(ids)])
    for start in range(200, 300):
        chat = list(itertools.islice(ids, 60))
        for turn in range(1, 4):
            send(start + 25 * turn, chat[: 20 * turn])
    assert points(trace_of(rows, 64), 300_000) > -1


def in_batches(driver, prompts):
    """Serves eight at a time, which cannot hit each other. Returns the tokens hit."""
    hit_tokens = 0
    for start in range(0, len(prompts), 8):
        reqs = [driver.request(prompt) for prompt in prompts[start : start + 8]]
        hit_tokens += sum(map(driver.admit, reqs))
        for req in reqs:
            driver.prefill(req)
        for req in reqs:
            driver.decode(req, fresh(1))
            driver.finish(req)
    return hit_tokens


@pytest.mark.slow
@pytest.mark.parametrize("earlier_rounds", [0, 400])
def test_a_sudden_return_of_old_prompts_costs_no_more_than_the_credit(earlier_rounds):
    """No old prompt returns during `validate`'s first pass, so no mistake shows."""
    pool_tokens, hit_tokens = 131_072, []
    prompts = [prompt for _, prompt in make_prompts(pool_tokens, None)]
    for flags in ((), (FLAG,)):
        driver, draw = new_driver(pool_tokens, 64, flags), random.Random(0)
        waiting = []
        for _ in range(earlier_rounds):
            waiting.append(fresh(512))
            driver.serve(waiting[-1])
            driver.serve(fresh(1500))
            if len(waiting) > 80:
                driver.serve(waiting.pop(0) + fresh(64))
        in_batches(driver, [fresh(draw.randint(100, 900)) for _ in range(1000)])
        if flags:
            credit = driver.cache.supervisor.policy.lru_guard._credit
        hit_tokens.append(in_batches(driver, prompts + prompts[::-1]))
    lru, ours = hit_tokens
    assert (credit > 0.1) == bool(earlier_rounds)
    assert (lru - ours) / pool_tokens < credit


def test_what_returns_only_after_a_flush_frees_no_victims():
    driver, prompts = new_driver(1024, page=4), [fresh(64) for _ in range(32)]
    lru_guard = driver.cache.supervisor.policy.lru_guard
    at_first = lru_guard.lru_fraction
    for _ in range(3):
        in_batches(driver, prompts)
        flush(driver)
    assert lru_guard.lru_fraction == at_first


def test_a_miss_does_not_refresh_a_victim_in_the_estimate_of_lru():
    driver, victim = new_driver(1024, page=4), fresh(400)
    lru = driver.cache.supervisor.policy.lru_guard.lru
    driver.serve(victim)
    driver.serve(fresh(100))
    evict(driver, 400)
    driver.touch(driver.request(fresh(100)))
    assert lru.oldest_use(now=2) == 1


@pytest.mark.matrix
def test_a_slice_of_the_random_sweep():
    gains = [sweep.against_lru(seed, requests=600).points for seed in range(4)]
    # LRU itself would pass the first.
    assert min(gains) > -1 and sum(gains) / len(gains) > 1


@pytest.mark.slow
@pytest.mark.parametrize("workload", [fixed.lru_is_ideal, fixed.hot_set_moves])
def test_from_a_cold_start_ours_stays_within_a_point_of_lru(workload):
    assert points(workload(1500), 1_000_000) > -1
