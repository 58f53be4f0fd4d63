"""The savings metrics on a private registry."""

from sglang_mla_eviction.observe.savings import SavingsMetrics
from support.harness import follow, private_metrics


def savings_reader(cache):
    """Returns a function that reads one of its series."""
    metrics, registry = private_metrics(rank=0)
    follow(cache, SavingsMetrics(cache, metrics))
    return lambda name, **labels: registry.get_sample_value(
        f"sglang:mla_{name}", {"rank": "0"} | labels
    )
