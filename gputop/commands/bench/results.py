"""The tests, and what a run of them gave."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Literal, NamedTuple

Outcome = Literal["ok", "skipped", "failed", "wrong", "crashed", "hung"]
Verdict = Literal["healthy", "unjudged", "slow", "faulty"]


class Test(NamedTuple):
    label: str
    unit: str  # tflops, gbs or ms
    weight: int = 1  # its share of the time


TESTS = {
    **{f"matmul-{name}": Test(f"Matmul {name}", "tflops") for name in ("fp32", "tf32", "fp16", "bf16", "fp8")},
    "memory": Test("Memory copy", "gbs"),
    "transfer-in": Test("Host to GPU", "gbs"),
    "transfer-out": Test("GPU to host", "gbs"),
    "encoder-1": Test("Encoder, batch 1", "ms"),
    "encoder-8": Test("Encoder, batch 8", "ms"),
    "sustained": Test("Sustained matmul", "tflops", 15),
}
WHOLE_WEIGHT = sum(test.weight for test in TESTS.values())
LONGEST_SHORT_TEST_S = 5  # the rest of a long run goes to the sustained load
END_SHARE = 0.2  # of the sustained load: its beginning, and its end
MAD_TO_SD, RANGE_TO_SD, FEW_ROUNDS = 1.4826, 0.5, 6  # the median deviation of a few values is too often near zero


def share_out(tests: Sequence[str], duration_s: float) -> dict[str, float]:
    """The seconds for each test."""
    each_s = duration_s / sum(TESTS[test].weight for test in tests)
    if "sustained" not in tests:
        return dict.fromkeys(tests, each_s)
    each_s = min(each_s, LONGEST_SHORT_TEST_S)
    return dict.fromkeys(tests, each_s) | {"sustained": duration_s - each_s * (len(tests) - 1)}


def scatter(values: Sequence[float]) -> float:
    """A standard deviation that one stall does not move, as a share of the median."""
    middle = median(values)
    if len(values) < FEW_ROUNDS:
        return RANGE_TO_SD * (max(values) - min(values)) / middle
    return MAD_TO_SD * median(abs(value - middle) for value in values) / middle


class Measurement(NamedTuple):
    test: str
    outcome: Outcome
    seconds: float = 0  # that it was given
    values: tuple[float, ...] = ()  # one a round
    size: str | None = None  # only equal sizes are compared
    detail: str | None = None  # why there are no values

    @property
    def label(self) -> str:
        return TESTS[self.test].label

    @property
    def value(self) -> float:
        return median(self.values)

    @property
    def noise(self) -> float:
        return scatter(self.values)

    @property
    def precision(self) -> str:
        return (self.size or "").partition(",")[0]

    @property
    def ends(self) -> tuple[float, float]:
        """Its value at first, and at last."""
        rounds = max(round(END_SHARE * len(self.values)), 1)
        return median(self.values[:rounds]), median(self.values[-rounds:])


class BenchResult(NamedTuple):
    time_s: float
    utc_offset_s: int
    key: str  # the UUID of the GPU or of its MIG instance, or the host's name for a CPU
    name: str
    setup: Mapping[str, str | float | None]  # what may differ at the next run: versions, the power limit, the link
    measurements: tuple[Measurement, ...]
    shared: bool = False  # another job had the GPU too

    @property
    def on_cpu(self) -> bool:
        return self.key.startswith("cpu-")

    @property
    def measured(self) -> dict[str, Measurement]:
        return {each.test: each for each in self.measurements if each.values}
