"""The choice of a data-parallel rank."""

import itertools
import random
import unittest
from array import array
from collections import Counter
from unittest import mock

from sglang_mla_eviction.placement import placer
from sglang_mla_eviction.placement.placer import PlacementOutcome, Placer

RANKS, CAPACITY_TOKENS = range(4), 100_000
_TOKENS = itertools.count()


def fresh(count):
    return list(itertools.islice(_TOKENS, count))


class PlacerTest(unittest.TestCase):
    def setUp(self):
        self.placer, self.now_s, self.draw = (
            Placer(CAPACITY_TOKENS),
            0,
            random.Random(0),
        )

    def place(self, prompt, ranks=RANKS, namespace=0, named=None):
        self.now_s += 1
        rank, self.outcome = self.placer.place(
            array("q", prompt), namespace, 100, ranks, self.now_s, named
        )
        return rank

    def converse(self, contexts, turns):
        """Returns each context's ranks."""
        ranks = [set() for _ in contexts]
        for _ in range(turns):
            for context, own in zip(contexts, ranks, strict=True):
                context += fresh(self.draw.randint(20, 400))
                own.add(self.place(context))
        return ranks

    def test_a_conversation_stays_on_its_rank(self):
        ranks = self.converse([fresh(500 * n) for n in range(1, 17)], 12)
        self.assertEqual({len(own) for own in ranks}, {1})
        self.assertEqual(set().union(*ranks), set(RANKS))

    def test_a_new_context_goes_to_the_most_room_and_not_the_fewest_contexts(self):
        large = self.place(fresh(50_000))
        self.assertNotIn(large, [self.place(fresh(5000)) for _ in range(24)])

    def test_a_system_prompt_pulls_nobody(self):
        system = fresh(20_000)
        for own_tokens in ((10, 20), (500, 3000)):
            self.setUp()
            prompts = (
                system + fresh(self.draw.randint(*own_tokens)) for _ in range(200)
            )
            counts = Counter(map(self.place, prompts))
            self.assertLess(max(counts.values()), 0.3 * 200)

    def test_conversations_under_a_system_prompt_spread_and_stay(self):
        system = fresh(20_000)
        ranks = self.converse([system + fresh(2000) for _ in range(24)], 6)
        self.assertEqual({len(own) for own in ranks}, {1})
        self.assertLessEqual(max(Counter(map(min, ranks)).values()), 8)

    def test_questions_follow_their_documents(self):
        shelf = [fresh(20_000) for _ in range(12)]
        homes = [self.place(document + fresh(50)) for document in shelf]
        asked = self.draw.choices(range(12), k=100)
        ranks = [self.place(shelf[n] + fresh(50)) for n in asked]
        self.assertEqual(ranks, [homes[n] for n in asked])

    def test_a_salt_keeps_prefixes_apart(self):
        prompt = fresh(5000)
        self.assertNotEqual(self.place(prompt), self.place(prompt + [1], namespace=1))

    def test_a_named_rank_is_obeyed_and_remembered(self):
        prompt = fresh(5000)
        other = (self.place(prompt) + 1) % len(RANKS)
        self.assertEqual(self.place(prompt + fresh(10), named=other), other)
        self.assertEqual(self.place(prompt + fresh(20)), other)

    def test_contexts_that_have_ended_are_room(self):
        ended = self.place(fresh(60_000))
        self.converse([fresh(10_000) for _ in range(6)], 6)
        self.assertEqual(self.place(fresh(5000)), ended)

    def test_a_context_leaves_a_rank_that_overflows_while_another_has_room(self):
        contexts = [fresh(30_000) for _ in range(4)]
        for context in contexts:
            self.place(context, named=0)
        self.assertNotEqual(self.place(contexts[0] + fresh(9)), 0)
        self.assertIs(self.outcome, PlacementOutcome.MOVED)
        self.assertEqual([self.place(c + fresh(9)) for c in contexts[1:]], [0] * 3)

    def test_a_rank_whose_requests_take_long_is_no_room(self):
        slow = self.place(slow_context := fresh(60_000))
        self.converse([fresh(10_000) for _ in range(6)], 6)
        prompt, busy = array("q", fresh(5000)), {slow: 60_000}
        rank, _ = self.placer.place(prompt, 0, 100, RANKS, self.now_s, None, busy)
        self.assertNotEqual(rank, slow)
        self.assertEqual(self.place(slow_context + fresh(9)), slow)

    def test_a_rank_that_was_flushed_or_has_left_holds_nothing(self):
        prompt = fresh(5000)
        rank = self.place(prompt)
        self.placer.forget(rank)
        self.assertEqual(self.placer.live_tokens[rank], 0)
        others = [each for each in RANKS if each != rank]
        self.assertIn(self.place(prompt + [1], others), others)
        self.assertIs(self.outcome, PlacementOutcome.NEW)

    def test_its_memory_is_bounded_and_one_offs_stay_spread(self):
        for most_blocks, tokens in ((1 << 18, 9000), (2000, 300)):
            self.setUp()
            with mock.patch.object(placer, "_MAX_BLOCKS", most_blocks):
                ranks = [self.place(fresh(tokens)) for _ in range(600)]
            self.assertLess(max(Counter(ranks[-200:]).values()), 60)
            blocks = self.placer._live | self.placer._idle
            self.assertLess(len(blocks), most_blocks + 100)
            held = sum(block.tokens for block in blocks.values())
            self.assertEqual(held, self.placer._tokens)
            self.assertLess(held, 17 * CAPACITY_TOKENS)
