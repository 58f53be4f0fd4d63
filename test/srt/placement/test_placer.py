"""The choice of a data-parallel rank."""

import itertools
import random
import unittest
from array import array
from collections import Counter
from unittest import mock

from sglang.srt.managers.load_snapshot import LoadSnapshot
from sglang_mla_eviction.placement import prefix_table
from sglang_mla_eviction.placement.placer import PlacementOutcome, Placer

RANKS, CAPACITY_TOKENS = range(4), 100_000
SIZES = {"max_total_num_tokens": CAPACITY_TOKENS, "max_running_requests": 64}
_TOKENS = itertools.count()


def fresh(count):
    return list(itertools.islice(_TOKENS, count))


class PlacerTest(unittest.TestCase):
    def setUp(self):
        self.placer, self.now_s = Placer(CAPACITY_TOKENS), 0
        self.draw, self.loads = random.Random(0), {rank: {} for rank in RANKS}
        # By rank: its last report, and how far its clock is ahead.
        self.reports, self.clocks_s = {}, Counter()

    def report(self, after_s=1, silent=()):
        """Each rank has done all that it was sent, and has its entry in `loads`."""
        self.now_s += after_s
        self.reports |= {
            rank: LoadSnapshot(self.now_s + self.clocks_s[rank], rank, **SIZES | load)
            for rank, load in self.loads.items()
            if rank not in silent
        }
        self.placer.loads.update(self.reports.values(), self.now_s)

    def send(self, prompt, ranks=RANKS, namespace=0, named=None):
        rank, self.outcome = self.placer.place(
            array("q", prompt), namespace, ranks, self.now_s, named
        )
        return rank

    def place(self, prompt, *args, **options):
        self.report()
        return self.send(prompt, *args, **options)

    def burst(self, prompts, **report):
        """Returns the ranks' shares of prompts that come between two reports."""
        self.report(**report)
        counts = Counter(map(self.send, prompts))
        return [counts[rank] for rank in RANKS]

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

    def test_with_a_shared_store_a_shorter_queue_is_worth_a_move(self):
        def moves(has_shared_store, queued_tokens):
            self.setUp()
            self.placer.has_shared_store = has_shared_store
            home = self.place(context := fresh(40_000))
            self.loads[home] = {"num_waiting_uncached_tokens": queued_tokens}
            return self.place(context + fresh(500)) != home

        self.assertFalse(moves(False, 15_000))
        self.assertTrue(moves(True, 15_000))
        self.assertFalse(moves(True, 2_000))

    def test_a_context_that_will_return_goes_to_the_most_room(self):
        contexts = [fresh(size) for size in (60_000, 50_000, 20_000, 50_000)]
        for rank, context in enumerate(contexts):
            self.place(context, named=rank)
        self.converse(contexts, 10)
        self.loads[2] = {"num_running_reqs": 3}
        self.assertEqual(self.place(fresh(20_000)), 2)
        # Nothing of this length has returned.
        self.assertNotIn(2, [self.place(fresh(300)) for _ in range(8)])

    def test_short_requests_spread_beside_a_long_one_that_has_ended(self):
        self.place(fresh(60_000))
        self.assertEqual(self.burst(fresh(100) for _ in range(48)), [12] * 4)

    def test_a_burst_fills_the_ranks_up_evenly(self):
        self.loads[0] = {"num_running_reqs": 8}
        shares = self.burst(fresh(20) for _ in range(48))
        self.assertEqual(shares, [6, 14, 14, 14])

    def test_nothing_queues_while_another_rank_has_a_slot_or_memory(self):
        full = {"num_running_reqs": 2, "max_running_requests": 2}
        for load in (full, {"num_running_reqs": 1, "num_total_tokens": 99_900}):
            self.setUp()
            self.loads = {rank: {"num_running_reqs": 9} for rank in RANKS} | {1: load}
            self.assertEqual(self.burst(fresh(200) for _ in range(9)), [3, 0, 3, 3])

    def test_a_next_turn_leaves_a_queue_only_if_its_prefill_is_sooner(self):
        home = self.place(context := fresh(20_000))
        for queued, stays in ((15_000, True), (25_000, False)):
            self.loads[home] = {"num_waiting_uncached_tokens": queued}
            self.assertEqual(self.place(context := context + fresh(99)) == home, stays)

    def test_a_next_turn_does_not_move_from_one_queue_to_another(self):
        home = self.place(context := fresh(20_000))
        self.loads = {rank: {"num_waiting_uncached_tokens": 30_000} for rank in RANKS}
        self.loads[home] = {"num_waiting_uncached_tokens": 90_000}
        self.assertEqual(self.place(context + fresh(99)), home)

    def test_a_hot_prefix_spreads_once_its_rank_is_the_busiest(self):
        home = self.place(document := fresh(20_000))
        self.assertEqual({self.place(document + fresh(50)) for _ in range(30)}, {home})
        self.loads[home] = {"num_running_reqs": 6}
        self.assertNotEqual(self.place(document + fresh(50)), home)

    def test_samples_and_growing_questions_of_one_document_spread(self):
        for extra_tokens in (0, 20):
            self.setUp()
            document = fresh(2000)
            shares = self.burst(document + fresh(extra_tokens * n) for n in range(32))
            self.assertGreaterEqual(min(shares), 4)

    def test_short_questions_that_look_like_next_turns_spread_evenly(self):
        # Rank 1 is full, so it would be no place for a context that keeps returning.
        self.converse([context := fresh(CAPACITY_TOKENS)], 2)
        self.place(context + fresh(10), named=1)
        self.placer.forget([0])
        self.report()
        self.now_s += 0.01
        document = fresh(1100)
        questions = (document + fresh(4 * n) for n in range(1, 33))
        counts = Counter(self.send(question, range(2)) for question in questions)
        self.assertLessEqual(max(counts.values()), 18)

    def short_burst(self, **report):
        return self.burst((fresh(20) for _ in range(12)), **report)

    def test_a_silent_rank_is_the_last_choice_whatever_the_clocks_say(self):
        for ahead_s in (0, 3600, -3600):
            self.setUp()
            self.clocks_s.update({1: ahead_s, 2: ahead_s})
            self.loads = dict.fromkeys(RANKS, {"num_running_reqs": 9}) | {1: {}}
            self.report()
            # Its last report comes after this read, and is 11 s old at the next.
            self.reports[1] = LoadSnapshot(self.now_s + ahead_s + 1, 1, **SIZES)
            self.assertEqual(self.short_burst(after_s=12, silent=[1]), [4, 0, 4, 4])
            self.assertEqual(self.short_burst(after_s=60, silent=[1]), [4, 0, 4, 4])
            self.assertGreaterEqual(self.short_burst()[1], 9)

    def test_a_clock_that_is_set_silences_nobody(self):
        for step_s in (3600, -7200):
            self.report()
            self.clocks_s[1] += step_s
            self.assertEqual(self.short_burst(), [3] * 4)

    def test_only_a_named_request_goes_to_a_silent_rank(self):
        home = self.place(context := fresh(20_000))
        retry = array("q", fresh(500))
        self.placer.place(retry, 0, RANKS, self.now_s, home, "first")
        self.report(after_s=11, silent=[home])
        self.placer.aborted("first", self.now_s)
        self.assertNotEqual(self.send(retry), home)
        self.assertNotEqual(self.send(context + fresh(99)), home)
        self.assertEqual(self.send(fresh(99), named=home), home)

    def test_when_all_are_silent_their_last_reports_count(self):
        self.loads[0] = {"num_running_reqs": 50}
        self.report()
        self.assertEqual(self.short_burst(after_s=60, silent=RANKS), [0, 4, 4, 4])

    def test_a_rank_that_has_never_reported_gets_its_share(self):
        self.reports[3] = LoadSnapshot(dp_rank=3)
        self.assertEqual(self.short_burst(after_s=60, silent=[3]), [3] * 4)

    def test_the_first_rank_to_report_after_a_pause_does_not_get_all(self):
        self.report()
        self.now_s += 60
        self.placer.loads.resumed(self.now_s)
        self.assertEqual(self.short_burst(silent=[1, 2, 3]), [3] * 4)

    def chat_in_turn(self, order, late_share):
        """One request at a time, on two ranks. Returns each chat's ranks."""
        system, ranks = fresh(400), [set() for _ in range(12)]
        chats = [system + fresh(100) for _ in ranks]
        for chat in order:
            late = [rank for rank in RANKS if self.draw.random() < late_share]
            self.report(after_s=0.1, silent=late if self.reports else ())
            ranks[chat].add(rank := self.send(chats[chat], range(2)))
            steps = self.loads[rank].get("total_prefill_steps", 0)
            self.loads[rank] = {"total_prefill_steps": steps + 1}
            chats[chat] += fresh(34)
        return ranks

    def test_chats_with_one_system_prompt_spread_and_stay_however_late_reports_are(
        self,
    ):
        by_round = [*range(12)] * 4
        cases = itertools.product((by_round, sorted(by_round)), (0, 0.3, 0.7), range(9))
        for order, late_share, seed in cases:
            self.setUp()
            self.draw.seed(seed)
            ranks = self.chat_in_turn(order, late_share)
            self.assertEqual({len(own) for own in ranks}, {1})
            self.assertAlmostEqual(ranks.count({0}), 6, delta=2 if late_share else 0)

    def test_a_system_prompt_pulls_nobody_onto_a_busier_rank(self):
        system = fresh(20_000)
        for own_tokens in ((10, 20), (500, 3000)):
            self.setUp()
            counts = Counter()
            for _ in range(200):
                rank = self.place(system + fresh(self.draw.randint(*own_tokens)))
                counts[rank] += 1
                self.loads[rank] = {"num_running_reqs": counts[rank]}
            self.assertLess(max(counts.values()), 0.3 * 200)

    def test_a_context_that_moves_leaves_its_system_prompt_behind(self):
        system = fresh(20_000)
        first, second = system + fresh(2000), system + fresh(2000)
        for context in (first, second):
            self.place(context, named=0)
        self.place(first + fresh(9), named=1)
        self.assertEqual(self.place(second + fresh(9)), 0)
        self.assertIs(self.outcome, PlacementOutcome.CONTINUED)

    def test_a_request_counts_until_a_report_can_show_it(self):
        self.place(fresh(5000), named=0)
        for steps, requests in ((0, 1), (1, 0)):
            self.now_s -= 0.9
            self.loads[0] = {"total_prefill_steps": steps}
            self.report()
            self.assertEqual(self.placer.loads.load(0, 1).requests, requests)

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
        self.converse([fresh(10_000) for _ in range(3)], 6)
        self.assertLess(self.placer.table.live_tokens[ended], 20_000)

    def test_a_context_leaves_a_rank_that_overflows_while_another_has_room(self):
        contexts = [fresh(30_000) for _ in range(4)]
        for _ in range(3):
            for context in contexts:
                context += fresh(9)
                self.place(context, named=0)
        self.now_s -= 1
        self.assertNotEqual(self.place(contexts[0] + fresh(9)), 0)
        self.assertIs(self.outcome, PlacementOutcome.MOVED)
        self.assertEqual([self.place(c + fresh(9)) for c in contexts[1:]], [0] * 3)

    def test_a_rank_whose_requests_take_long_is_no_room(self):
        self.converse([fresh(10_000) for _ in range(4)], 6)
        self.loads[3] = {"num_total_tokens": 80_000}
        self.assertNotIn(3, [self.place(fresh(10_000)) for _ in range(4)])

    def test_a_rank_that_was_flushed_or_has_left_holds_nothing(self):
        prompt = fresh(5000)
        rank = self.place(prompt)
        self.placer.forget({rank})
        self.assertEqual(self.placer.table.live_tokens[rank], 0)
        self.place(prompt + [1])
        self.assertIs(self.outcome, PlacementOutcome.NEW)

    def test_its_memory_is_bounded_and_one_offs_stay_spread(self):
        for most_blocks, tokens in ((1 << 18, 9000), (2000, 300)):
            self.setUp()
            with mock.patch.object(prefix_table, "_MAX_BLOCKS", most_blocks):
                ranks = [self.place(fresh(tokens)) for _ in range(600)]
            self.assertLess(max(Counter(ranks[-200:]).values()), 60)
            blocks = self.placer.table._live | self.placer.table._idle
            self.assertLess(len(blocks), most_blocks + 100)
            held = sum(block.tokens for block in blocks.values())
            self.assertEqual(held, self.placer.table._tokens)
            self.assertLess(held, 17 * CAPACITY_TOKENS)
