"""Fetch a period's series, and sort their points back into the scrapes that they came from.

No query here is a plain selector, for which Prometheus would repeat a series' last value for five minutes.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gputop.collectors.logs.cells import Row, value_or_none
from gputop.collectors.logs.dcgm import DCGM_COLUMNS, metrics_of
from gputop.collectors.logs.dcgm_rows import Cell, facts_of
from gputop.collectors.logs.records import MAX_GPUS
from gputop.collectors.prometheus import exposition
from gputop.collectors.prometheus.api import PrometheusApi, Series, promql_range
from gputop.collectors.prometheus.labels import Labels, Target, Workload, target_of, workload_of
from gputop.collectors.prometheus.selector import Matcher, promql_selector

UTIL_METRICS = metrics_of("util_pct")
METRICS = (*DCGM_COLUMNS, *exposition.READ_BACK)  # where two give the same field, the earlier is preferred
UTIL_SAMPLES_PER_STEP = 10  # these take the place of the driver's own samples, and show gaps within a step
RANGE_EDGE_S = 0.001  # before Prometheus 3, a range includes both its ends
_METRIC_ORDER = {metric: position for position, metric in enumerate(METRICS)}
# How a metric is summed up over a step. Any other metric is a state or a counter, for which the last value will do.
_STEP_FUNCTIONS = {
    **{metric: "avg" for metric in DCGM_COLUMNS if "_PROF_" in metric},
    **dict.fromkeys(metrics_of("power_w", "memory_bus_pct"), "avg"),
    **dict.fromkeys(metrics_of("memory_used_bytes"), "max"),  # whether a job fits a smaller GPU turns on its peak
    **dict.fromkeys(metrics_of("memory_free_bytes"), "min"),
}

GpuStep = tuple[Target, int, float]  # a target, the index of one of its GPUs, and the time at which a step ends
# For each GPU and step, the utilization samples of each workload that is on it at the end. None is the whole GPU.
StepUtilization = dict[GpuStep, dict[Workload | None, list[int]]]


class GpuOrMig(NamedTuple):
    """A whole GPU, or one MIG instance of it."""

    gpu: int
    mig_instance: int | None


@dataclass
class Scrape:
    """All that one exporter gave at one time."""

    target: Target
    time_s: float
    cells: list[Cell] = field(default_factory=list)  # the values of DCGM's metrics
    gputop_series: list[tuple[str, Labels, str]] = field(default_factory=list)  # a metric, its labels and its value
    workloads: dict[tuple[Workload, GpuOrMig], None] = field(default_factory=dict)  # used as an ordered set
    util_samples: dict[int, tuple[int, ...]] = field(default_factory=dict)  # by GPU; only when read in steps


class _ParsedSeries(NamedTuple):
    """A series, with what its labels say."""

    metric: str
    series: Series
    target: Target
    gpu_facts: Row  # empty if the series is not about a GPU
    workload: Workload | None


def fetch_scrapes(api: PrometheusApi, matchers: Sequence[Matcher], after_s: float, until_s: float) -> list[Scrape]:
    """Return every scrape between two times, in order of time."""
    query = promql_selector(METRICS, matchers) + promql_range(until_s - after_s + RANGE_EDGE_S)
    return _group_into_scrapes(api.query(query, until_s), {})


def fetch_steps(
    api: PrometheusApi, matchers: Sequence[Matcher], after_s: float, until_s: float, step_s: float
) -> list[Scrape]:
    """Return one Scrape for each exporter and each step of `step_s` seconds that has samples.

    Each summarizes its step, with the mean, peak or last value of each metric, and has the time at which the step ends.
    """

    def query_over_time(function: str, metrics: Iterable[str], window_s: float) -> list[Series]:
        """Return the result of <function>_over_time for each window in the period."""
        query = f"{function}_over_time({promql_selector(metrics, matchers)}{promql_range(window_s - RANGE_EDGE_S)})"
        return api.query_range(query, after_s + window_s, until_s, window_s)

    all_series = query_over_time("last", (metric for metric in METRICS if metric not in _STEP_FUNCTIONS), step_s)
    for metric, function in _STEP_FUNCTIONS.items():  # one query each, because only last_over_time keeps the name
        for labels, points in query_over_time(function, [metric], step_s):
            all_series.append(Series(labels | {"__name__": metric}, points))
    utilization = _utilization_by_step(query_over_time("last", UTIL_METRICS, step_s / UTIL_SAMPLES_PER_STEP), step_s)
    scrapes = _group_into_scrapes(all_series, utilization)
    for scrape in scrapes:
        _add_util_samples(scrape, utilization)
    return scrapes


def _utilization_by_step(util_series: Iterable[Series], step_s: float) -> StepUtilization:
    """Group finely spaced utilization series by GPU and time step, and then by the pod or Slurm job on the GPU.

    Only those that are still on the GPU at the end of a step are kept in it. Otherwise one that left and one that came
    during the step would seem to share the GPU.
    """
    points_by_step: dict[GpuStep, dict[Workload | None, dict[float, int]]] = defaultdict(dict)
    for series in util_series:
        if gpu_facts := _gpu_facts(series.labels):
            target, workload = target_of(series.labels), workload_of(series.labels)
            for end_s, points in _split_into_steps(series, step_s).items():
                points_by_step[target, gpu_facts["index"], end_s][workload] = points
    utilization = {}
    for gpu_step, points_by_workload in points_by_step.items():
        last_time_s = max(max(points) for points in points_by_workload.values())
        utilization[gpu_step] = {
            workload: list(points.values()) for workload, points in points_by_workload.items() if last_time_s in points
        }
    return utilization


def _split_into_steps(util_series: Series, step_s: float) -> dict[float, dict[float, int]]:
    """Return a series' valid percentages by the end time of their step, and then by their own time."""
    column = DCGM_COLUMNS[util_series.labels["__name__"]]
    steps: dict[float, dict[float, int]] = defaultdict(dict)
    for time_s, text in util_series.points:
        if (util_pct := value_or_none(column, text)) is not None:
            end_s = math.ceil(round(time_s / step_s, 6)) * step_s  # rounded, so that float error adds no step
            steps[end_s][time_s] = round(util_pct)
    return steps


