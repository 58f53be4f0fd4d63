"""The model of reuse alone: no tree, no SGLang."""

import itertools
import unittest
from array import array

import numpy as np

from sglang_mla_eviction.eviction.covariates import (
    CURVE_SHAPE,
    SegmentKind,
    covariates_of,
)
from sglang_mla_eviction.eviction.hazard import HazardModel
from sglang_mla_eviction.eviction.learned import LearnedScorer
from sglang_mla_eviction.eviction.segments import layout_of
from sglang_mla_eviction.model.cost import PrefillCost
from sglang_mla_eviction.reuse.history import PrefixHistory

COST = PrefillCost(per_token=100, per_context_token=1)


def tokens(*runs):
    return array("q", itertools.chain(*runs))


def layout(record):
    segments = layout_of(record).segments
    return [(s.kind, s.start_tokens, s.end_tokens, s.repeats) for s in segments]


class TestCost(unittest.TestCase):
    def test_a_prefix_costs_the_sum_of_its_tokens(self):
        cost = PrefillCost(
            per_token=100, per_context_token=3, per_selected_token=7, top_k=5
        )
        self.assertEqual([cost.at_depth(d) for d in (0, 4, 9)], [100, 140, 162])
        for length in range(12):
            expected = sum(map(cost.at_depth, range(length)))
            self.assertEqual(cost.of_prefix(length), expected)


class TestHistory(unittest.TestCase):
    def setUp(self):
        self.history = PrefixHistory(pool_tokens=100, page_size=2, history_pools=2)
        self.scorer = LearnedScorer(COST)

    def record(self, *runs, answer=(), namespace=0):
        record, known = self.history.begin(tokens(*runs), namespace)
        self.scorer.begin(record, known)
        self.history.end(record, tokens(answer))
        self.history.drop_excess()
        self.scorer.end(record)
        return record

    def test_a_second_turn_continues_the_first(self):
        self.record(range(8), answer=range(8, 12))
        second = self.record(range(16))
        self.assertEqual(
            layout(second)[:2],
            [(SegmentKind.CONTEXT, 0, 12, 1), (SegmentKind.NEW, 12, 16, 1)],
        )

    def test_a_shared_system_prompt_is_not_a_return(self):
        self.record(range(4), range(100, 112))
        record = self.record(range(4), range(200, 212))
        self.assertEqual(
            layout(record)[:2],
            [(SegmentKind.SHARED, 0, 4, 1), (SegmentKind.NEW, 4, 16, 0)],
        )

    def outcomes(self):
        """For each kind of segment that was watched, whether it was reused."""
        seen = self.scorer.model.samples.observations(self.history.now)
        kinds = np.unravel_index(seen.covariates[0], CURVE_SHAPE)[0]
        return sorted(zip(map(SegmentKind, kinds), seen.reused.tolist(), strict=True))

    def test_what_the_next_turn_drops_is_left_behind_and_watched_as_such(self):
        first = self.record(range(12), answer=range(50, 54))
        self.record(range(10))
        self.assertEqual(
            layout(first),
            [(SegmentKind.NEW, 0, 10, 0), (SegmentKind.ABANDONED, 10, 16, 0)],
        )
        self.assertEqual(
            self.outcomes(),
            [
                (SegmentKind.CONTEXT, False),
                (SegmentKind.NEW, True),
                (SegmentKind.ANSWER, False),
                (SegmentKind.ABANDONED, False),
            ],
        )

    def test_a_prompt_and_an_answer_far_below_a_block_are_watched(self):
        self.history = PrefixHistory(
            pool_tokens=10_000_000, page_size=64, history_pools=2
        )
        self.record(range(250), answer=range(250, 600))
        self.record(range(5000, 5250), answer=range(350))
        second = self.record(range(780))
        self.assertEqual(layout(second)[0], (SegmentKind.CONTEXT, 0, 576, 1))
        for kind in (SegmentKind.NEW, SegmentKind.ANSWER):
            self.assertLessEqual({(kind, True), (kind, False)}, set(self.outcomes()))

    def test_namespaces_share_nothing(self):
        self.record(range(8), namespace=1)
        self.assertEqual(self.record(range(8), namespace=2).scorer_state.new_tokens, 8)

    def test_old_prefixes_are_forgotten_from_the_tail(self):
        self.record(range(20))
        self.record(range(1000, 1000 + 2 * 194))
        self.assertEqual(self.record(range(20)).scorer_state.new_tokens, 20 - 2 * 6)


class TestHazardModel(unittest.TestCase):
    RETURNS = covariates_of(SegmentKind.NEW, 0, 0, new=1000, answer=10)
    NEVER = covariates_of(SegmentKind.NEW, 0, 0, new=10, answer=10)

    def train(self, model, requests, returning, start=1, gap=50):
        due = {}
        for now in range(start, start + requests):
            for kind in (self.RETURNS, self.NEVER):
                sample = model.samples.open_sample(kind, 1, now, now)
                if kind == returning:
                    due[now + gap] = sample
            if now in due:
                model.samples.close_sample(due.pop(now), now, reused=True)
            model.learn(now)
        for now, sample in due.items():
            model.samples.close_sample(sample, now - gap, reused=False)

    def test_with_no_evidence_older_is_worth_less(self):
        model = HazardModel()
        rates = [model.reuse_rate(self.NEVER, 4**power) for power in range(9)]
        self.assertTrue(all(a > b > 0 for a, b in itertools.pairwise(rates)), rates)

    def test_learns_what_returns_and_when(self):
        model = HazardModel()
        self.train(model, 1500, self.RETURNS)
        young, due, overdue = (model.reuse_rate(self.RETURNS, a) for a in (0, 45, 200))
        self.assertAlmostEqual(young, 1 / 50, delta=0.005)
        self.assertGreater(due, 3 * young)
        self.assertLess(overdue, young / 3)
        self.assertLess(model.reuse_rate(self.NEVER, 0), young / 10)

    def test_follows_a_change_of_habit(self):
        model = HazardModel()
        self.train(model, 2000, self.RETURNS)
        self.train(model, 8000, self.NEVER, start=2001)
        self.assertGreater(
            model.reuse_rate(self.NEVER, 0), 2 * model.reuse_rate(self.RETURNS, 0)
        )
