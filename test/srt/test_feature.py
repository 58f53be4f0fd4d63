"""The lifecycle that features share, as the log, /server_info and /metrics show it."""

import logging
from types import SimpleNamespace

import msgspec
import pytest
from support.harness import new_driver, private_metrics
from support.inputs import fresh

from sglang.srt.managers.scheduler_components.internal_state import UpdateRejected
from sglang_mla_eviction.config import parse_config
from sglang_mla_eviction.features.base import Feature
from sglang_mla_eviction.features.observe import Recording
from sglang_mla_eviction.features.reporter import StatusReporter


class Example(Feature):
    name, switch_key, state_key = "example", "mla_eviction_example", "example"
    forever = for_now = by_default = None

    def __init__(self, is_wanted, setting=True):
        super().__init__(is_wanted, setting)
        self.calls = []

    def obstacle(self):
        return self.forever

    def temporary_obstacle(self):
        return self.for_now

    def default_obstacle(self):
        return self.by_default

    def start(self):
        self.calls.append("start")

    def stop(self):
        self.calls.append("stop")


def activated(feature):
    """Returns a function that gives its status, its reason, and the gauges at 1."""
    metrics, registry = private_metrics(rank=0)
    feature.activate(StatusReporter(metrics))

    def shown():
        feature.add_to_state(state := {})
        entry = state["mla_eviction"]["features"][feature.name]
        samples = (sample for family in registry.collect() for sample in family.samples)
        ones = [s.labels.get("reason", s.name) for s in samples if s.value]
        return entry["status"], entry["reason"], ones

    return shown


def switch(feature, value):
    handler = feature.update_handlers()[feature.switch_key]
    handler.validate(feature.switch_key, value)
    handler.apply(feature.switch_key, value)


ON, OFF = ("on", None, ["sglang:mla_example_active"]), ("off", None, [])


def test_it_starts_and_stops_once_for_each_change():
    shown = activated(feature := Example(is_wanted=False))
    assert shown() == OFF
    for value, expected in ((1, ON), (1, ON), (0, OFF), (0, OFF)):
        switch(feature, value)
        assert shown() == expected
    assert feature.calls == ["start", "stop"]
    with pytest.raises(UpdateRejected, match="must be 0 or 1"):
        switch(feature, 2)


def test_it_stands_aside_with_its_reason_until_that_is_gone(caplog):
    caplog.set_level(logging.INFO, "sglang_mla_eviction")
    shown = activated(feature := Example(is_wanted=True))
    feature.for_now = "it rains"
    feature.refresh()
    switch(feature, 1)
    assert shown() == ("standing_aside", "it rains", ["it rains"])
    assert caplog.text.count("example stands aside: it rains.") == 1
    feature.for_now = None
    feature.refresh()
    assert shown() == ON and feature.calls == ["start", "stop", "start"]


def test_a_lasting_obstacle_refuses_the_switch():
    feature = Example(is_wanted=True)
    feature.forever = "there is one rank"
    assert activated(feature)()[:2] == ("standing_aside", "there is one rank")
    with pytest.raises(UpdateRejected, match="there is one rank"):
        switch(feature, 1)
    assert feature.calls == []


def test_a_default_stands_aside_where_its_own_key_or_switch_would_run():
    default, explicit = Example(True, setting=None), Example(True)
    default.by_default = explicit.by_default = "it cannot help"
    shown, aside = activated(default), ("standing_aside", "it cannot help")
    assert shown()[:2] == aside and activated(explicit)() == ON
    switch(default, 1)
    assert shown() == ON
    default.switch_with_all(True)
    assert shown()[:2] == aside


@pytest.mark.parametrize("setting, after", [(None, ON), (True, ON), (False, OFF)])
def test_the_switch_for_all_keeps_to_the_config(setting, after):
    shown = activated(feature := Example(is_wanted=False, setting=setting))
    feature.switch_with_all(True)
    assert shown() == after
    switch(feature, 1)
    feature.switch_with_all(False)
    assert shown() == OFF


@pytest.mark.parametrize(
    "keys, admission, placement",
    [
        ({}, True, True),
        ({"placement": False}, True, False),
        ({"policy": "lru"}, False, False),
        ({"policy": "lru", "admission": True}, True, False),
    ],
)
def test_all_is_wanted_by_default_unless_it_only_observes(keys, admission, placement):
    config = parse_config(keys)
    assert config.wants(config.admission) == admission
    assert config.wants(config.placement) == placement


@pytest.mark.falls_back("example")
def test_a_bug_stops_it_until_the_next_switch():
    shown = activated(feature := Example(is_wanted=True))
    with pytest.raises(MemoryError), feature.catching_bugs():
        raise MemoryError
    assert shown() == ON
    with feature.catching_bugs():
        raise KeyError("injected")
    feature.refresh()
    assert shown() == (
        "failed",
        "a bug has stopped it",
        ["sglang:mla_example_fallback"],
    )
    switch(feature, 1)
    assert shown() == ON


def test_a_recording_that_has_stopped_says_why(tmp_path):
    driver = new_driver(256, page=4)
    config = msgspec.structs.replace(driver.cache.config, record_dir=str(tmp_path))
    context = SimpleNamespace(
        cache=driver.cache, config=config, why_stock_cache=None, is_first_rank=True
    )
    shown = activated(recording := Recording(context))
    assert shown()[0] == "on"
    next(tmp_path.iterdir()).unlink()
    for _ in range(2):
        driver.serve(fresh(8))
        recording._recorder.wait()
    assert shown()[:2] == ("standing_aside", "the file has been removed")
