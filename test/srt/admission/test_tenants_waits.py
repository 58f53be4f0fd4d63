"""How long the admission controller holds each tenant."""

from support.controller_case import ControllerCase
from support.inputs import fresh


class TenantTest(ControllerCase):
    def setUp(self):
        super().setUp()
        self.run_agents(9, cache_salt="large")
        self.line_up(8, cache_salt="large")

    def ready_after_s(self, req):
        start_s = self.server.now_s
        while req in self.controller.held and self.server.now_s < start_s + 30:
            self.wait(0.5)
        return self.server.now_s - start_s

    def test_a_small_one_waits_for_less_than_the_prefills_before_it(self):
        for _ in range(2):
            (req,) = self.line_up(1, cache_salt="small")
            self.assertTrue(0 < self.ready_after_s(req) < 8)
        self.assertEqual(len(self.controller.held), 8)

    def test_fresh_salts_are_one_tenant(self):
        reqs = [self.line_up(1, cache_salt=f"fresh {n}")[0] for n in range(12)]
        self.assertEqual(self.ready_after_s(reqs[-1]), 30)
        # What fits half of the cache, as under any one salt.
        self.assertEqual(list(self.controller.ready), reqs[:4])

    def test_fresh_salts_take_nothing_from_a_known_tenant(self):
        self.server.serve(fresh(256), cache_salt="small")
        for number in range(12):
            self.line_up(1, cache_salt=f"fresh {number}")
        self.assertLess(self.ready_after_s(*self.line_up(1, cache_salt="small")), 20)

    def test_it_passes_no_higher_priority(self):
        self.line_up(1, cache_salt="large", priority=1)
        self.assertEqual(self.ready_after_s(*self.line_up(1, cache_salt="small")), 30)
