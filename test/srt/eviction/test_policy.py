"""The order of victims alone: no tree, no SGLang."""

import itertools
import math
import random
import unittest
from array import array

from sglang_mla_eviction import events
from sglang_mla_eviction.config import MLAEvictionConfig
from sglang_mla_eviction.eviction.learned import LearnedScorer
from sglang_mla_eviction.eviction.leaves import LeafScores
from sglang_mla_eviction.eviction.policy import EvictionPolicy
from sglang_mla_eviction.eviction.scorer import Scorer
from sglang_mla_eviction.model.capacity import Capacity
from sglang_mla_eviction.model.cost import PrefillCost
from sglang_mla_eviction.reuse.history import PrefixHistory
from sglang_mla_eviction.reuse.tracker import ReuseTracker

COST = PrefillCost(per_token=100, per_context_token=1)


def tokens(*runs):
    return array("q", itertools.chain(*runs))


class TestLeafScores(unittest.TestCase):
    def test_the_lowest_equals_a_brute_force_search(self):
        draw, leaves, truth = random.Random(0), LeafScores(), {}
        for _ in range(5000):
            node = draw.randrange(1200)
            if draw.random() < 0.3:
                leaves.discard(node)
                truth.pop(node, None)
            else:
                truth[node] = draw.choice([draw.random(), math.inf])
                leaves.set(node, truth[node])
            finite = [node for node, score in truth.items() if score < math.inf]
            self.assertEqual(leaves.lowest(), min(finite, key=truth.get, default=None))


class TestVictimOrder(unittest.TestCase):
    ROOT = 0

    def setUp(self):
        self.use(LearnedScorer(COST))

    def use(self, scorer):
        config, reuse = MLAEvictionConfig(), ReuseTracker(PrefixHistory(4096, 1, 16))
        self.policy = EvictionPolicy(
            scorer, reuse, Capacity(COST, 4096), 1, config, uses_lru_guard=False
        )

    def publish(self, event):
        for subscriber in (self.policy.reuse, self.policy):
            if handle := subscriber.handlers().get(type(event)):
                handle(event)

    def want(self, node):
        self.publish(events.PrefixWanted(node))

    def leaf(self, node, length=10):
        request = events.Request(tokens(range(node << 20, (node << 20) + length)), 0)
        self.publish(events.RequestAdmitted(request))
        self.publish(events.ChainArrived(self.ROOT, [events.Span(node, length)], 0))
        self.publish(events.PrefixStored(node, request, 0))
        self.publish(events.RequestReleased(request, tokens()))

    def order(self):
        victims = list(iter(self.policy.device.next_victim, None))
        self.policy.device.end_walk()
        return victims

    def test_equal_leaves_go_oldest_first_and_are_offered_once_a_walk(self):
        for node in (3, 1, 2):
            self.leaf(node)
        self.assertEqual(self.order(), [3, 1, 2])
        self.assertEqual(self.order(), [3, 1, 2])

    def test_a_deep_leaf_outlasts_a_newer_shallow_one(self):
        self.leaf(1, length=1000)
        self.leaf(2, length=10)
        self.assertEqual(self.order(), [2, 1])

    def test_waiting_prefixes_go_last_and_the_head_of_the_queue_last_of_all(self):
        for node in (1, 2, 3):
            self.leaf(node)
        self.want(2)
        self.want(1)
        self.assertEqual(self.order(), [3, 2, 1])

    def test_a_request_that_never_comes_loses_its_mark(self):
        self.leaf(1)
        self.want(1)
        for node in range(2, 200):
            self.leaf(node)
        self.assertLess(self.order().index(1), 20)

    def test_a_short_branch_is_worth_little_more_than_the_prefix_that_it_keeps(self):
        class ByVisit(Scorer):
            def score(self, record, end_tokens, age):
                return {1: 100.0, 2: 1.0, 3: 10.0}[record.number]

        self.use(ByVisit())
        self.leaf(1, length=1000)
        # A second question on the same document, which is not expected back.
        request = events.Request(tokens(range(1 << 20, (1 << 20) + 990), [0] * 10), 0)
        self.publish(events.RequestAdmitted(request))
        self.publish(events.RequestReleased(request, tokens()))
        self.leaf(3)
        self.assertEqual(self.order(), [1, 3])

    def test_a_parent_is_offered_once_its_last_child_is_gone(self):
        inner = events.Span(1, 10)
        self.publish(events.ChainArrived(self.ROOT, [inner, events.Span(2, 20)], 0))
        self.publish(events.ChainArrived(1, [events.Span(3, 20)], 10))
        self.publish(events.LeafLeft(2, inner))
        self.assertEqual(self.order(), [3])
        self.publish(events.LeafLeft(3, inner))
        self.assertEqual(self.order(), [1])
