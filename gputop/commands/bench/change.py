"""A run against the last one that it can be compared with."""

from collections.abc import Sequence
from math import hypot, log
from typing import NamedTuple

from gputop.commands.bench.results import TESTS, BenchResult, Measurement, scatter

DEVIATIONS = 3  # a run makes eleven comparisons, and none of them should cry wolf
# What rounds of one run cannot show: the room's temperature for a GPU, and the other work of a host.
LEAST_CHANGE, LEAST_HOST_CHANGE = 0.04, 0.15
LEAST_REPEATS, REPEATS_USED = 3, 10
ALIKE_LOADS = 1.5  # a longer load ends hotter


class Change(NamedTuple):
    before: float
    gain: float  # in speed: 0.1 is a tenth faster
    margin: float

    @property
    def is_real(self) -> bool:
        return abs(log(1 + self.gain)) > log(1 + self.margin)


class Comparison(NamedTuple):
    last: BenchResult
    setup: dict[str, tuple[str | float, str | float]]  # what differs: before, and now
    tests: dict[str, Change]


def _in_common(run: BenchResult, other: BenchResult) -> list[str]:
    def alike(a: Measurement, b: Measurement) -> bool:
        as_long = max(a.seconds, b.seconds) <= ALIKE_LOADS * min(a.seconds, b.seconds)
        return a.size == b.size and (as_long or a.test != "sustained")

    theirs = other.measured
    return [test for test, each in run.measured.items() if test in theirs and alike(each, theirs[test])]


def _differences(before: BenchResult, now: BenchResult) -> dict[str, tuple[str | float, str | float]]:
    pairs = ((name, before.setup.get(name), value) for name, value in now.setup.items())
    return {name: (old, new) for name, old, new in pairs if old is not None and new is not None and old != new}


def compare(run: BenchResult, earlier: Sequence[BenchResult]) -> Comparison | None:
    """With the latest of those, oldest first, that have the most tests in common with it."""
    usable = [other for other in earlier if other.key == run.key and not (other.shared or run.shared)]
    last = max(reversed(usable), key=lambda other: len(_in_common(run, other)), default=None)
    if last is None or not (tests := _in_common(run, last)):
        return None
    repeats = [other for other in usable if not _differences(other, last)][-REPEATS_USED:]
    changes = {}
    for test in tests:
        now, before, is_latency = run.measured[test], last.measured[test], TESTS[test].unit == "ms"
        values = [other.measured[test].value for other in repeats if test in _in_common(run, other)]
        between = scatter(values) if len(values) >= LEAST_REPEATS else 0
        noise = hypot(max(now.noise, between), max(before.noise, between))
        by_host = run.on_cpu or is_latency or test.startswith("transfer")
        ratio = before.value / now.value if is_latency else now.value / before.value
        changes[test] = Change(
            before.value, ratio - 1, max(DEVIATIONS * noise, LEAST_HOST_CHANGE if by_host else LEAST_CHANGE)
        )
    return Comparison(last, _differences(last, run), changes)
