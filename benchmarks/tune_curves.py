"""Simulated jobs for the search of `gputop tune`. Their curves are not those of the search's own model."""

import random
from collections.abc import Callable, Iterable
from itertools import product
from math import ceil, exp, log2, sin
from typing import NamedTuple

from gputop.commands.tune.search import next_setting, recommend
from gputop.commands.tune.space import Choices, SearchSpace, Setting, round_batches
from gputop.commands.tune.trial import MemoryBudget, Trial
from gputop.estimate.ranges import Estimate
from gputop.units import GIB

SHAPES = ("saturating", "plateau", "falling", "stepped", "bumpy")
WORKERS = Choices.of("workers", ["0", "1", "2", "4", "8", "16"])
PRECISION = Choices.of("precision", ["fp32", "bf16"])
LIMIT_BYTES = 16 * GIB


class Job(NamedTuple):
    shape: str
    others: tuple[Choices, ...]
    rate: Callable[[Setting], float]
    memory: Callable[[Setting], float]
    memory_budget: MemoryBudget  # with no limit, the wall shows only when a trial hits it

    def best(self, batches: Iterable[int]) -> tuple[float, int]:
        """The greatest throughput that fits, and how many settings there are."""
        variants = product(*(range(len(choices.values)) for choices in self.others))
        settings = [Setting(*pair) for pair in product(batches, variants)]
        return max(self.rate(each) for each in settings if self.memory(each) <= LIMIT_BYTES), len(settings)


def job_of(seed: int, others: tuple[Choices, ...] = ()) -> Job:
    rng, shape = random.Random(seed), SHAPES[seed % len(SHAPES)]
    wall = 2 ** rng.uniform(4.5, 9.9)
    even, sharp = wall * 2 ** rng.uniform(-7, 0.5), rng.uniform(1, 2.5)
    turn, fall = max(wall * 2 ** rng.uniform(-4, -0.5), 4), rng.uniform(0.08, 0.35)
    tile, phase = rng.choice((8, 16, 32)), rng.uniform(0, 7)
    fixed = rng.uniform(0.05, 0.6)
    narrow_gain, narrow_memory = rng.uniform(0.6, 2.5), rng.uniform(0.55, 0.9)
    one_worker = 2 ** rng.uniform(-3.5, 1)

    def values(setting: Setting) -> dict[str, str]:
        return SearchSpace((), others).values(setting)

    def rate(setting: Setting) -> float:
        batch, given = setting.batch, values(setting)
        paid = (batch + tile * ceil(batch / tile)) / 2 if shape == "stepped" else batch
        work = paid / (narrow_gain if given.get("precision") == "bf16" else 1)
        step: float = (even**sharp + work**sharp) ** (1 / sharp)
        step *= max(batch / turn, 1) ** fall if shape == "falling" else 1
        step *= exp(0.04 * sin(2.5 * log2(batch) + phase)) if shape == "bumpy" else 1
        step = max(step, batch * (even + turn) / turn) if shape == "plateau" else step
        if workers := given.get("workers"):  # with none, loading and computing take turns; too many get in the way
            load = batch / one_worker
            step = max(step, load / int(workers)) * (1 + 0.005 * int(workers)) if int(workers) else step + load
        return batch / step

    def memory(setting: Setting) -> float:
        share = narrow_memory if values(setting).get("precision") == "bf16" else 1
        return LIMIT_BYTES * max(fixed + (1 - fixed) * share * setting.batch / wall, 1.15 * fixed)

    return Job(shape, others, rate, memory, MemoryBudget(LIMIT_BYTES if rng.random() < 0.8 else None))


def searched(job: Job, batches: tuple[int, ...], noise: float, seed: int) -> tuple[Setting, list[Trial]]:
    """The recommendation. A trial's stated range covers only half of the `noise`, as runs differ by more."""
    rng, space = random.Random(-seed), SearchSpace(batches, job.others)
    trials: list[Trial] = []
    while setting := next_setting(space, trials, job.memory_budget):
        rate, peak = job.rate(setting) * exp(rng.gauss(0, noise)), job.memory(setting) * rng.gauss(1, 0.003)
        measured = Trial(setting, "ok", Estimate(rate, rate * (1 - 0.64 * noise), rate * (1 + 0.64 * noise)), int(peak))
        trials.append(measured if job.memory(setting) <= LIMIT_BYTES else Trial(setting, "out-of-memory"))
    recommendation = recommend(trials, job.memory_budget)
    assert recommendation
    return recommendation.trial.setting, trials


POWERS, EIGHTS = tuple(2**n for n in range(11)), tuple(range(8, 1025, 8))
CASES = {  # the other placeholders, the batches that the search may try, and those of the sweep
    "powers of two": ((), POWERS, POWERS),
    "multiples of 8": ((), round_batches(1, 1024), EIGHTS),
    "with precision": ((PRECISION,), POWERS, POWERS),
    "with both": ((WORKERS, PRECISION), round_batches(1, 1024), POWERS),
}
