"""One scrape's worth of series, in Prometheus's text format."""

import re
from collections.abc import Iterable, Mapping

from prometheus_client import CollectorRegistry, Metric, generate_latest

from gputop.collectors.prometheus.exposition import FieldGauge
from gputop.privacy.redact import printable

Labels = Mapping[str, object]
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # OpenMetrics does not allow the names of DCGM's counters
MAX_LABEL_CHARS = 128
_DCGM_COUNTER_HEADER = re.compile(rb"^(# (?:HELP|TYPE) DCGM_FI_[A-Z_]+)_total ", re.MULTILINE)


class MetricsPage:
    """Collects the series of one scrape. `common_labels` are added to every series."""

    def __init__(self, common_labels: Labels) -> None:
        self._common_labels = common_labels
        self._metrics: dict[str, Metric] = {}
        self._series_added: set[object] = set()

    def add(self, name: str, help_text: str, labels: Labels, value: float | None = 1, is_counter: bool = False) -> None:
        """Add one series, unless its value is None. A label whose value is None is left out.

        The metric is a counter if `is_counter` or if its name ends in `_total`, and otherwise a gauge.
        """
        if value is None:
            return
        label_texts = {
            label: printable(str(text))[:MAX_LABEL_CHARS]
            for label, text in {**labels, **self._common_labels}.items()
            if text is not None
        }
        if name not in self._metrics:
            kind = "counter" if is_counter or name.endswith("_total") else "gauge"
            self._metrics[name] = Metric(name.removesuffix("_total"), help_text, kind)
        series = (name, *label_texts.items())
        if series not in self._series_added:  # the same series twice would spoil the whole scrape
            self._series_added.add(series)
            self._metrics[name].add_sample(name, label_texts, round(float(value), 9))

    def add_figures(self, gauges: Iterable[FieldGauge], labels: Labels, record: object) -> None:
        """Add a series for each gauge, with the value of the record's field that it names, in the metric's unit."""
        for metric, field, help_text, unit_factor in gauges:
            value = getattr(record, field)
            if value is not None:
                self.add(metric, help_text, labels, value * unit_factor)

    def collect(self) -> Iterable[Metric]:
        """Return the metrics. This method makes the page a collector for prometheus_client."""
        return self._metrics.values()

    def as_text(self) -> bytes:
        """Return the page as the body of a response."""
        registry = CollectorRegistry()
        registry.register(self)
        # The library adds _total to a counter's name in its HELP and TYPE lines, but dcgm-exporter's names lack it.
        return _DCGM_COUNTER_HEADER.sub(rb"\1 ", generate_latest(registry))


def labels_from(fields_by_label: Mapping[str, str], record: object) -> dict[str, object]:
    """Return labels whose values are read from the record's fields."""
    return {label: getattr(record, field) for label, field in fields_by_label.items()}
