"""Metrics, the audit and injected faults of the pool, on one real server."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from support import load
from support.load import eventually, total

pytestmark = pytest.mark.slow

BYTES_PER_TOKEN = 2 * 576 * 4
PAGE_BYTES = 16 * BYTES_PER_TOKEN
POOL_BYTES = load.POOL_TOKENS * BYTES_PER_TOKEN


def pool(server):
    found = load.samples(server, "sglang:mla_latent_bytes")
    return {labels["state"]: value for labels, value in found}


def gauge(server, name):
    return total(server, f"sglang:mla_latent_{name}_bytes")


def test_the_released_metrics_and_keys(server):
    load.flush(server)
    gauges = ["sharing_saved", "padding", "largest_request", "mismatch"]
    states = ["free", "evictable", "locked", "private"]
    caches = ["actual", "lru", "actual_with_host", "lru_with_host", "never_evict"]
    series = {
        **{f"eviction_{name}": [{}] for name in ("active", "fallback", "recency_lean")},
        **{f"admission_{name}": [{}] for name in ("active", "fallback")},
        "admission_held_requests": [{}],
        "admission_hold_seconds_count": [{}],
        "latent_bytes": [{"state": state} for state in states],
        **{f"latent_{name}_bytes": [{}] for name in gauges},
        "eviction_age_seconds_count": [{}],
        "prompt_tokens_total": [{}],
        "prompt_flops_total": [{}],
        "saved_tokens_total": [{"cache": cache} for cache in caches],
        "saved_flops_total": [{"cache": cache} for cache in caches],
    }
    lengths = ["0-1k", "1k-4k", "4k-16k", "16k-64k", "64k+"]
    by_length = [{"prompt_length": length} for length in lengths]
    series["prompt_flops_by_length_total"] = by_length
    series["saved_flops_by_length_total"] = [
        labels | {"cache": cache} for labels in by_length for cache in caches
    ]
    ((common, _),) = load.samples(server, "sglang:max_total_num_tokens")
    for name, expected in series.items():
        found = [labels for labels, _ in load.samples(server, f"sglang:mla_{name}")]
        assert found == [common | labels for labels in expected], name

    (audit,) = load.audit(server)
    faults = ["no_owner", "two_owners", "outside_pool", "prefix_not_cached"]
    assert audit.keys() >= {"ok", "time", "pages", *faults}
    assert all(audit[fault] == {"count": 0, "pages": []} for fault in faults)
    (state,) = server.get("/server_info").json()["internal_states"]
    assert state["mla_eviction"]["active"] is True
    assert state["mla_eviction"]["admission"] is True
    features = state["mla_eviction"]["features"]
    statuses = {name: entry["status"] for name, entry in features.items()}
    on = "eviction, admission, keep_alive, pool_gauges, census, savings, recording"
    aside = dict.fromkeys(("host_sharing", "placement"), "standing_aside")
    off = dict.fromkeys(("hints", "storage"), "off")
    assert statuses == dict.fromkeys(on.split(", "), "on") | aside | off
    (line,) = (x for x in server.log.splitlines() if f"MLA eviction: On: {on}." in x)
    assert "placement stands aside: the server has one data-parallel rank." in line
    assert line.endswith("Not asked for: hints, storage.")
    assert state["mla_eviction"]["latent"] == {
        "width": 576,
        "bytes_per_token": BYTES_PER_TOKEN,
        "mha_bytes_per_token": 10240,
        "pool_tokens": load.POOL_TOKENS,
        "compression": 10240 / BYTES_PER_TOKEN,
    }


def test_idle_and_flushed_pools_add_up(server):
    server.generate(load.PROMPTS[0], 1)
    eventually(lambda: pool(server)["evictable"] and not pool(server)["locked"])
    assert sum(pool(server).values()) == POOL_BYTES
    load.flush(server)
    assert pool(server) == {
        "free": POOL_BYTES,
        "evictable": 0,
        "locked": 0,
        "private": 0,
    }
    assert total(server, "sglang:mla_eviction_active") == 1


def test_running_requests_are_sized_from_their_rows(server):
    load.flush(server)
    shared = load.PROMPTS[0][:64]
    server.generate(shared + [9], 1)
    with ThreadPoolExecutor(2) as threads:
        for tail in ([11] * 20, [12] * 20):
            threads.submit(server.generate, shared + tail, 900)
        eventually(lambda: gauge(server, "sharing_saved") == 4 * PAGE_BYTES)
        states, largest = pool(server), gauge(server, "largest_request")
        assert sum(states.values()) == POOL_BYTES
        assert states["locked"] == 6 * PAGE_BYTES
        assert states["private"] / 2 < largest < states["private"] + PAGE_BYTES
        assert gauge(server, "padding") < 2 * PAGE_BYTES
        assert gauge(server, "mismatch") == 0
        assert load.audit(server)[0]["ok"]
        server.post("/abort_request", {"abort_all": True}, headers=load.ADMIN)


@pytest.fixture
def streaming_session(server):
    load.flush(server)
    body = {"capacity_of_str_len": 1000, "streaming": True}
    session = server.post("/open_session", body).json()
    for tokens in ([21] * 40, [22] * 40):
        server.generate(tokens, 2, session_params={"id": session})
    yield
    load.flush(server)
    server.post("/close_session", {"session_id": session})


def test_a_streaming_sessions_row_counts_as_private(server, streaming_session):
    eventually(lambda: gauge(server, "largest_request") == 6 * PAGE_BYTES)
    assert (pool(server)["private"], gauge(server, "mismatch")) == (4 * PAGE_BYTES, 0)
    assert load.audit(server)[0]["ok"]


def test_the_audit_needs_the_admin_key(server):
    with pytest.raises(requests.HTTPError, match="401"):
        server.post("/set_internal_state", {"server_args": {"mla_eviction_audit": 1}})


@pytest.mark.parametrize(
    "fault, kind, owners",
    [
        ("leak", "no_owner", "nobody"),
        ("free_twice", "two_owners", "the free list, the free list"),
        ("free_cached", "two_owners", "the free list, the tree"),
    ],
)
def test_the_audit_names_the_faulty_page(
    server, streaming_session, fault, kind, owners
):
    # The session's pages keep SGLang's usage above zero, below which it would stop.
    server.generate(load.PROMPTS[0], 1)
    seen = len(server.log)
    load.inject(server, fault)
    # The reply may come before the request's release, which applies the fault.
    page = int(
        eventually(lambda: re.search(r"probe page (\d+)\n", server.log[seen:]))[1]
    )
    (result,) = load.audit(server)
    assert (result["ok"], result[kind]) == (False, {"count": 1, "pages": [page]})
    assert f"KV audit: {kind} in 1 pages: page {page} ({owners})" in server.log
    eventually(lambda: gauge(server, "mismatch") == PAGE_BYTES)
    assert sum(pool(server).values()) == POOL_BYTES
    load.flush(server)
    assert load.audit(server)[0]["ok"]
