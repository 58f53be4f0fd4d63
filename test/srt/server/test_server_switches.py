"""The rules of /set_internal_state, on a server with one rank."""

import pytest
from support import load

pytestmark = pytest.mark.slow


def test_only_a_1_runs_the_audit(server):
    (result,) = load.audit(server)
    assert load.update(server, audit=0)
    assert not load.update(server, audit=2)
    assert load.states(server)[0]["mla_eviction_audit"] == result


@pytest.mark.parametrize("key", ["all", "placement"])
def test_a_switch_that_a_controller_would_see_needs_an_update_of_its_own(server, key):
    assert not load.update(server, **{key: 0}, learned=0)
    assert load.is_active(server) and load.is_active(server, "admission")
    assert f"mla_eviction_{key} needs an update with no other key." in server.log
