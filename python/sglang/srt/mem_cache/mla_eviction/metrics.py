"""Creates our Prometheus series, with the same labels and backend as SGLang's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prometheus_client import Counter, Gauge, Histogram

    from sglang.srt.observability.metrics_collector import SchedulerMetricsCollector


class Metrics:
    """Each name gets the prefix `sglang:mla_`. `gauges` and `counters` return a series
    for each combination of the extra labels' values, keyed by the tuple of values."""

    def __init__(
        self,
        labels: Mapping[str, object],
        gauge: type[Gauge] | None = None,
        counter: type[Counter] | None = None,
        histogram: type[Histogram] | None = None,
    ):
        """All series carry `labels`. The classes default to prometheus_client's."""
        # Imported late: the client reads its multiprocess directory on first import.
        import prometheus_client

        self._labels = labels
        self._gauge = gauge or prometheus_client.Gauge
        self._counter = counter or prometheus_client.Counter
        self._histogram = histogram or prometheus_client.Histogram

    @staticmethod
    def of_scheduler(collector: SchedulerMetricsCollector) -> Metrics:
        # Under Ray, the collector uses Ray's metric classes.
        classes = collector._gauge_cls, collector._counter_cls, collector._histogram_cls
        return Metrics(collector.labels, *classes)

    def gauge(self, name: str, text: str) -> Gauge:
        return self.gauges(name, text)[()]

    def counter(self, name: str, text: str) -> Counter:
        return self.counters(name, text)[()]

    def histogram(self, name: str, text: str, buckets: Sequence[float]) -> Histogram:
        return self._family(self._histogram, name, text, {}, buckets=buckets)[()]

    def gauges(
        self, name: str, text: str, **labels: Sequence[str]
    ) -> dict[tuple[str, ...], Gauge]:
        mode = "mostrecent"
        return self._family(self._gauge, name, text, labels, multiprocess_mode=mode)

    def open_gauges(self, name: str, text: str, *labels: str) -> Callable[..., Gauge]:
        """Returns a function that gives the series for any values of `labels`."""
        name, names = f"sglang:mla_{name}", [*self._labels, *labels]
        family = self._gauge(name, text, names, multiprocess_mode="mostrecent")
        return lambda **values: family.labels(**self._labels, **values)

    def counters(
        self, name: str, text: str, **labels: Sequence[str]
    ) -> dict[tuple[str, ...], Counter]:
        return self._family(self._counter, f"{name}_total", text, labels)

    def _family(
        self,
        kind: Callable,
        name: str,
        text: str,
        labels: dict[str, Sequence[str]],
        **options: object,
    ) -> dict:
        names = [*self._labels, *labels]
        family = kind(f"sglang:mla_{name}", text, names, **options)
        return {
            key: family.labels(**self._labels, **dict(zip(labels, key, strict=True)))
            for key in itertools.product(*labels.values())
        }
