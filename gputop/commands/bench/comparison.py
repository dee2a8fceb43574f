"""Compare a run of `gputop bench` with an earlier one on the same device."""

from collections.abc import Sequence
from math import hypot, log
from typing import NamedTuple

from gputop.commands.bench.results import TESTS, BenchResult, Measurement, relative_noise

MARGIN_SDS = 3  # a run makes eleven comparisons, and none of them should be a false alarm
# Floors for what one run's rounds cannot show: the room's temperature for a GPU, and the other work of a host.
MIN_GPU_CHANGE, MIN_HOST_CHANGE = 0.04, 0.15
MIN_REPEATS, MAX_REPEATS = 3, 10  # earlier runs with the same set-up, for the noise between runs
MAX_DURATION_RATIO = 1.5  # between sustained tests that are compared: a longer load ends hotter

SetupChanges = dict[str, tuple[str | float, str | float]]  # by name: the value before, and now


class SpeedChange(NamedTuple):
    """How one test's speed has changed since the earlier run."""

    before: float  # the earlier value, in the test's unit
    gain: float  # in speed: 0.1 is a tenth faster
    margin: float  # the gain that noise could explain

    @property
    def is_real(self) -> bool:
        """Whether the speed changed by a larger factor than noise explains, in either direction."""
        return abs(log(1 + self.gain)) > log(1 + self.margin)


class Comparison(NamedTuple):
    """The differences from an earlier run."""

    baseline: BenchResult
    setup: SetupChanges
    tests: dict[str, SpeedChange]


def _are_comparable(a: Measurement, b: Measurement) -> bool:
    """Return whether two measurements of one test have the same size and, for the sustained test, a similar length."""
    are_similarly_long = max(a.seconds, b.seconds) <= MAX_DURATION_RATIO * min(a.seconds, b.seconds)
    return a.size == b.size and (are_similarly_long or a.test != "sustained")


def _comparable_tests(run: BenchResult, other: BenchResult) -> list[str]:
    """Return the tests that both runs measured in a comparable way."""
    ours, theirs = run.measured, other.measured
    return [test for test in ours if test in theirs and _are_comparable(ours[test], theirs[test])]


def _setup_changes(before: BenchResult, now: BenchResult) -> SetupChanges:
    """Return the parts of the set-up that are known in both runs, and differ."""
    pairs = ((name, before.setup.get(name), value) for name, value in now.setup.items())
    return {name: (old, new) for name, old, new in pairs if old is not None and new is not None and old != new}


def _speed_change(test: str, run: BenchResult, baseline: BenchResult, repeats: Sequence[BenchResult]) -> SpeedChange:
    """Compare one test with the baseline run. The margin is the change that noise could explain.

    `repeats` are earlier runs with the baseline's set-up, which show the noise between runs.
    """
    now, before = run.measured[test], baseline.measured[test]
    repeated_values = [other.measured[test].value for other in repeats if test in _comparable_tests(run, other)]
    run_to_run_noise = relative_noise(repeated_values) if len(repeated_values) >= MIN_REPEATS else 0
    noise = hypot(max(now.noise, run_to_run_noise), max(before.noise, run_to_run_noise))
    is_latency = TESTS[test].unit == "ms"
    depends_on_host = run.on_cpu or is_latency or test.startswith("transfer")
    margin = max(MARGIN_SDS * noise, MIN_HOST_CHANGE if depends_on_host else MIN_GPU_CHANGE)
    speed_ratio = before.value / now.value if is_latency else now.value / before.value
    return SpeedChange(before.value, speed_ratio - 1, margin)


def compare(run: BenchResult, earlier: Sequence[BenchResult]) -> Comparison | None:
    """Compare a run with the latest of the earlier runs that have the most tests in common with it.

    `earlier` is oldest first. Runs on a shared GPU are never compared. Return None if there is nothing to compare.
    """
    usable = [other for other in earlier if other.device_id == run.device_id and not other.shared]
    if run.shared or not usable:
        return None
    baseline = max(reversed(usable), key=lambda other: len(_comparable_tests(run, other)))
    repeats = [other for other in usable if not _setup_changes(other, baseline)][-MAX_REPEATS:]
    changes = {test: _speed_change(test, run, baseline, repeats) for test in _comparable_tests(run, baseline)}
    return Comparison(baseline, _setup_changes(baseline, run), changes) if changes else None
