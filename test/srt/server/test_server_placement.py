"""Placement in the real data-parallel controller. `pytest -s` shows the hits."""

import contextlib
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from benchlib.server import greedy, serve
from support import load
from support.clients import BODIES
from support.harness import FLAG
from support.server_flags import TWO_CORES
from support.stopping import stopped

from sglang_cpu_platform.model import VOCAB

pytestmark = pytest.mark.matrix
PAGE, CONVERSATIONS, TURNS = 16, 11, 5
# One pool holds all the conversations, so only the choice of ranks loses hits.
FLAGS = (FLAG, "--max-total-tokens", 8192)
FLAGS += ("--page-size", PAGE, "--enable-metrics", "--admin-api-key", "admin")


def converse(server):
    """The outputs, the share of possible hits, and the fuller rank's of the tokens."""

    def conversation(number):
        draw, turns, known = random.Random(number), [], 0
        prompt = [*range(8, 72), *draw.choices(range(8, VOCAB), k=340 + 20 * number)]
        for _ in range(TURNS):
            reply = server.generate(prompt, 4)
            meta, output = reply["meta_info"], reply["output_ids"]
            hit = min(meta["cached_tokens"], known)
            turns.append((tuple(output), hit, known, meta["dp_rank"], len(prompt)))
            known = len(prompt) // PAGE * PAGE
            prompt = prompt + output + draw.choices(range(8, VOCAB), k=30)
        return turns

    load.flush(server)
    with ThreadPoolExecutor(CONVERSATIONS) as threads:
        conversations = list(threads.map(conversation, range(CONVERSATIONS)))
    outputs, hits, possible, *_ = zip(*sum(conversations, []), strict=True)
    held = Counter()
    for *_, rank, tokens in (turns[-1] for turns in conversations):
        held[rank] += tokens
    return outputs, sum(hits) / sum(possible), max(held.values()) / held.total()


def text(draw, tokens):
    return draw.choices(range(8, VOCAB), k=tokens)


def busier_share(server, prompts, new_tokens=4, **sampling):
    """Sends the prompts in one call, and returns the share of the rank with more."""
    # A rank that sleeps when idle reports once a second. Until then, the requests of
    # the last call may still count as its load.
    time.sleep(2)
    body = greedy(prompts, new_tokens)
    body["sampling_params"] |= sampling
    replies = server.post("/generate", body).json()
    counts = Counter(reply["meta_info"]["dp_rank"] for reply in replies)
    return max(counts.values()) / len(replies)


@contextlib.contextmanager
def decoding(server, *ranks):
    def is_running():
        loads = server.get("/v1/loads").json()["loads"]
        return all(loads[r]["num_running_reqs"] == ranks.count(r) for r in ranks)

    with ThreadPoolExecutor(len(ranks)) as threads:
        for rank in ranks:
            threads.submit(server.generate, [9 + rank] * 20, 2000, routed_dp_rank=rank)
        try:
            load.eventually(is_running)
            yield
        finally:
            server.post("/abort_request", {"abort_all": True}, headers=load.ADMIN)


def check_that_work_spreads(server):
    def short(count):
        return [text(draw, 20) for _ in range(count)]

    draw = random.Random(0)
    server.generate(text(draw, 3000), 1)
    assert busier_share(server, short(48)) < 0.65
    with decoding(server, 0, 1):
        assert busier_share(server, short(48)) < 0.65
    with decoding(server, 1):
        # The busy rank refuses it.
        requests.post(f"{server.url}/flush_cache", headers=load.ADMIN, timeout=120)
        assert busier_share(server, short(64)) < 0.65
    document = text(draw, 1000)
    questions = [document + text(draw, 4 * n) for n in range(1, 33)]
    assert busier_share(server, questions) < 0.65
    assert busier_share(server, text(draw, 300), n=16, temperature=1) < 0.7


def chat_in_turn(server, seed, order):
    """Twelve chats with one system prompt, one request at a time. Returns the ranks
    that each has used."""
    draw, ranks = random.Random(seed), [set() for _ in range(12)]
    system = text(draw, 200)
    chats = [system + text(draw, 100) for _ in ranks]
    for chat in order:
        reply = server.generate(chats[chat], 4)
        ranks[chat].add(reply["meta_info"]["dp_rank"])
        chats[chat] += reply["output_ids"] + text(draw, 30)
    return ranks


