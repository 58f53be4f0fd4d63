"""The features that --mla-eviction-config turns on by default."""

import pytest

from sglang_mla_eviction.config import parse_config


def test_host_sharing_follows_the_policy():
    def mode(**keys):
        return parse_config(keys).host_sharing_mode

    assert (mode(), mode(policy="lru")) == ("socket", "off")
    assert mode(policy="lru", host_sharing="machine") == "machine"
    with pytest.raises(ValueError, match="host_sharing"):
        mode(host_sharing=True)


@pytest.mark.parametrize(
    "config, interval_s",
    [
        ({}, 9.5),
        ({"keep_alive_s": 0}, 0),
        ({"policy": "lru"}, 0),
        ({"policy": "lru", "admission": True}, 9.5),
        ({"policy": "lru", "keep_alive_s": 3}, 3),
    ],
)
def test_keep_alives_are_on_unless_the_server_only_observes(config, interval_s):
    assert parse_config(config).keep_alive_interval_s == interval_s


@pytest.mark.parametrize("seconds", [-1, "10", float("nan"), float("inf")])
def test_a_bad_interval_is_refused(seconds):
    with pytest.raises(ValueError, match="keep_alive_s"):
        parse_config({"keep_alive_s": seconds})
