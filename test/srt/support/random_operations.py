"""Seeded random operations on a real cache, with audits between them.

`python random_operations.py N [PREFIX]` runs N of them, spread over every set-up, or
those whose name starts with PREFIX.
"""

import os
import random
import sys

os.environ.setdefault("SGLANG_PLATFORM", "torch_cpu")

import psutil
from tqdm import tqdm

from sglang.srt.environ import envs
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.utils.common import ceil_align
from sglang_mla_eviction.tools.replay.hicache import HiCacheDriver, new_hicache_driver
from support.harness import FLAG, audit, new_driver
from support.inputs import model_folder


def with_host(write_policy, *flags, ratio=2):
    return new_hicache_driver(
        model_folder(), 400, 4, write_policy, FLAG, *flags, ratio=ratio
    )


def with_python_core(write_policy):
    with envs.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND.override("python"):
        return with_host(write_policy)


def with_bad_copies(driver):
    """Copies mostly finish some operations later, and one in ten fails to start."""
    draw, controller = random.Random(0), driver.cache.cache_controller

    def sometimes(call, share):
        return lambda *a, **k: call(*a, **k) if draw.random() < share else None

    driver.settle_now, driver.settle = driver.settle, sometimes(driver.settle, 0.1)
    controller.write = sometimes(controller.write, 0.9)
    controller.load = sometimes(controller.load, 0.9)
    return driver


# An audit takes as long as ten operations.
SOAK_AUDIT_EVERY = 25
SESSIONS = (None, "a", "b", "c")
SETUPS = {
    "page 1": lambda: new_driver(400, 1),
    "page 4": lambda: new_driver(800, 4),
    "page 16": lambda: new_driver(640, 16),
    "bigram keys": lambda: new_driver(800, 4, is_eagle=True),
    "python core": lambda: new_driver(800, 4, tree_core_backend="python"),
    "sessions": lambda: new_driver(800, 4, (FLAG, "--enable-session-radix-cache")),
    "write-through": lambda: with_host("write_through"),
    "write-back": lambda: with_host("write_back"),
    "write-back, small host": lambda: with_host("write_back", ratio=1.1),
    "write-through, host under the pool": lambda: with_host("write_through", ratio=0.5),
    "write-back, host under the pool": lambda: with_host("write_back", ratio=0.5),
    "write-through, bad copies": lambda: with_bad_copies(with_host("write_through")),
    "write-back, bad copies": lambda: with_bad_copies(with_host("write_back")),
    "write-back, python core": lambda: with_python_core("write_back"),
    "write-through, selective": lambda: with_host("write_through_selective"),
}