class TestTwoRanks:
    @pytest.fixture(scope="class")
    def server(self, tiny_model):
        with serve(tiny_model, *FLAGS, "--dp-size", 2, env=TWO_CORES) as server:
            yield server

    @pytest.mark.parametrize("seed", range(4))
    def test_chats_with_one_system_prompt_share_the_ranks(self, server, seed):
        load.flush(server)
        by_round = [*range(12)] * 4
        ranks = chat_in_turn(server, seed, sorted(by_round) if seed % 2 else by_round)
        assert {len(own) for own in ranks} == {1} and 4 <= ranks.count({0}) <= 8

    def test_a_stopped_rank_gets_no_request(self, server):
        draw = random.Random(0)
        body = greedy([text(draw, 20) for _ in range(16)], 4)
        with decoding(server, 0, 1), stopped(server, dp_rank=1):
            time.sleep(11)
            replies = requests.post(f"{server.url}/generate", json=body, timeout=60)
        assert [reply["meta_info"]["dp_rank"] for reply in replies.json()] == [0] * 16
        assert busier_share(server, [text(draw, 20) for _ in range(16)]) < 0.65

    @pytest.mark.parametrize("route", ["/generate", "/v1/chat/completions"])
    @pytest.mark.parametrize("rank", [2, -1, "first"])
    def test_a_bad_rank_is_refused_under_the_clients_name(self, server, route, rank):
        for field in ("data_parallel_rank", "routed_dp_rank"):
            reply = requests.post(
                server.url + route, json=BODIES[route] | {field: rank}
            )
            names = set(re.findall(r"data_parallel_rank|routed_dp_rank", reply.text))
            assert (reply.status_code, names) == (400, {field})

    def test_the_routers_name_for_a_rank_is_obeyed(self, server):
        for rank in (1, 1, 0):
            reply = server.generate([9] * 99, 1, data_parallel_rank=rank)
            assert reply["meta_info"]["dp_rank"] == rank


def test_nothing_queues_beside_a_free_slot_with_reports_from_other_machines(tiny_model):
    """Stock reads those reports only as /v1/loads is called."""
    draw, flags = random.Random(0), ("--dp-size", 2, "--max-running-requests", 4)
    env = TWO_CORES | {"SGLANG_LOAD_SNAPSHOT_USE_ZMQ": "1"}
    with serve(tiny_model, *FLAGS, *flags, env=env) as server:
        with decoding(server, 1, 1, 1):
            pass
        # The last report that stock has read shows those three.
        server.generate(text(draw, 3000), 1, routed_dp_rank=0)
        assert busier_share(server, [text(draw, 20) for _ in range(8)]) == 0.5


@pytest.mark.parametrize(
    "flags",
    [
        "--dp-size 2",
        "--tp-size 2 --attn-dp-size 2",
    ],
)
def test_conversations_stay_on_their_ranks_and_share_them(flags, tiny_model):
    def gauge(name, **labels):
        return load.total(server, f"sglang:mla_placement_{name}", **labels)

    with serve(tiny_model, *FLAGS, *flags.split(), env=TWO_CORES) as server:
        outputs, hits, share = converse(server)
        assert hits >= 0.85 and share <= 0.65 and load.is_active(server, "placement")
        assert gauge("active") == 1 and gauge("live_tokens", dp_rank="1") > 0
        # Contexts this short are cheap to move to a rank with fewer requests.
        assert gauge("requests_total", outcome="continued") >= 3 * CONVERSATIONS

        for rank in (1, 0):
            reply = server.generate([9] * 99, 1, routed_dp_rank=rank)
            assert reply["meta_info"]["dp_rank"] == rank
        with pytest.raises(requests.HTTPError):
            server.generate([9], 1, routed_dp_rank=2)
        load.flush(server)
        server.generate([9], 1)
        assert gauge("live_tokens") < 300

        assert (
            not load.update(server, placement=0, admission=1) and gauge("active") == 1
        )
        assert load.update(server, all=0) and gauge("active") == 0
        switched = "active", "admission", "placement"
        assert not any(load.is_active(server, key) for key in switched)
        stock_outputs, stock_hits, _ = converse(server)
        assert outputs == stock_outputs and stock_hits < hits

        assert load.update(server, all=1)
        assert all(load.is_active(server, key) for key in switched)
        again, hits_again, _ = converse(server)
        assert again == outputs and hits_again >= 0.85 and gauge("fallback") == 0
        check_that_work_spreads(server)
    print(
        f"\n{flags}: {hits:.1%} hit, {stock_hits:.1%} without; {share:.1%} on one rank"
    )


@pytest.mark.falls_back("placement")
@pytest.mark.parametrize("pickles", ["0", "1"], ids=["msgpack", "pickle"])
def test_a_fallback_in_the_controller_shows_in_server_info(
    pickles, tiny_model, tmp_path
):
    def statuses():
        ours = (state["mla_eviction"] for state in load.states(server))
        return {(x["placement"], x["features"]["placement"]["status"]) for x in ours}

    # Python imports it in every process. A prompt of 77 tokens breaks the placer.
    (tmp_path / "sitecustomize.py").write_text(
        "from sglang_mla_eviction.placement import placer\n"
        "hash_blocks = placer.hash_blocks\n"
        "placer.hash_blocks = lambda p, s: hash_blocks(p, s) if len(p) != 77 else 0\n"
    )
    env = TWO_CORES | {"PYTHONPATH": str(tmp_path), "SGLANG_USE_PICKLE_IPC": pickles}
    env["SGLANG_ROLE_NAMESPACES"] = "enforce"
    with serve(tiny_model, *FLAGS, "--dp-size", 2, env=env) as server:
        assert statuses() == {(True, "on")}
        server.generate([9] * 77, 1)
        assert statuses() == {(False, "failed")}
        assert load.total(server, "sglang:mla_placement_fallback") == 1
        assert load.update(server, placement=1) and statuses() == {(True, "on")}
        assert load.total(server, "sglang:mla_placement_fallback") == 0
