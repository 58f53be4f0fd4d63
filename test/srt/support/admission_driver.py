"""Admission's decision beside a real cache, with a clock that a test moves."""

import math

from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang_mla_eviction.admission.controller import AdmissionController
from sglang_mla_eviction.admission.prefill_time import PrefillTime
from sglang_mla_eviction.cache.requests import namespace_hash

POOL_TOKENS, CONTEXT_TOKENS, PASS_S = 65_536, 8192, 0.01


def fail(error):
    raise error


class AdmissionDriver:
    """Stands in for a scheduler, on which an eighth of the pool prefills in 1 s."""

    def __init__(self, driver, max_overtaken=None):
        self.driver, self.cache, self.now_s = driver, driver.cache, 0.0
        # The seconds of each hold that has ended, by its request.
        self.holds_s = {}
        self.controller = AdmissionController(
            self.cache.supervisor.reuse,
            self.cache.capacity,
            self.now_s,
            CONTEXT_TOKENS,
            self.holds_s.__setitem__,
            max_overtaken,
        )
        self.cache.events.subscribe(self.controller.handlers(), fail)
        flop_s = 1 / self.cache.cost.of_prefix(self.cache.pool_tokens // 8)
        self._true_time = PrefillTime(PASS_S, flop_s, math.inf)
        self.controller.prefill_time = self._true_time

    def arrive(self, prompt, priority=0, patience_s=math.inf, **fields):
        req = self.driver.request(prompt, **fields)
        req.init_next_round_input(self.cache)
        namespace = namespace_hash(RadixKey.from_req(req, req.origin_input_ids))
        self.controller.arrived(
            req,
            req.origin_input_ids,
            namespace,
            req.prefix_len,
            priority,
            False,
            patience_s,
        )
        self.controller.update_deadlines()
        return req

    def run(self, req):
        hit_tokens = self.driver.admit(req)
        self.controller.admitted(req)
        flops = self.cache.capacity.miss_flops(hit_tokens, len(req.origin_input_ids))
        self.wait(self._true_time.seconds(1, flops))
        self.driver.prefill(req)
        self.controller.served(req)
        self.driver.decode(req, [0])
        self.driver.finish(req)

    def serve(self, prompt, pause_s=0.05, **fields):
        self.run(self.arrive(prompt, **fields))
        self.decode(pause_s)

    def decode(self, seconds, running=3):
        for _ in range(round(seconds / PASS_S)):
            self.wait(PASS_S, running)

    def verdict_of(self, req):
        return next(
            v for waiting, v in self.controller.verdicts(set()) if waiting.key is req
        )

    def wait(self, seconds, running=3):
        self.now_s += seconds
        self.controller.time_passed(self.now_s, running)
        self.controller.update_deadlines()
