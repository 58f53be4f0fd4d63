"""Prefill time on a real server whose host runs ahead of its device."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from benchlib.server import serve
from support import load
from support.harness import FLAG
from support.server_flags import COMMON, TWO_CORES

pytestmark = pytest.mark.slow
# The chunk size in COMMON.
CHUNK = 256


def test_prefills_are_estimated_within_half_on_two_ranks(tiny_model):
    pass_s, token_s, tokens = 0.1, 0.002, iter(range(10, 1000))

    def prefill(*lengths):
        for length in lengths:
            server.generate([next(tokens)] * length, 1)

    def check_estimate(length):
        """The probes hold an "until-due" request, so the gauge has its estimate."""
        gauge = "sglang:mla_admission_queued_prefill_seconds"
        load.eventually(lambda: load.total(server, gauge) == 0)
        with ThreadPoolExecutor(1) as client:
            client.submit(server.generate, [next(tokens)] * length, 1, rid="until-due")
            load.eventually(lambda: load.total(server, gauge))
            estimate_s = load.samples(server, gauge)[0][1]
            server.post("/abort_request", {"rid": "until-due"}, headers=load.ADMIN)
        true_s = -(-length // CHUNK) * pass_s + length * token_s
        assert 1 / 1.5 < estimate_s / true_s < 1.5

    @contextmanager
    def decoding():
        with ThreadPoolExecutor(1) as client:
            client.submit(server.generate, [5] * 20, 3000, rid="busy")
            yield
            server.post("/abort_request", {"rid": "busy"}, headers=load.ADMIN)

    flags = FLAG, "--enable-metrics", "--tp-size", 2
    env = load.PROBES | TWO_CORES | {"CPU_PLATFORM_PASS_TIME_S": f"{pass_s},{token_s}"}
    with serve(tiny_model, *COMMON, *flags, env=env) as server:
        assert load.update(server, max_hold_s=0)
        # Idle: no result follows a prefill's own.
        prefill(240, 30, 240, 30, 240)
        check_estimate(240)
        check_estimate(30)
        # Each phase has enough prefills to replace the samples of the one before.
        with decoding():
            prefill(240, 30, 240, 30, 240, 30)
        check_estimate(240)
        check_estimate(30)
        # Chunked: the host launches a chunk before it has the last one's result.
        prefill(768, 768, 768)
        check_estimate(1000)
