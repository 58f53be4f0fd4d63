"""Servers with a host tier give the outputs of a stock server that has none.

`make test-gpu` runs these on a GPU, where deterministic inference makes every bit
equal. The matrix runs them on the CPU platform, with smaller sizes.
"""

import functools
import os
import random
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
from benchlib import host_tier, testbed
from benchlib.agents import TOKEN_IDS
from benchlib.settings import ours

# Four layers in bfloat16 on a GPU, and two in float32 on the CPU.
LAYERS, TOKEN_BYTES = 4, 4608
# A stem is an eighth of the device pool on average.
STEMS_A_POOL, CLIENTS, NEW_TOKENS = 8, 6, 4
HOST_POOLS = 3
IO_BACKENDS = {"kernel": "page_first", "direct": "page_first_direct"}


class Bed(testbed.Testbed):
    def __init__(self, folder, on_cpu):
        super().__init__(folder, on_cpu, shlex.split(os.getenv("SERVER_FLAGS", "")))
        self.pool_tokens = 1024 if on_cpu else 16_384
        self.flags += [
            f"--max-total-tokens={self.pool_tokens}",
            f"--chunked-prefill-size={self.pool_tokens // 4}",
            "--enable-metrics",
        ]
        if not on_cpu:
            self.flags.append("--enable-deterministic-inference")
        # The CPU has no deterministic mode, so there a batch changes the rounding.
        self.tolerance = 1e-3 if on_cpu else 0
        # What SGLANG_HICACHE_HOST_REGISTER_CHUNK_GB counts.
        self.registration_bytes = 1 << (20 if on_cpu else 30)

    def stems(self, tokens):
        draw, mean = random.Random(0), self.pool_tokens // STEMS_A_POOL
        lengths = (
            draw.randint(mean // 2, mean * 3 // 2) for _ in range(tokens // mean)
        )
        return [draw.choices(TOKEN_IDS, k=length) for length in lengths]

    def stock_replies(self, prompts, ranks):
        with self.serve(LAYERS, ranks=ranks) as server:
            return send(server, prompts)

    def serve_ours(self, ranks, host_tokens, *flags, **options):
        ratio = host_tokens / self.pool_tokens / ranks
        flags += "--enable-hierarchical-cache", f"--hicache-ratio={ratio}"
        # The GPUs may be on several sockets.
        flags += ours(host_sharing="machine")
        return self.serve(LAYERS, *flags, ranks=ranks, **options)

    def differing(self, replies, stock_replies):
        """The requests with another token or log-probability than stock's."""

        def figures(reply):
            return [x for token in reply["output_token_logprobs"] for x in token[:2]]

        pairs = zip(map(figures, replies), map(figures, stock_replies), strict=True)
        return [
            index
            for index, (found, right) in enumerate(pairs)
            if found != pytest.approx(right, rel=0, abs=self.tolerance)
        ]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cpu", marks=pytest.mark.matrix),
    ],
)
def bed(request, tmp_path_factory):
    return Bed(tmp_path_factory.mktemp("models"), on_cpu=request.param == "cpu")


@pytest.fixture(scope="module")
def prompts(bed):
    """Three rounds over more than both tiers hold, so that host pages are reused."""
    draw, stems = random.Random(1), bed.stems((HOST_POOLS + 2) * bed.pool_tokens)
    return [
        stem + draw.choices(TOKEN_IDS, k=draw.randint(1, len(stem) // 8))
        for _ in range(3)
        for stem in draw.sample(stems, len(stems))
    ]


@pytest.fixture(scope="module")
def stock(bed, prompts):
    """By the number of ranks, which changes the order of sums."""
    return functools.cache(functools.partial(bed.stock_replies, prompts))


def send(server, prompts):
    def one(prompt):
        return server.generate(prompt, NEW_TOKENS, return_logprob=True)["meta_info"]

    with ThreadPoolExecutor(CLIENTS) as clients:
        return list(clients.map(one, prompts))


def check_the_host_was_used(server, replies, ranks):
    """Equal outputs say nothing about a tier that was not shared, filled and read."""
    server.check_flag_is_in_effect()
    if ranks > 1:
        state = server.states()[0]["mla_eviction"]
        assert state["host_sharing"], state["features"]["host_sharing"]
        assert state["host_sharing"]["ranks"] == list(range(ranks))
    used_tokens = max(host_tier.samples(server, "sglang:hicache_host_used_tokens"))
    assert used_tokens > 0.8 * host_tier.host_tokens(server)
    loads = [
        (reply.get("cached_tokens_details") or {}).get("host") for reply in replies
    ]
    assert sum(map(bool, loads)) > len(replies) / 10


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
@pytest.mark.parametrize("backend", IO_BACKENDS)
@pytest.mark.parametrize("ranks", [1, 2, 4], ids="tp{}".format)
def test_outputs_equal_stocks(bed, prompts, stock, ranks, backend, policy):
    flags = f"--hicache-io-backend={backend}", f"--hicache-write-policy={policy}"
    flags += (f"--hicache-mem-layout={IO_BACKENDS[backend]}",)
    with bed.serve_ours(ranks, HOST_POOLS * bed.pool_tokens, *flags) as server:
        replies = send(server, prompts)
        check_the_host_was_used(server, replies, ranks)
    assert bed.differing(replies, stock(ranks)) == []


def test_outputs_equal_stocks_with_a_disk(bed, prompts, stock, tmp_path):
    """The ranks read it in shares, straight into the pinned pool."""
    flags = "--hicache-storage-backend=fast_file", f"--file-storage-path={tmp_path}"
    flags += ('--hicache-storage-backend-extra-config={"prefetch_threshold":16}',)
    with bed.serve_ours(2, HOST_POOLS * bed.pool_tokens, *flags) as server:
        replies = send(server, prompts)
        check_the_host_was_used(server, replies, ranks=2)
    tiers = (reply.get("cached_tokens_details") or {} for reply in replies)
    assert sum(bool(each.get("storage")) for each in tiers) > len(replies) / 10
    assert bed.differing(replies, stock(2)) == []


def test_lost_writes_change_the_outputs(bed, prompts, stock):
    host_tokens, hooks = HOST_POOLS * bed.pool_tokens, ["support.lost_writes"]
    with bed.serve_ours(2, host_tokens, hooks=hooks) as server:
        replies = send(server, prompts)
    differing = bed.differing(replies, stock(2))
    # The first round has no hits, so a difference there would have another cause.
    assert differing and min(differing) >= len(prompts) // 3


def test_a_pool_of_several_registrations_is_filled_twice(bed):
    """With SGLang's default HiCache settings. A copy that spans two registrations would
    end the server."""
    three_registrations = int(2.25 * bed.registration_bytes / TOKEN_BYTES)
    host_tokens = max(three_registrations, HOST_POOLS * bed.pool_tokens)
    stems, step = bed.stems(2 * host_tokens), 2 * STEMS_A_POOL
    # Each is asked for again once it has left the device.
    batches = (stems[i : i + step] for i in range(0, len(stems), step))
    prompts = [stem for batch in batches for stem in batch * 2]
    env = {"SGLANG_HICACHE_HOST_REGISTER_CHUNK_GB": "1"}
    with bed.serve_ours(2, host_tokens, env=env) as server:
        replies = send(server, prompts)
        check_the_host_was_used(server, replies, ranks=2)
        sharing = server.states()[0]["mla_eviction"]["host_sharing"]
        assert sharing["shared_bytes"] > 2 * bed.registration_bytes
    assert bed.differing(replies, bed.stock_replies(prompts, ranks=2)) == []
