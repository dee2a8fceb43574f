"""The tests of `gputop bench`, and the records of what a run of them measured."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from gputop import units

Outcome = Literal["ok", "skipped", "failed", "wrong", "crashed", "hung"]
Verdict = Literal["healthy", "unjudged", "slow", "faulty"]


class BenchTest(NamedTuple):
    """How one test is shown and scheduled. Its code is in pytorch/bench/workloads.py."""

    label: str
    unit: Literal["tflops", "gbs", "ms"]
    weight: int = 1  # its share of the time
    needs_gpu: bool = False


TESTS = {
    "matmul-fp32": BenchTest("Matmul fp32", "tflops"),
    "matmul-tf32": BenchTest("Matmul tf32", "tflops", needs_gpu=True),
    "matmul-fp16": BenchTest("Matmul fp16", "tflops"),
    "matmul-bf16": BenchTest("Matmul bf16", "tflops"),
    "matmul-fp8": BenchTest("Matmul fp8", "tflops", needs_gpu=True),
    "memory": BenchTest("Memory copy", "gbs"),
    "transfer-in": BenchTest("Host to GPU", "gbs", needs_gpu=True),
    "transfer-out": BenchTest("GPU to host", "gbs", needs_gpu=True),
    "encoder-1": BenchTest("Encoder, batch 1", "ms"),
    "encoder-8": BenchTest("Encoder, batch 8", "ms"),
    "sustained": BenchTest("Sustained matmul", "tflops", weight=15),
}
MAX_SHORT_TEST_S = 5  # the rest of a long run goes to the sustained test
END_SHARE = 0.2  # of the sustained test: what counts as its start, and as its end
MAD_TO_SD, RANGE_TO_SD = 1.4826, 0.5  # from the median absolute deviation, and from the range, to a standard deviation
MIN_VALUES_FOR_MAD = 6  # the median deviation of fewer is too often near zero


def plan_durations(tests: Sequence[str], duration_s: float) -> dict[str, float]:
    """Divide the duration among the tests, and return the seconds for each.

    The short tests get equal times. If the sustained test is among them, those are capped, and it gets all the rest.
    """
    short_test_s = duration_s / sum(TESTS[test].weight for test in tests)
    if "sustained" not in tests:
        return dict.fromkeys(tests, short_test_s)
    short_test_s = min(short_test_s, MAX_SHORT_TEST_S)
    return dict.fromkeys(tests, short_test_s) | {"sustained": duration_s - short_test_s * (len(tests) - 1)}


def format_value(test: str, value: float) -> str:
    """Return a test's value with its unit, such as "2,950 GB/s"."""
    unit = TESTS[test].unit
    if unit == "gbs":
        return f"{units.three_digits(value)} GB/s"
    return units.flops(value) if unit == "tflops" else units.short_time(value / 1000)


def relative_noise(values: Sequence[float]) -> float:
    """Return a robust estimate of the values' standard deviation, as a share of their median."""
    middle = median(values)
    if len(values) < MIN_VALUES_FOR_MAD:
        return RANGE_TO_SD * (max(values) - min(values)) / middle
    return MAD_TO_SD * median(abs(value - middle) for value in values) / middle


def start_and_end(values: Sequence[float]) -> tuple[float, float]:
    """Return the medians of the first fifth and of the last fifth of a series."""
    count = max(round(END_SHARE * len(values)), 1)
    return median(values[:count]), median(values[-count:])


class Measurement(NamedTuple):
    """What one test gave."""

    test: str
    outcome: Outcome
    seconds: float = 0  # that it was given
    values: tuple[float, ...] = ()  # one for each round, in the test's unit
    size: str | None = None  # such as "bf16, 8192 x 8192"; only equal sizes are compared
    detail: str | None = None  # why there are no values

    @property
    def label(self) -> str:
        return TESTS[self.test].label

    @property
    def value(self) -> float:
        return median(self.values)

    @property
    def noise(self) -> float:
        """The scatter of its rounds, as a share of its value."""
        return relative_noise(self.values)

    @property
    def precision(self) -> str:
        """The precision of a matmul test, which is the first part of its `size`."""
        return (self.size or "").partition(",")[0]


class BenchResult(NamedTuple):
    """The measurements of one run, with what is needed to compare it with another."""

    time_s: float
    utc_offset_s: int
    device_id: str  # the UUID of the GPU or of its MIG instance, or "cpu-" and the host's name
    name: str  # the device's
    setup: Mapping[str, str | float | None]  # what may differ at the next run: versions, the power limit, the link
    measurements: tuple[Measurement, ...]
    shared: bool = False  # another job used the GPU too

    @property
    def on_cpu(self) -> bool:
        return self.device_id.startswith("cpu-")

    @property
    def measured(self) -> dict[str, Measurement]:
        """The measurements that have values, by test."""
        return {measurement.test: measurement for measurement in self.measurements if measurement.values}

    @property
    def failed(self) -> list[Measurement]:
        """The tests that could not be run, for a reason that is not known to be the device's fault."""
        return [measurement for measurement in self.measurements if measurement.outcome == "failed"]


class SavedRun(NamedTuple):
    """An earlier run, as read from its file."""

    run: BenchResult
    verdict: str
    path: Path
