"""Real prefill and decode servers behind SGLang's router, with Mooncake's transfer
engine over TCP."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from benchlib.server import free_port, serve
from support import load
from support.harness import FLAG
from support.mooncake import MOONCAKE_ENV, ran_in_network_namespace
from support.routers import disaggregated_router
from support.server_flags import TWO_CORES
from support.stored import CONTEXT_TOKENS, PAGE, ask, contexts

pytestmark = pytest.mark.matrix

# A pool holds three of them.
SIX = contexts(6, seed=0)


@contextlib.contextmanager
def side(model, mode, *flags, **env):
    port = free_port()
    flags += *load.POOL, "--page-size", PAGE, "--admin-api-key", "admin"
    flags += "--enable-metrics", "--disaggregation-mode", mode
    flags += "--disaggregation-bootstrap-port", port
    env |= TWO_CORES | MOONCAKE_ENV | {"MOONCAKE_PROTOCOL": "tcp"}
    with serve(model, *flags, env=env) as server:
        server.bootstrap_port = port
        yield server


def test_a_pair_gives_a_single_servers_outputs(request, tiny_model, tmp_path):
    if ran_in_network_namespace(request.node):
        return
    right = request.getfixturevalue("stock_run").outputs
    with side(tiny_model, "decode") as decode:
        with side(tiny_model, "prefill", FLAG, "--dp-size", 2) as prefill:
            with disaggregated_router(prefill, decode) as front:
                assert load.send(front)[0] == right
                outputs = check_placement_keeps_contexts_on_their_ranks(front, prefill)
            check_a_named_rank_is_obeyed(prefill, decode, outputs)

        tiers = "--enable-hierarchical-cache", "--hicache-storage-backend=fast_file"
        store = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(tmp_path)}
        flags = FLAG, "--tp-size", 2, *tiers
        with (
            side(tiny_model, "prefill", *flags, **store) as prefill,
            disaggregated_router(prefill, decode) as front,
        ):
            check_lower_tiers_serve_the_prefill_side(front, prefill, outputs)
            assert "prefill server" in load.why_standing_aside(prefill, "admission")
            assert load.update(prefill, admission=1)
            assert load.send(front)[0] == right
            assert load.is_active(prefill, "admission")
            assert load.audit(prefill)[0]["ok"]


def test_a_decode_server_with_the_flag_and_a_given_method(request, tiny_model):
    if ran_in_network_namespace(request.node):
        return
    right = request.getfixturevalue("stock_run").outputs
    by_room = "--dp-size", 2, "--load-balance-method", "follow_bootstrap_room"
    cache = "--disaggregation-decode-enable-radix-cache"
    with (
        side(tiny_model, "prefill", FLAG, *by_room) as prefill,
        side(tiny_model, "decode", FLAG, cache) as decode,
        disaggregated_router(prefill, decode) as front,
    ):
        assert "follow_bootstrap_room" in load.why_standing_aside(prefill, "placement")
        assert "prefills nothing" in load.why_standing_aside(decode, "admission")
        assert load.send(front)[0] == right
        assert load.is_active(decode) and load.audit(decode)[0]["ok"]


def check_placement_keeps_contexts_on_their_ranks(front, prefill):
    assert load.is_active(prefill, "placement")
    load.flush(prefill)
    outputs = ask(front, SIX).outputs
    # In reverse, so that dealing the requests in turn would miss every context.
    again = ask(front, SIX[:1:-1])
    assert again.outputs == outputs[:1:-1] and again.hits == [CONTEXT_TOKENS] * 4
    return outputs


def check_a_named_rank_is_obeyed(prefill, decode, outputs):
    """The decode server fetches from the rank that it is told, and asks nobody."""

    def send(index, rank, room):
        fields = {"bootstrap_host": "127.0.0.1", "bootstrap_room": room}
        fields |= {"bootstrap_port": prefill.bootstrap_port}
        fields |= {"disagg_prefill_dp_rank": rank}
        with ThreadPoolExecutor(1) as background:
            sent = background.submit(ask, prefill, [SIX[index]], **fields)
            assert ask(decode, [SIX[index]], **fields).outputs == [outputs[index]]
        return sent.result().hits[0]

    for is_on in (1, 0):
        assert load.update(prefill, placement=is_on)
        load.flush(prefill)
        ranks = 1, 1, 0, 0
        hits = [send(0, rank, 10 * is_on + n + 1) for n, rank in enumerate(ranks)]
        assert hits == [0, CONTEXT_TOKENS] * 2


def check_lower_tiers_serve_the_prefill_side(front, prefill, outputs):
    def hits(tier):
        return load.total(prefill, "sglang:cached_tokens_total", cache_source=tier)

    assert load.states(prefill)[0]["mla_eviction"]["host_sharing"]["ranks"] == [0, 1]
    for _ in range(2):
        assert ask(front, SIX).outputs == outputs
    assert hits("host")
    load.flush(prefill)
    assert ask(front, SIX).outputs == outputs
    assert hits("storage")
