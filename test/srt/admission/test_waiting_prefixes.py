"""What admission knows of a waiting request's prefix, on a real cache."""

from array import array

from support.harness import CacheTestCase
from support.inputs import fresh

from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang_mla_eviction.admission.prefixes import WaitingPrefixes


class WaitingPrefixesTest(CacheTestCase):
    def setUp(self):
        self.server = self.driver(1024, page=4)
        self.prefixes = WaitingPrefixes(self.server.cache)

    def test_it_notices_the_loss_of_a_single_page(self):
        self.server.serve(context := fresh(400))
        req = self.server.request(context + fresh(8))
        self.assertEqual(self.prefixes.match(req).hit_tokens, 400)
        self.assertEqual(req.num_matched_prefix_tokens, 400)
        self.assertFalse(self.prefixes.has_shrunk(req))
        self.server.cache.evict(EvictParams(num_tokens=4))
        self.assertTrue(self.prefixes.has_shrunk(req))
        self.assertEqual(self.prefixes.all_shrunk(), [req])
        self.prefixes.forget(req)
        self.assertEqual(self.prefixes.all_shrunk(), [])

    def test_a_prompt_brings_its_followers_and_not_all_who_share_its_start(self):
        system, document = fresh(40), fresh(400)
        prompts = system + document + fresh(8), system + fresh(400)
        reqs = [self.server.request(each) for each in prompts]
        for req in reqs:
            self.prefixes.match(req)
        stored = array("q", system + document + fresh(8))
        self.assertEqual(self.prefixes.covered_by(stored), reqs[:1])
