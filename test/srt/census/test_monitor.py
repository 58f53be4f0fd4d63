"""The gauges and the audit, on SGLang's checker and collector with no server."""

from types import SimpleNamespace

import pytest
import torch
from support.harness import FLAG, new_driver, private_metrics
from support.inputs import fresh
from support.traffic import returns_among_one_offs

from sglang.srt.beam_search import fork
from sglang.srt.beam_search.beam_group import BeamGroup
from sglang.srt.managers.scheduler_components.invariant_checker import (
    SchedulerInvariantChecker,
)
from sglang_mla_eviction.census.audit import AUDIT_KEY
from sglang_mla_eviction.config import CONFIG_FLAG
from sglang_mla_eviction.features.census import Census, PoolGauges
from sglang_mla_eviction.features.eviction import Eviction
from sglang_mla_eviction.features.reporter import StatusReporter

LABELS = {"model_name": "tiny", "tp_rank": "0"}
BYTES_PER_TOKEN = 1152


def observe(driver, *running):
    """The backend's registry after one census, and the result of an audit."""
    metrics, registry = private_metrics(**LABELS)
    checker = SchedulerInvariantChecker(
        page_size=driver.page_size,
        tree_cache=driver.cache,
        token_to_kv_pool_allocator=driver.allocator,
        req_to_token_pool=driver.rows,
        pool_stats_observer=None,
        scheduler_stage_metrics=None,
        get_request_lists=lambda: {"running": running},
    )
    context = SimpleNamespace(
        scheduler=SimpleNamespace(invariant_checker=checker),
        cache=driver.cache,
        config=driver.cache.config,
        why_stock_cache=None,
        metrics=metrics,
    )
    reporter, state = StatusReporter(metrics), {}
    for build in (Eviction, PoolGauges, Census):
        (feature := build(context)).activate(reporter)
        feature.on_idle()
    feature.update_handlers()[AUDIT_KEY].apply(AUDIT_KEY, 1)
    feature.add_to_state(state)
    return registry, state[AUDIT_KEY]


def test_the_nets_lean_is_a_gauge():
    def lru_fraction(driver):
        return observe(driver)[0].get_sample_value(
            "sglang:mla_eviction_recency_lean", LABELS
        )

    driver = new_driver(1024, page=4)
    assert lru_fraction(driver) == 0.95
    returns_among_one_offs(driver.serve, 200)
    assert lru_fraction(driver) == 0
    assert (
        lru_fraction(new_driver(64, flags=(FLAG, CONFIG_FLAG, '{"policy": "lru"}')))
        == 1
    )


def test_the_gauges_go_to_the_collectors_backend():
    registry, _ = observe(new_driver(64))
    assert registry.get_sample_value("sglang:mla_eviction_active", LABELS) == 1
    free = LABELS | {"state": "free"}
    pool_bytes = 64 * BYTES_PER_TOKEN
    assert registry.get_sample_value("sglang:mla_latent_bytes", free) == pool_bytes


def start_beams(driver):
    """Three beams, two tokens in. The second was pruned, and is not freed yet."""
    req, table = driver.request(fresh(8)), driver.rows.req_to_token
    driver.admit(req)
    driver.prefill(req)
    driver.decode(req, [0, 0, 0])
    req.beam_group = group = BeamGroup(beam_width=3, max_new_tokens=8)
    group.leader, group.prompt_len = req, 8
    members = driver.cache.kv_storage().take_rows(2)
    group.member_rows = torch.tensor(members)
    group.all_rows = torch.tensor([req.kv.req_pool_idx, *members])
    fork.alias_members_prompt_kv(table, group.member_rows, req.kv.req_pool_idx, 8)
    table[group.member_rows, 8:10] = driver.allocator.alloc(4).view(2, 2).int()
    moves = fork.remap_kv_mapping(table, group.all_rows, torch.tensor([0, 0, 2]), 8, 10)
    group.pending_orphans.append(fork.StagedOrphans(0, *moves))
    return req


@pytest.mark.breaks_cache
@pytest.mark.parametrize("leaked", [0, 1])
def test_beams_are_no_leak_and_hide_none(leaked):
    driver = new_driver(64, flags=(FLAG, "--enable-metrics"))
    req = start_beams(driver)
    driver.allocator.alloc(leaked)
    registry, audit = observe(driver, req)
    mismatch = registry.get_sample_value("sglang:mla_latent_mismatch_bytes", LABELS)
    assert mismatch == leaked * BYTES_PER_TOKEN
    assert (audit["ok"], audit["no_owner"]["count"]) == (not leaked, leaked)
