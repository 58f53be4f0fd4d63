"""Real servers with a `fast_file` tier, through faults, restarts and new weights."""

import base64
import contextlib
import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from safetensors.torch import load_file
from support import load
from support.harness import FLAG
from support.host_servers import change_storage, counts, probe, start
from support.stored import (
    CONTEXT_TOKENS,
    PAGE,
    ask,
    cold_outputs,
    contexts,
    with_other_weights,
)

pytestmark = pytest.mark.slow
matrix = pytest.mark.matrix

PAGES = CONTEXT_TOKENS // PAGE
DISK = "--hicache-storage-backend fast_file"
# Three times what the device holds, so that some of them are on the disk alone.
MANY = contexts(12, seed=0)
HOT = contexts(4, seed=1, system_tokens=128)


@contextlib.contextmanager
def serving(model, store, flags, ranks=1, **more):
    """`flags` begin with the write policy."""
    flags += " --served-model-name tiny --hicache-ratio 1.05"
    env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(store)}
    env["SGLANG_TEST_RETRACT"] = "0"
    with start(model, flags, ranks, **env, **more) as server:
        yield server


def tag(server):
    return load.states(server)[0]["mla_eviction"]["weights_tag"]


def update(server, route, **body):
    url = f"{server.url}/{route}"
    return requests.post(url, json=body, headers=load.ADMIN, timeout=120).ok


def from_disk(server, prompts):
    load.flush(server)
    return ask(server, prompts)


@pytest.fixture(scope="module")
def other_model(tiny_model, tmp_path_factory):
    return with_other_weights(tiny_model, tmp_path_factory.mktemp("other") / "model")