def _add_util_samples(scrape: Scrape, utilization: StepUtilization) -> None:
    """Fill in each GPU's `util_samples` in the scrape that summarizes one time step.

    They are the whole GPU's, which have the key None, or else those of the first pod or Slurm job on it.
    """
    for index in {facts["index"] for metric, _, facts, _ in scrape.cells if metric in UTIL_METRICS}:
        by_workload = utilization.get((scrape.target, index, scrape.time_s), {})
        scrape.util_samples[index] = tuple(by_workload.get(None) or next(iter(by_workload.values()), ()))


def _gpu_facts(labels: Labels) -> Row:
    """Return what labels say about a GPU, such as its index and UUID, or nothing for a switch, a link or a CPU."""
    facts = facts_of(labels.items())
    is_gpu = facts.get("index") is not None and facts["index"] < MAX_GPUS and "nvlink" not in labels
    return facts if is_gpu else {}


def _parse_labels(all_series: Iterable[Series]) -> list[_ParsedSeries]:
    """Parse the labels of each series of a known metric, and return those series in order of preference.

    The order matters because the first value for a field is the one that is used. Where pods share a GPU and each has a
    series, the series with no pod is of the whole GPU, so it comes first.
    """
    cache: dict[object, tuple[Target, Row, Workload | None]] = {}  # all of a GPU's metrics have the same labels
    parsed = []
    for series in all_series:
        labels = series.labels
        if labels.get("__name__") not in _METRIC_ORDER:
            continue
        metric = labels.pop("__name__")
        key = tuple(labels.items())
        if key not in cache:
            cache[key] = target_of(labels), _gpu_facts(labels), workload_of(labels)
        parsed.append(_ParsedSeries(metric, series, *cache[key]))
    return sorted(parsed, key=lambda item: (item.workload is not None, _METRIC_ORDER[item.metric]))


def _group_into_scrapes(all_series: Iterable[Series], utilization: StepUtilization) -> list[Scrape]:
    """Group the points of the series by exporter and time, and return the scrapes in order of time.

    `utilization` is empty unless the points summarize time steps. It then has the pods or Slurm jobs that are on each
    GPU at the end of each step, and the points of one that had left by then are dropped.
    """
    by_target: dict[Target, dict[float, Scrape]] = defaultdict(dict)
    for metric, series, target, gpu_facts, workload in _parse_labels(all_series):
        dcgm_column, by_time = DCGM_COLUMNS.get(metric), by_target[target]
        if dcgm_column and not gpu_facts:
            continue
        placement = (workload, GpuOrMig(gpu_facts.get("index", 0), gpu_facts.get("gpu_instance"))) if workload else None
        for time_s, text in series.points:
            scrape = by_time.get(time_s) or by_time.setdefault(time_s, Scrape(target, time_s))
            if not dcgm_column:
                scrape.gputop_series.append((metric, series.labels, text))
            elif not utilization or not _had_left(workload, utilization.get((target, gpu_facts["index"], time_s))):
                scrape.cells.append((metric, dcgm_column, gpu_facts, text))
                if placement:
                    scrape.workloads[placement] = None
    scrapes = [scrape for by_time in by_target.values() for scrape in by_time.values()]
    return sorted(scrapes, key=lambda scrape: (scrape.time_s, scrape.target))


def _had_left(workload: Workload | None, present_at_end: Mapping[Workload | None, object] | None) -> bool:
    """Return whether the workloads on a GPU at the end of a step are known, and this one is not among them."""
    return present_at_end is not None and workload not in present_at_end
