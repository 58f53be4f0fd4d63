"""A request's hold time in its reply and in SGLang's logs, on the real server."""

import pytest
from benchlib.server import serve
from support import hold_times, load
from support.harness import FLAG
from support.server_flags import COMMON, TWO_CORES

pytestmark = pytest.mark.slow
FLAGS = (FLAG, *COMMON, "--enable-metrics", *hold_times.LOG_FLAGS)


def test_a_held_request_is_told_its_hold_time(server):
    hold_times.check(server)


@pytest.mark.matrix
def test_the_text_logs_have_it(tiny_model):
    with serve(tiny_model, *FLAGS, env=load.PROBES) as server:
        hold_times.check_logs(server, hold_times.check(server))


@pytest.mark.matrix
def test_with_several_workers_and_ranks_over_msgpack(tiny_model):
    flags = (*FLAGS, "--log-requests-format", "json", "--incremental-streaming-output")
    flags += ("--tokenizer-worker-num", 2, "--tp-size", 2, "--attn-dp-size", 2)
    env = load.PROBES | TWO_CORES | {"SGLANG_USE_PICKLE_IPC": "0"}
    with serve(tiny_model, *flags, env=env) as server:
        hold_times.check_logs(server, hold_times.check(server, routed_dp_rank=1))
