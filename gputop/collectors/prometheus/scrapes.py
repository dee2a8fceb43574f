"""Fetch a period, and sort its series back into scrapes.

No query here is a plain selector, for which Prometheus would repeat a series' last value for five minutes.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gputop.collectors.logs.cells import Row, value_or_none
from gputop.collectors.logs.dcgm import BY_METRIC, ENGINE_ACTIVE, metrics_of
from gputop.collectors.logs.dcgm_rows import Cell, facts_of
from gputop.collectors.logs.sweeps import MAX_GPUS
from gputop.collectors.prometheus import exposition
from gputop.collectors.prometheus.api import Api, Series, window
from gputop.collectors.prometheus.labels import Labels, Target, Workload, target_of, workload_of
from gputop.collectors.prometheus.selector import Matcher, select

UTILS = metrics_of("util_pct")
COLUMNS = BY_METRIC | {f"DCGM_FI_PROF_GR_ENGINE_{name}": ENGINE_ACTIVE for name in ("ACTIVE", "UTIL_RATIO")}
METRICS = (*COLUMNS, *exposition.READ_BACK)
SAMPLES_PER_STEP = 10  # of utilization, which take the place of the driver's own and show its gaps
EDGE_S = 0.001  # before Prometheus 3, a window includes both its ends
_RANKS = {metric: rank for rank, metric in enumerate(METRICS)}
# What stands for a whole step. Anything else is a state or a counter, of which the last value does.
_OVER_STEP = {
    **{metric: "avg" for metric in COLUMNS if "_PROF_" in metric},
    **dict.fromkeys(metrics_of("power_w", "memory_bus_pct"), "avg"),
    **dict.fromkeys(metrics_of("memory_used_bytes"), "max"),  # whether a job fits a smaller GPU turns on its peak
    **dict.fromkeys(metrics_of("memory_free_bytes"), "min"),
}

Place = tuple[int, int | None]  # a GPU, and a MIG instance of it


@dataclass
class Scrape:
    """All that one exporter gave at one time."""

    target: Target
    time_s: float
    cells: list[Cell] = field(default_factory=list)
    served: list[tuple[str, Labels, str]] = field(default_factory=list)  # gputop's own series
    workloads: dict[tuple[Workload, Place], None] = field(default_factory=dict)
    util_samples: dict[int, tuple[int, ...]] = field(default_factory=dict)


def as_scraped(api: Api, matchers: Sequence[Matcher], after_s: float, until_s: float) -> list[Scrape]:
    """Every sample, at its own time."""
    return _scrapes(api.at(select(METRICS, matchers) + window(until_s - after_s + EDGE_S), until_s), {})


def in_steps(api: Api, matchers: Sequence[Matcher], after_s: float, until_s: float, step_s: float) -> list[Scrape]:
    """One at the end of each step in which there was a sample."""

    def over(function: str, metrics: Iterable[str], each_s: float = step_s) -> list[Series]:
        query = f"{function}_over_time({select(metrics, matchers)}{window(each_s - EDGE_S)})"
        return api.stepped(query, after_s + each_s, until_s, each_s)

    found = over("last", (metric for metric in METRICS if metric not in _OVER_STEP))  # only this keeps the names
    for metric, function in _OVER_STEP.items():
        found += (Series(labels | {"__name__": metric}, points) for labels, points in over(function, [metric]))
    # For each GPU and step, the utilization under each label set, and when that was last seen.
    loads: dict[tuple[Target, int, float], dict[Workload | None, tuple[float, list[int]]]] = defaultdict(dict)
    for labels, points in over("last", UTILS, step_s / SAMPLES_PER_STEP):
        target, index, workload = target_of(labels), _facts(labels).get("index"), workload_of(labels)
        steps: dict[float, tuple[float, list[int]]] = {}
        for time_s, text in points if index is not None else ():
            if (util_pct := value_or_none(COLUMNS[labels["__name__"]], text)) is not None:
                end_s = math.ceil(round(time_s / step_s, 6)) * step_s
                steps[end_s] = time_s, [*steps.get(end_s, (0, []))[1], round(util_pct)]
        for end_s, load in steps.items():
            loads[target, index or 0, end_s][workload] = load
    present = {key: _at_the_end(each) for key, each in loads.items()}
    scrapes = _scrapes(found, present)
    for scrape in scrapes:
        for index in {facts["index"] for metric, _, facts, _ in scrape.cells if metric in UTILS}:
            by_workload = present.get((scrape.target, index, scrape.time_s), {})
            scrape.util_samples[index] = tuple(by_workload.get(None) or next(iter(by_workload.values()), ()))
    return scrapes


def _at_the_end(loads: Mapping[Workload | None, tuple[float, list[int]]]) -> dict[Workload | None, list[int]]:
    """A step in which a GPU changed hands is the newcomer's. Otherwise the two would seem to share it."""
    end_s = max(time_s for time_s, _ in loads.values())
    return {workload: samples for workload, (time_s, samples) in loads.items() if time_s == end_s}


def _facts(labels: Labels) -> Row:
    """Nothing, for the series of a switch, a link or a CPU."""
    facts = facts_of(labels.items())
    return facts if facts.get("index") is not None and facts["index"] < MAX_GPUS and "nvlink" not in labels else {}


def _scrapes(
    found: Iterable[Series], present: Mapping[tuple[Target, int, float], Mapping[Workload | None, object]]
) -> list[Scrape]:
    by_target: dict[Target, dict[float, Scrape]] = defaultdict(dict)
    meanings: dict[object, tuple[Target, Row, Workload | None]] = {}  # a GPU's metrics all have the same labels
    known = []
    for labels, points in (series for series in found if series.labels.get("__name__") in _RANKS):
        metric = labels.pop("__name__")
        if (key := tuple(labels.items())) not in meanings:
            meanings[key] = target_of(labels), _facts(labels), workload_of(labels)
        known.append((metric, labels, points, meanings[key]))
    # The first value stands. Where pods share a GPU and each has a series, the one with no pod is of the whole GPU.
    known.sort(key=lambda each: (each[3][2] is not None, _RANKS[each[0]]))
    for metric, labels, points, (target, facts, workload) in known:
        column = COLUMNS.get(metric)
        scrapes, held = by_target[target], workload and (workload, (facts.get("index", 0), facts.get("gpu_instance")))
        for time_s, text in points if facts or not column else ():
            scrape = scrapes.get(time_s) or scrapes.setdefault(time_s, Scrape(target, time_s))
            if not column:
                scrape.served.append((metric, labels, text))
            elif not present or workload in present.get((target, facts["index"], time_s), (workload,)):
                scrape.cells.append((metric, column, facts, text))
                if held:
                    scrape.workloads[held] = None
    return sorted(
        (each for scrapes in by_target.values() for each in scrapes.values()),
        key=lambda each: (each.time_s, each.target),
    )
