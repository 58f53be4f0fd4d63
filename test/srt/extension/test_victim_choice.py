"""A subclass of the real cache names its victims."""

import functools
import unittest

from support.inputs import fresh, model_folder

from sglang.srt.mem_cache import registry
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang_mla_eviction.extension.victim_choice import (
    FULL,
    HostVictims,
    VictimChoosingCache,
)
from sglang_mla_eviction.tools.replay.driver import (
    Driver,
    build_cache,
    publish_server_args,
)
from sglang_mla_eviction.tools.replay.hicache import new_hicache_driver


class Scripted(VictimChoosingCache):
    script = ()

    def device_victims(self, tracker, quota_tokens, shortfall_tokens):
        while self.script and tracker[FULL] < quota_tokens:
            yield self.script.pop(0)


CREATE = functools.partial(registry.create_unified_radix_cache, cache_class=Scripted)


class VictimChoiceTest(unittest.TestCase):
    def fill(self, driver):
        """Returns the leaves of three prompts, the oldest first."""
        self.driver, self.prompts = driver, [fresh(16) for _ in range(3)]
        for prompt in self.prompts:
            driver.serve(prompt)
        return [self.match(prompt).last_node for prompt in self.prompts]

    def match(self, prompt):
        req = self.driver.request([*prompt, 1])
        req.init_next_round_input(self.driver.cache)
        return req

    def cached(self):
        """On the device, and only on the host."""
        reqs = map(self.match, self.prompts)
        return [(req.prefix_len, req.host_hit_length) for req in reqs]

    def test_named_victims_go_first_and_stock_frees_the_rest(self):
        args = publish_server_args(model_folder(), "--page-size", 4)
        leaves = self.fill(Driver(cache := build_cache(args, 64, 64, create=CREATE)))
        cache.script = [leaves[2]]
        cache.evict(EvictParams(num_tokens=32))
        self.assertEqual(self.cached(), [(0, 0), (16, 0), (0, 0)])

    def test_a_named_victim_is_written_back_and_a_named_host_leaf_dropped(self):
        driver = new_hicache_driver(model_folder(), 64, 4, "write_back", create=CREATE)
        leaves, cache = self.fill(driver), driver.cache
        cache.script = leaves[1:]
        cache.evict(EvictParams(num_tokens=32))
        self.assertEqual(self.cached(), [(16, 0), (0, 16), (0, 16)])

        host = HostVictims(cache)
        for leaf in leaves[1:]:
            host.lock(leaf)
        self.assertEqual(host.evict_unlocked(1), 0)
        host.unlock(leaves[2])
        self.assertEqual(host.evict_unlocked(1), 16)
        self.assertEqual(self.cached(), [(16, 0), (0, 16), (0, 0)])
        host.unlock_all()
        cache.sanity_check()
