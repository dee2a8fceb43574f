"""What a job really does, moment by moment, before any sensor has looked at it."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal, NamedTuple

GPU_FIELDS = 6  # those of a Load that come first


class Load(NamedTuple):
    """What one rank does at some moment. All but `power` and the last two fields are percentages."""

    util: float = 0
    power: float = 0  # 0 with a context and no work, 1 at the default limit; what is asked for may be more
    sm: float = 0
    tensor: float = 0
    fp32: float = 0
    dram: float = 0
    main_cpu: float = 0
    worker_cpu: float = 0  # of each worker
    compiler_cpu: float = 0
    throttled: float = 0
    blocked: float = 0  # the chance that a worker is waiting for storage
    write_mibs: float = 0

    def on_gpu(self, factor: float) -> "Load":
        """Return this load with `factor` times the work on the GPU, and the same on the host."""
        return Load(*[value * factor for value in self[:GPU_FIELDS]] + list(self[GPU_FIELDS:]))


REST = Load()
# A rank that waits in NCCL: a kernel on a few SMs, and a thread that polls. On an H100, 150 W against 120 W at rest.
SPIN = Load(util=100, power=0.05, sm=11, main_cpu=100)


def blend(first: Load, second: Load, share_of_first: float) -> Load:
    """Return the mean load of spending a share of the time on `first`, and the rest on `second`."""
    return Load(*(a * share_of_first + b * (1 - share_of_first) for a, b in zip(first, second)))


def spread(rng: Random, low: float, high: float) -> float:
    """Draw a number between `low` and `high`, uniformly on a logarithmic scale."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


class Timeline:
    """Loads, one after another from time 0. The first also holds before that, and the last for ever."""

    def __init__(self) -> None:
        self._starts: list[float] = []
        self._loads: list[Load] = []

    def add(self, start_s: float, load: Load) -> None:
        self._starts.append(start_s)
        self._loads.append(load)

    def _parts(self, from_s: float, to_s: float) -> list[tuple[float, Load]]:
        """Return the loads in a period, each with its share of the time."""
        first, last = (max(bisect_right(self._starts, t) - 1, 0) for t in (from_s, to_s))
        edges = [from_s, *self._starts[first + 1 : last + 1], to_s]
        return [
            ((b - a) / (to_s - from_s), load) for a, b, load in zip(edges, edges[1:], self._loads[first : last + 1])
        ]

    def mean(self, from_s: float, to_s: float) -> Load:
        """Return the mean load over a period."""
        parts = self._parts(from_s, to_s)
        if len(parts) == 1:
            return parts[0][1]
        return Load(*map(sum, zip(*([share * value for value in load] for share, load in parts))))

    def util(self, from_s: float, to_s: float) -> float:
        """Return the mean utilization over a period."""
        return sum(share * load.util for share, load in self._parts(from_s, to_s))


Memory = Callable[[float], float]


@dataclass
class Job:
    """A process tree and its script. One rank, the odd one, may do something else than the rest."""

    command: str
    gpus: Sequence[int]
    work: Load  # while it is at work
    memory: Memory  # the share of each GPU's memory, by session time
    step_s: float = 1
    dip_share: float = 0  # of each step: the optimizer, logging, a synchronisation
    launcher: str | None = None
    workers: int = 0
    cores: float = 16
    quota_cores: float | None = None
    started_s: float = -3600
    ended_s: float = math.inf
    kind: Literal["compute", "graphics"] = "compute"
    odd_rank: int = 0
    unevenness: float = 0.025  # between the ranks' power: no two chips are alike
    memory_unevenness: float = 0.004
    now_s: float = 0  # how far the script has got
    usual: Timeline = field(default_factory=Timeline)
    odd: Timeline = field(default_factory=Timeline)

    def do(self, seconds: float, load: Load, odd: Load | None = None) -> None:
        """Extend the script by `seconds` of this load. The odd rank has the load `odd`, if that is given."""
        self.usual.add(self.now_s, load)
        self.odd.add(self.now_s, odd or load)
        self.now_s += seconds

    def run(self, rng: Random, until_s: float, load: Load | None = None, odd: Load | None = None) -> None:
        """Extend the script with steps of slightly varying length, and an occasional hiccup as in every real log."""
        load = load or self.work
        odd = odd or load
        dips = load.on_gpu(0.45), odd.on_gpu(0.45)
        while self.now_s < until_s:
            step_s = min(self.step_s * rng.uniform(0.96, 1.04), until_s - self.now_s + 1e-6)
            self.do(step_s * (1 - self.dip_share), load, odd)
            if self.dip_share:
                self.do(step_s * self.dip_share, *dips)
            if rng.random() < step_s / 300:
                self.do(rng.uniform(0.2, 1.2), load.on_gpu(0.05))

    def save(self, rng: Random, seconds: float) -> None:
        """Extend the script with a checkpoint: the odd rank writes its state, while any others wait at a barrier."""
        until_s = self.now_s + seconds
        rate_mibs = spread(rng, 40, 900)
        while self.now_s < until_s:
            writing = rng.random() < 0.7
            saver = Load(
                rng.uniform(0, 8) * (len(self.gpus) > 1),
                power=0.03,
                main_cpu=rng.uniform(25, 100) if writing else 100,
                write_mibs=rate_mibs * writing,
            )
            self.do(min(rng.uniform(1, 5), until_s - self.now_s + 1e-6), SPIN, saver)

    def evaluate(self, rng: Random, seconds: float, intensity: float) -> None:
        """Extend the script with an evaluation, at `intensity` times the load of training."""
        self.run(rng, self.now_s + seconds, self.work.on_gpu(intensity))
