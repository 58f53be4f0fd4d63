"""The bound on holds when the operator has set none."""

import math

from support.controller_case import ControllerCase


class DefaultBoundTest(ControllerCase):
    max_hold_s = None

    def overload(self, requests=300):
        """Returns requests that have waited for over 300 s."""
        self.run_agents(9)
        reqs = self.line_up(requests)
        self.wait(301)
        return reqs

    def test_it_is_under_an_agents_timeout_until_clients_outlast_that(self):
        reqs = self.overload()
        self.assertEqual(self.controller.bound_s, 270)
        self.server.run(reqs[0])
        self.wait(20)
        self.assertGreater(self.controller.bound_s, 300)

    def test_it_is_short_again_once_more_clients_are_lost_than_served(self):
        reqs = self.overload()
        self.server.run(reqs[0])
        for req in reqs[1:3]:
            self.controller.left(req, hung_up=True)
        self.wait(20)
        self.assertEqual(self.controller.bound_s, 270)
        for req in reqs[1:3]:
            self.server.arrive(list(req.origin_input_ids))
        self.wait(20)
        self.assertGreater(self.controller.bound_s, 300)

    def test_it_is_a_round_of_prefills_while_holds_gain_nothing(self):
        self.server.run(self.overload(20)[0])
        self.wait(1)
        # The nineteen that are left, and the pool's eight.
        self.assertAlmostEqual(self.controller.bound_s, 27, delta=2)

    def test_it_grows_to_its_cap_while_warm_turns_save_prefill(self):
        self.run_agents(7)
        self.line_up(8)
        self.assertLess(self.controller.bound_s, 20)
        for _ in range(3):
            self.take_turns()
        self.assertEqual(self.controller.bound_s, 270)

    def test_hits_that_leave_the_device_idle_earn_nothing(self):
        self.run_agents(7)
        self.line_up(8)
        for _ in range(3):
            self.take_turns(pause_s=1.1)
        self.assertLess(self.controller.bound_s, 20)

    def test_an_explicit_bound_is_exact_and_0_is_none(self):
        self.server.run(self.overload()[0])
        for given, bound_s in ((100, 100), (1000, 1000), (0, math.inf)):
            self.set_bounds(given)
            self.assertEqual(self.controller.bound_s, bound_s)
