"""The guide's router recipe, before real servers. `pytest -s` shows the hits."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from benchlib.server import serve
from support import clients, load
from support.harness import FLAG
from support.routers import router
from support.server_flags import TWO_CORES

from sglang_cpu_platform.model import VOCAB

pytestmark = pytest.mark.matrix
CONVERSATIONS, TURNS, PAGE, HELD = 15, 6, 16, 12
# One pool holds all the conversations, so only routing loses hits.
FLAGS = (FLAG, "--max-total-tokens", 8192, "--page-size", PAGE, "--enable-cache-report")
FLAGS += ("--served-model-name", "tiny", "--enable-metrics")
DP_AWARE = ("--dp-aware",)


def converse(choose_server, after_turn=lambda: None):
    """Returns the answers, the tokens that hit, and those that could have."""

    def conversation(number):
        draw = random.Random(number)

        def message(role, words):
            text = " ".join(f"w{w}" for w in draw.choices(range(8, VOCAB), k=words))
            return {"role": role, "content": text}

        messages, turns, known = [message("user", 100)], [], 0
        for _ in range(TURNS):
            body = {"model": "tiny", "messages": messages}
            body |= {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
            reply = choose_server().post("/v1/chat/completions", body).json()
            usage, answer = reply["usage"], reply["choices"][0]["message"]["content"]
            hit = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
            turns.append((answer, min(hit, known), known))
            known = usage["prompt_tokens"] // PAGE * PAGE
            messages += [{"role": "assistant", "content": answer}, message("user", 40)]
            after_turn()
        return turns

    with ThreadPoolExecutor(CONVERSATIONS) as threads:
        turns = sum(threads.map(conversation, range(CONVERSATIONS)), [])
    answers, hits, possible = zip(*turns, strict=True)
    return answers, sum(hits), sum(possible)


def check_router(name, servers):
    def prompt_tokens():
        found = (load.samples(s, "sglang:mla_prompt_tokens_total") for s in servers)
        return [tokens for each in found for _, tokens in each]

    draw = random.Random(0)
    answers, without, possible = converse(lambda: draw.choice(servers))
    for server in servers:
        load.flush(server)
    before = prompt_tokens()
    with router(servers, 2, DP_AWARE) as front:
        routed, hits, _ = converse(lambda: front)
    shares = [b - a for a, b in zip(before, prompt_tokens(), strict=True)]
    print(
        f"\n{name}: of {possible:,} tokens, {without:,} hit; {hits:,} with the router"
    )
    print(f"Its ranks got {shares} prompt tokens.")
    assert routed == answers and len(set(answers)) > len(answers) / 2
    assert hits > 0.9 * possible and without < 0.9 * hits
    assert len(shares) == 2 and all(shares)
    return answers


def test_two_replicas_and_the_loss_of_one(tiny_model):
    with serve(tiny_model, *FLAGS) as first, serve(tiny_model, *FLAGS) as second:
        answers = check_router("Two replicas", [first, second])
        turns = iter(range(CONVERSATIONS * TURNS))

        def kill_midway():
            if next(turns) == 2 * CONVERSATIONS:
                second.kill()

        with router([first, second], 2, DP_AWARE) as front:
            assert converse(lambda: front, kill_midway)[0] == answers
        assert not second.answers("/health") and load.is_active(first)


def check_overload(first, second):
    """Admission holds a dozen new contexts on one replica, and then on both."""
    draw = random.Random(1)

    def words(count):
        return "".join(f"w{w} " for w in draw.choices(range(8, VOCAB), k=count))

    def send(server, text, **fields):
        body = {"model": "tiny", "text": text, "sampling_params": {"max_new_tokens": 1}}
        return server.post("/generate", body | fields, stream="stream" in fields)

    def next_turns(texts):
        """Returns the replica that answers each."""
        texts[:] = (text + words(10) for text in texts)
        replies = (send(front, text).json() for text in texts)
        return [reply["meta_info"]["weight_version"] for reply in replies]

    def overload(replica):
        for number in range(HELD):
            reply = send(
                replica, words(1500), rid=f"until-due-{number:02}", stream=True
            )
            connections.enter_context(reply)
        load.eventually(lambda: clients.waiting(replica) == HELD)
        (report,) = clients.loads(replica)
        assert report["num_waiting_uncached_tokens"] == HELD * 1500
        # Two of the router's polls.
        time.sleep(2.5)

    with router([first, second], 2) as front, contextlib.ExitStack() as connections:
        under_way = [words(100) for _ in range(12)]
        homes = next_turns(under_way)
        assert set(homes) == {"first", "second"}
        overload(first)
        assert next_turns([words(100) for _ in range(8)]) == ["second"] * 8
        assert next_turns(under_way) == homes
        overload(second)
        assert next_turns(under_way) == homes


def test_new_conversations_avoid_an_overloaded_replica_and_others_stay(tiny_model):
    config = '{"admission": true, "max_hold_s": 0}'
    flags = (*FLAGS, "--mla-eviction-config", config, "--weight-version")
    with (
        serve(tiny_model, *flags, "first", env=load.PROBES) as first,
        serve(tiny_model, *flags, "second", env=load.PROBES) as second,
    ):
        check_overload(first, second)


@pytest.mark.parametrize("flags", ["--dp-size 2", "--tp-size 2 --attn-dp-size 2"])
def test_two_ranks_of_one_server(flags, tiny_model):
    own = *flags.split(), "--load-balance-method", "round_robin"
    with serve(tiny_model, *FLAGS, *own, env=TWO_CORES) as server:
        assert "placement stands aside: --load-balance-method" in server.log
        check_router(flags, [server])


def test_the_router_picks_the_server_and_placement_the_rank(tiny_model):
    flags = (*FLAGS, "--dp-size", 2)
    with (
        serve(tiny_model, *flags, env=TWO_CORES) as server,
        router([server], ranks=1) as front,
    ):
        _, hits, possible = converse(lambda: front)
        placed = load.samples(server, "sglang:mla_placement_requests_total")
    outcomes = {labels["outcome"]: count for labels, count in placed}
    assert hits >= 0.95 * possible and outcomes["continued"] > 10 * outcomes["named"]
