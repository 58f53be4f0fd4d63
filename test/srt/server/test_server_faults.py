"""The shared server is broken, part by part.

That cannot be undone, so the steps are one test.
"""

import math

import pytest
from support import load
from support.load import eventually, total

pytestmark = pytest.mark.slow


@pytest.mark.falls_back("census", "eviction", "pool_gauges")
def test_faults_stay_local(server, stock_run):
    server.generate(load.PROMPTS[0], 1)
    check_a_census_fault_turns_off_the_census_alone(server)
    check_a_policy_bug_falls_back_to_stock_and_shows(server, stock_run)
    check_a_metrics_fault_leaves_the_server_running(server, stock_run)


def check_a_census_fault_turns_off_the_census_alone(server):
    def evictable_bytes():
        return total(server, "sglang:mla_latent_bytes", state="evictable")

    load.inject(server, "break_census")
    eventually(lambda: math.isnan(total(server, "sglang:mla_latent_mismatch_bytes")))
    assert evictable_bytes()
    load.flush(server)
    eventually(lambda: not evictable_bytes())
    assert server.log.count("census hit a bug") == 1
    assert total(server, "sglang:mla_eviction_active") == 1


def check_a_policy_bug_falls_back_to_stock_and_shows(server, stock_run):
    load.inject(server, "break_policy")
    assert load.send(server)[0] == stock_run.outputs
    assert server.log.count("eviction hit a bug") == 1
    eventually(lambda: total(server, "sglang:mla_eviction_active") == 0)


def check_a_metrics_fault_leaves_the_server_running(server, stock_run):
    load.inject(server, "break_metrics")
    eventually(lambda: "pool_gauges hit a bug" in server.log)
    assert load.send(server, prompts=load.PROMPTS[:4])[0] == stock_run.outputs[:4]
