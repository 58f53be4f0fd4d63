"""Two replicas behind SGLang's router, which share a real Mooncake Store."""

import contextlib
import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from benchlib.server import free_port, running, serve
from support import load
from support.harness import FLAG
from support.mooncake import MOONCAKE_ENV, ran_in_network_namespace
from support.routers import router
from support.server_flags import TWO_CORES
from support.stored import PAGE, ask

pytestmark = pytest.mark.matrix

# The indices in load.PROMPTS of three conversations' four turns.
CONVERSATIONS = [range(first, 96, 24) for first in (0, 2, 4)]


def mooncake(program, port, *flags):
    def listens(_):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = Path(sys.executable).with_name(f"mooncake_{program}"), *flags
    return running(command, port, listens, lambda _: os.environ | MOONCAKE_ENV)


@contextlib.contextmanager
def store():
    """Yields the master's address and both processes. A client of its own lends the
    memory, so that the pages outlive any replica."""
    port, lender_port = free_port(), free_port()
    address = f"127.0.0.1:{port}"
    master_flags = "--rpc_address=127.0.0.1", f"--rpc_port={port}"
    master_flags += "--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"
    lender_flags = "--host=127.0.0.1", f"--port={lender_port}", "--protocol=tcp"
    lender_flags += f"--master_server_address={address}", "--global_segment_size=256MB"
    lender_flags += ("--metadata_server=P2PHANDSHAKE",)
    with (
        mooncake("master", port, *master_flags) as master,
        mooncake("client", lender_port, *lender_flags) as lender,
    ):
        yield address, (master, lender)


def replica(model, address, *flags):
    config = {"protocol": "tcp", "master_server_address": address}
    config |= {"local_hostname": "127.0.0.1", "metadata_server": "P2PHANDSHAKE"}
    config |= {"global_segment_size": 0, "prefetch_threshold": PAGE}
    flags += FLAG, *load.POOL, "--page-size", PAGE, "--served-model-name", "tiny"
    flags += "--enable-metrics", "--enable-hierarchical-cache"
    flags += "--hicache-storage-backend", "mooncake"
    flags += "--hicache-storage-backend-extra-config", json.dumps(config)
    return serve(model, *flags, env=TWO_CORES | MOONCAKE_ENV)


def test_conversations_move_outlive_a_replica_and_go_on_without_the_store(
    request, tiny_model
):
    if ran_in_network_namespace(request.node):
        return
    right = request.getfixturevalue("stock_run").outputs

    def take_turns(front, replicas, turns):
        for conversation in CONVERSATIONS:
            for turn in turns:
                index = conversation[turn]
                replies = ask(front, [load.PROMPTS[index]])
                known = len(load.PROMPTS[conversation[turn - 1]]) if turn else 0
                assert replies.outputs == [right[index]]
                assert replies.storage_tokens >= known // PAGE * PAGE
                # This waits for the writes, and leaves the store as the only cache.
                for each in replicas:
                    each.flush_cache()
        for each in replicas:
            assert load.total(
                each, "sglang:cached_tokens_total", cache_source="storage"
            )

    in_turn = "--policy", "round_robin"
    with store() as (address, processes), replica(tiny_model, address) as first:
        with replica(tiny_model, address, "--tp-size", 2) as second:
            assert second.states()[0]["mla_eviction"]["host_sharing"]["ranks"] == [0, 1]
            with router([first, second], 2, in_turn) as front:
                take_turns(front, [first, second], turns=(0, 1, 2))
            second.terminate()
            assert "Drained" in second.log
        with (
            replica(tiny_model, address, "--tp-size", 2) as second,
            router([first, second], 2, in_turn) as front,
        ):
            take_turns(front, [first, second], turns=(3,))
            check_requests_outlive_the_store(front, processes, right)
            for each in (first, second):
                each.check_flag_is_in_effect()


def check_requests_outlive_the_store(front, processes, right):
    served = []

    def note(index):
        served.append(index)
        return {}

    with ThreadPoolExecutor(1) as background:
        replies = background.submit(load.send, front, fields=note)
        load.eventually(lambda: len(served) > 16)
        for process in processes:
            process.kill()
        assert len(served) < len(right)
    assert replies.result()[0] == right
