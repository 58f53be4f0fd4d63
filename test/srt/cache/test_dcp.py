"""Under DCP, the tree and its allocator count the tokens of all the ranks together."""

import torch
from support.admission_driver import POOL_TOKENS, AdmissionDriver
from support.controller_case import ControllerCase
from support.harness import FLAG, new_driver
from support.inputs import fresh

from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang_mla_eviction.admission.controller import Verdict

RANKS, PAGE = 4, 16


def sharded_driver(flags=(FLAG,)):
    """One rank's pool, below an allocator with `RANKS` times its page and size."""
    shape = PAGE, torch.bfloat16, 512, 64, 1, "meta", False
    pool = MLATokenToKVPool(POOL_TOKENS // RANKS, *shape)
    return new_driver(POOL_TOKENS, RANKS * PAGE, flags, pool=pool)


def test_eviction_keeps_what_returns_in_the_whole_logical_pool():
    def hit_tokens(driver):
        # A loop over 1.25 pools, in which LRU evicts each context just before its use.
        contexts = [fresh(POOL_TOKENS // 16 + 1) for _ in range(20)]
        return [sum(map(driver.serve, contexts)) for _ in range(30)][-1]

    ours = sharded_driver()
    assert ours.cache.layout.pool_tokens * RANKS == ours.cache.pool_tokens
    assert hit_tokens(ours) > POOL_TOKENS // 2
    assert hit_tokens(sharded_driver(flags=())) < POOL_TOKENS // RANKS


class ShardedAdmissionTest(ControllerCase):
    def test_as_many_go_as_the_logical_pool_has_room_for(self):
        self.server = AdmissionDriver(sharded_driver())
        self.controller = self.server.controller
        self.run_agents(4)
        self.line_up(8)
        self.assertEqual(self.verdicts(), [Verdict.IN_TURN] * 3 + [Verdict.HOLD] * 5)