def test_two_ranks_through_faults_a_restart_and_new_weights(
    tiny_model, other_model, tmp_path
):
    flags = f"--tp-size 2 {DISK} {FLAG}"
    with serving(tiny_model, tmp_path, f"write_back {flags}", 2) as server:
        assert load.states(server)[0]["mla_eviction"]["host_sharing"]["ranks"] == [0, 1]
        right = ask(server, MANY + HOT).outputs
        server.terminate()
        assert "Drained" in server.log and "Traceback" not in server.log

    with serving(tiny_model, tmp_path, f"write_through {flags}", 2) as server:
        assert tag(server) == ""
        replies = ask(server, MANY)
        assert replies == (right[:12], [CONTEXT_TOKENS] * 12, 12 * CONTEXT_TOKENS)
        assert [each["pages_read"] for each in counts(server)] == [12 * PAGES // 2] * 2
        assert ask(server, HOT)[:2] == (right[12:], [CONTEXT_TOKENS] * 4)
        assert load.total(server, "sglang:cached_tokens_total", cache_source="storage")

        # More than SGLang would look up at once.
        load.flush(server)
        assert ask(server, MANY, threads=12)[:2] == (right[:12], [CONTEXT_TOKENS] * 12)
        check_faults_of_one_rank(server, right[0])
        check_a_truncated_file(server, tmp_path)
        check_a_full_disk(server, tmp_path, right[0])
        check_updates_from_disk(server, tiny_model, other_model, right[:4])
        check_updates_from_tensors(server, tiny_model, other_model, right[:4])

    with serving(other_model, tmp_path, f"write_through {flags}", 2) as server:
        assert tag(server) and "pages of other weights" in server.log
        replies = ask(server, MANY[:6])
        # The first four were stored after the update to this checkpoint.
        assert replies.hits == [CONTEXT_TOKENS] * 4 + [0] * 2
        assert replies.outputs == cold_outputs(server, MANY[:6]) != right[:6]


def check_faults_of_one_rank(server, right):
    def ask_with(fault):
        probe(server, "erase")
        probe(server, "break_storage", 1, fault)
        return from_disk(server, MANY[:1])

    load.flush(server)
    assert ask_with("slow")[:2] == ([right], [CONTEXT_TOKENS])
    assert ask_with("failed")[:2] == ([right], [0])
    # The control: each rank really depends on the other's share.
    assert ask_with("skipped").outputs != [right]
    probe(server, "break_storage")


def check_a_truncated_file(server, store):
    prompts, before = contexts(1, seed=2), set(store.rglob("*.bin"))
    right = ask(server, prompts).outputs
    load.flush(server)
    pages = sorted(set(store.rglob("*.bin")) - before, key=os.path.getmtime)
    assert len(pages) == PAGES
    # It is in the second rank's share.
    os.truncate(pages[-1], 100)
    replies = ask(server, prompts)
    assert replies.outputs == right and replies.hits[0] >= CONTEXT_TOKENS // 2
    assert replies.hits[0] < CONTEXT_TOKENS
    assert from_disk(server, prompts)[:2] == (right, [CONTEXT_TOKENS])


def check_a_full_disk(server, store, right):
    prompts, before = contexts(2, seed=3), set(store.rglob("*.*"))
    probe(server, "break_storage", 0, "full")
    outputs = ask(server, prompts).outputs
    assert from_disk(server, prompts)[:2] == (outputs, [0, 0])
    assert from_disk(server, MANY[:1])[:2] == ([right], [CONTEXT_TOKENS])
    assert "No space left on device" in server.log
    assert set(store.rglob("*.*")) == before
    probe(server, "break_storage")


def check_updates_from_disk(server, model, other_model, right):
    def load_checkpoint(path, **options):
        return update(
            server, "update_weights_from_disk", model_path=str(path), **options
        )

    prompts, whole = MANY[:4], [CONTEXT_TOKENS] * 4
    assert not load_checkpoint(model / "missing") and tag(server) == ""
    assert ask(server, prompts).hits == whole

    # With the old weights' KV still in the device's cache.
    assert load_checkpoint(other_model, flush_cache=False)
    replies = ask(server, prompts)
    assert replies[:2] == (cold_outputs(server, prompts), [0] * 4)
    assert all(new != old for new, old in zip(replies.outputs, right, strict=True))
    assert from_disk(server, prompts)[:2] == (replies.outputs, whole)

    load.flush(server)
    assert load_checkpoint(model) and tag(server) == ""
    assert ask(server, prompts) == (right, whole, 4 * CONTEXT_TOKENS)
    check_a_request_that_runs_through_an_update(server, model, other_model)


def check_a_request_that_runs_through_an_update(server, model, other_model):
    (prompt,) = contexts(1, seed=4)
    with ThreadPoolExecutor(1) as background:
        reply = background.submit(server.generate, prompt, 600)
        load.eventually(
            lambda: server.get("/v1/loads").json()["loads"][0]["num_running_reqs"]
        )
        assert update(server, "pause_generation", mode="in_place")
        body = {"model_path": str(other_model), "flush_cache": False}
        assert update(server, "update_weights_from_disk", **body)
        assert update(server, "continue_generation")
    next_turn = prompt + reply.result()["output_ids"]
    load.flush(server)
    assert update(server, "update_weights_from_disk", model_path=str(model))
    replies = ask(server, [next_turn])
    assert replies.hits[0] <= CONTEXT_TOKENS
    assert replies.outputs == cold_outputs(server, [next_turn])


def check_updates_from_tensors(server, model, other_model, right):
    def send_tensors(checkpoint):
        tensors = load_file(next(checkpoint.glob("*.safetensors"))).items()
        fused = [(k, v) for k, v in tensors if "_a_proj" in k]
        payload = serialize(fused)
        load.flush(server)
        assert update(server, "begin_weight_update")
        body = {"serialized_named_tensors": [payload] * 2, "weight_version": "1"}
        assert update(server, "update_weights_from_tensor", **body)
        assert update(server, "end_weight_update")

    prompts = MANY[:4]
    assert not update(server, "end_weight_update") and tag(server) == ""
    send_tensors(other_model)
    replies = ask(server, prompts)
    assert replies[:2] == (cold_outputs(server, prompts), [0] * 4)
    assert replies.outputs != right
    # The same version again, for other weights.
    send_tensors(model)
    assert ask(server, prompts)[:2] == (right, [0] * 4)
    assert from_disk(server, prompts)[:2] == (right, [CONTEXT_TOKENS] * 4)


def serialize(tensors):
    return base64.b64encode(pickle.dumps(tensors)).decode()


@matrix
def test_stocks_pages_hit_and_stay_apart_in_the_observing_mode(
    tiny_model, other_model, tmp_path
):
    # Stock fails on a pool of several registrations.
    whole = {"SGLANG_HICACHE_HOST_REGISTER_CHUNK_GB": "256"}
    with serving(tiny_model, tmp_path, f"write_through {DISK}", **whole) as server:
        right = ask(server, MANY[:4]).outputs
        load.flush(server)
    observing = f'{FLAG} --mla-eviction-config {{"policy":"lru"}}'
    with serving(tiny_model, tmp_path, f"write_through {DISK} {observing}") as server:
        assert ask(server, MANY[:4]).storage_tokens == 4 * CONTEXT_TOKENS
        check_updates_from_disk(server, tiny_model, other_model, right)

        # Weights that change while no backend is attached.
        assert change_storage(server, "DELETE").ok
        assert update(server, "update_weights_from_disk", model_path=str(other_model))
        ask(server, MANY[4:6])
        body = {"hicache_storage_backend": "fast_file"}
        url = f"{server.url}/hicache/storage-backend"
        load.eventually(lambda: requests.put(url, json=body, headers=load.ADMIN).ok)
        longer = [prompt + prompt for prompt in MANY[4:6]]
        assert ask(server, longer)[:2] == (cold_outputs(server, longer), [0, 0])


@matrix
@pytest.mark.parametrize(
    "flags, ranks, caches",
    [
        ("write_through_selective --tp-size 2", 2, 1),
        ("write_back --pp-size 2", 2, 1),
        ("write_back --tp-size 2 --attn-dp-size 2", 2, 2),
    ],
)
def test_a_restart_is_warm(tiny_model, other_model, tmp_path, flags, ranks, caches):
    flags += f" {DISK} {FLAG}"
    with serving(tiny_model, tmp_path, flags, ranks, caches=caches) as server:
        right = ask(server, HOT).outputs
        server.terminate()
        assert server.log.count("Drained") == caches and "Traceback" not in server.log
    with serving(tiny_model, tmp_path, flags, ranks, caches=caches) as server:
        assert ask(server, HOT)[:2] == (right, [CONTEXT_TOKENS] * 4)
        load.flush(server)
        assert update(server, "update_weights_from_disk", model_path=str(other_model))
        assert ask(server, HOT).outputs == cold_outputs(server, HOT) != right


@matrix
def test_a_drain_that_runs_out_of_time_has_stored_roots_first(tiny_model, tmp_path):
    """It also outlasts the 15 s after which SGLang would kill the schedulers."""
    config = json.dumps({"drain_s": 17}, separators=(",", ":"))
    flags = f"write_back --tp-size 2 {DISK} {FLAG} --mla-eviction-config {config}"
    with serving(tiny_model, tmp_path, flags, 2) as server:
        right = ask(server, HOT).outputs
        probe(server, "break_storage", 0, "slow_writes")
        server.terminate()
        assert "stopped unfinished" in server.log
        assert "killing them" not in server.log and "Traceback" not in server.log
    # Less the two pages of the claim.
    stored_tokens = (len(list(tmp_path.rglob("*.bin"))) - 2) * PAGE
    with serving(tiny_model, tmp_path, flags, 2) as server:
        replies = ask(server, HOT)
    assert replies.outputs == right and 0 < sum(replies.hits) < 4 * CONTEXT_TOKENS
    # All that was stored can be hit, but for a tail under the prefetch threshold.
    assert replies.storage_tokens > stored_tokens - 256