class Operations:
    def __init__(self, driver, seed):
        self.driver, self.random = driver, random.Random(seed)
        self.waiting, self.running, self.sent = [], [], [[]]
        self.evicted, self.was_switched = 0, False

    def run(self, count, audit_every=1):
        steps, weights = zip(
            (self.arrive, 50),
            (self.touch, 10),
            (self.admit, 50),
            (self.advance, 120),
            (self.finish, 50),
            (self.retract, 5),
            (self.abort, 5),
            (self.evict, 10),
            (self.evict_host, 5),
            (self.close_session, 5),
            (self.flush, 0.1),
            (self.switch, 0.5),
            strict=True,
        )
        for done, step in enumerate(self.random.choices(steps, weights, k=count)):
            step()
            if done % audit_every == 0:
                audit(self.driver, self.running, self.was_switched)
                assert self.driver.cache.supervisor.policy is not None

    def tokens(self, most):
        # So few values that unrelated prompts collide and split each other's nodes.
        return self.random.choices(range(3), k=self.random.randint(1, most))

    def arrive(self):
        earlier = self.random.choice(self.sent)
        keep = self.random.choice([len(earlier), self.random.randint(0, len(earlier))])
        prompt = (earlier[:keep] + self.tokens(40))[:120]
        salt = self.random.choice([None, None, None, "tenant"])
        session = self.random.choice(SESSIONS)
        req = self.driver.request(prompt, cache_salt=salt, session_id=session)
        self.waiting = [*self.waiting[-8:], req]

    def close_session(self):
        self.driver.cache.release_radix_session(self.random.choice(SESSIONS[1:]))

    def touch(self):
        for req in reversed(self.waiting):
            self.driver.touch(req)

    def fits(self, req, length):
        """If so, stock could allocate it, and the driver raises unless we can."""
        self.settle()
        page = self.driver.page_size
        needed = ceil_align(length, page) - ceil_align(req.kv.kv_allocated_len, page)
        return needed <= self.driver.room_tokens()

    def settle(self):
        if isinstance(self.driver, HiCacheDriver):
            self.driver.settle()

    def admit(self):
        if self.waiting and self.fits(req := self.waiting[0], req.seqlen):
            self.running.append(self.waiting.pop(0))
            self.driver.admit(req)
            if (
                req.session_id
                and (cache := self.driver.cache).enable_session_radix_cache
            ):
                req.session_generation = cache.ensure_session_generation(req.session_id)
            req.prefilled = False
            self.advance(req)

    def advance(self, req=None):
        if not self.running:
            return
        req = req or self.random.choice(self.running)
        length = len(req.origin_input_ids) + len(req.output_ids)
        if not req.prefilled:
            chunk = self.driver.page_size * self.random.randint(1, 60)
            up_to = min(length, req.kv.kv_allocated_len + chunk)
            if self.fits(req, up_to):
                self.driver.prefill(req, up_to)
                if up_to == length:
                    req.prefilled = True
                    self.driver.decode(req, self.tokens(1))
        elif length < 180 and self.fits(req, length + 12):
            self.driver.decode(req, self.tokens(12))

    def take(self, candidates):
        if req := candidates and self.random.choice(candidates):
            self.running.remove(req)
        return req

    def finish(self):
        if req := self.take([req for req in self.running if req.prefilled]):
            self.driver.finish(req)
            self.sent = [*self.sent[-30:], list(req.origin_input_ids + req.output_ids)]

    def retract(self):
        if req := self.take([req for req in self.running if req.prefilled]):
            self.driver.retract(req)
            self.waiting.append(req)

    def abort(self):
        if req := self.take(self.running):
            self.driver.abort(req)

    def evict(self):
        self.settle()
        cache, wanted = self.driver.cache, self.random.choice([1, 10, 100, 10_000])
        owed = min(wanted, cache.evictable_size())
        freed = cache.evict(EvictParams(num_tokens=wanted)).num_tokens_evicted
        assert freed >= owed
        self.evicted += freed

    def evict_host(self):
        if (host := (cache := self.driver.cache).host) is not None:
            wanted = self.random.choice([1, 10, 10, 100, 10_000])
            if cache.evict_host(wanted) < wanted:
                with host.unlocked():
                    assert UnifiedRadixCache.evict_host(cache, 1) == 0

    def switch(self):
        """The policy is on for about three quarters of the time."""
        cache = self.driver.cache
        cache.switch_policy(not cache.policy_active or self.random.random() < 2 / 3)
        self.was_switched |= not cache.policy_active
        assert cache.policy_active or cache.host is None or not cache.host.locks

    def flush(self):
        while self.running:
            self.abort()
        getattr(self.driver, "settle_now", self.settle)()
        self.driver.cache.reset()
        self.driver.allocator.clear()
        self.was_switched = not self.driver.cache.policy_active


def soak(operations, prefix=""):
    rounds, memory = 10, {}
    setups = {name: new for name, new in SETUPS.items() if name.startswith(prefix)}
    for name, setup in setups.items():
        walk, sizes = Operations(setup(), seed=1), []
        for _ in tqdm(range(rounds), desc=name):
            walk.run(operations // (rounds * len(setups)), SOAK_AUDIT_EVERY)
            sizes.append(psutil.Process().memory_info().rss >> 20)
        memory[name] = sizes[-1] - sizes[rounds // 2 - 1]
    print(
        f"{operations:,} operations passed. Growth over each second half, MiB: {memory}"
    )
    # The resident size swings by about half of this.
    return max(memory.values()) <= 32


if __name__ == "__main__":
    sys.exit(0 if soak(int(sys.argv[1]), *sys.argv[2:]) else "Host memory grew.")
