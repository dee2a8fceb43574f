"""What a session is made of: a machine, a way of watching it, the jobs on it, and the truth about them."""

from collections.abc import Callable, Collection, Sequence
from random import Random
from typing import NamedTuple

from benchmarks.rules import machines
from benchmarks.rules.activity import REST, Job, Load, spread
from gputop.config import Config
from gputop.rule_list import RULE_IDS
from gputop.samples import Event, Gpu, Origin

# The rules for which sessions are simulated, and whose recall is scored. Any other rule must stay silent on them.
SIMULATED_RULES = (
    "gpu-fault", "thermal-throttle", "power-throttle", "link-degraded", "hang", "straggler", "idle-holder",
    "memory-leak", "memory-pressure", "input-starved", "pause-overhead", "precision", "batch-size", "gpu-downgrade",
    "gpu-upgrade", "power-cap",
)  # fmt: skip
CHOICES = frozenset({"precision", "batch-size", "gpu-downgrade", "gpu-upgrade", "power-cap"})
FAULTS = frozenset(RULE_IDS) - CHOICES
SIZING = CHOICES - {"power-cap"}
INTERVALS_S = (0.5, 1, 1, 1, 1, 2, 2, 3, 5, 10)
MOST_READINGS = 3600  # a long session on many GPUs is sampled less often, which keeps the benchmark short
FEWEST_SAMPLES = 60


class View(NamedTuple):
    """A way of watching a machine, and what it shows beyond utilization, power and the memory in use."""

    name: str
    weight: int
    named: bool = True  # also the memory's size and bus, the temperature and the power limit
    detailed: bool = True  # clocks, their reasons, the PCIe link and ECC
    live: bool = True  # pids, the driver's own samples, Xids, NVLinks, replays and remapped rows
    host: bool = True  # command lines, process trees and their use of the host


VIEWS = (
    View("live", 58),
    View("live in a container", 6, host=False),
    View("full log", 18, live=False, host=False),
    View("short log", 13, detailed=False, live=False, host=False),
    View("three-column log", 5, named=False, detailed=False, live=False, host=False),
)


class Expected(NamedTuple):
    """Advice above `info` that must be given: on some of these GPUs and no others, and not before the onset."""

    rule: str
    gpus: Sequence[int]
    onset_s: float = 0
    shows: bool = True  # whether the evidence can show it at all
    or_rule: str | None = None  # another reading of the same evidence
    cause: str | None = None


class Truth(NamedTuple):
    """The advice that a session should and should not get. With nothing expected, the session is healthy.

    A fault that is neither expected nor `excused` is wrong at any time. A `misleading` choice is wrong once the onset
    is well past.
    """

    about: str
    expected: tuple[Expected, ...] = ()
    misleading: Collection[str] = ()
    excused: Collection[str] = ()


class Draw(NamedTuple):
    """The source of randomness for one session, and whether it should have counters."""

    rng: Random
    counters: bool


Quirk = Callable[[float, Gpu], Gpu]


class Stage:
    """A randomly drawn machine, view and duration. `needs` names a field of `View` that the case cannot do without."""

    def __init__(
        self,
        draw: Draw,
        seconds: tuple[float, float] = (180, 600),
        gpus: Sequence[int] = (1, 1, 1, 1, 2, 4, 8),
        cards: Sequence[str] = machines.ALL,
        needs: str | None = None,
    ) -> None:
        self.rng = rng = draw.rng
        views = [view for view in VIEWS if needs is None or getattr(view, needs)]
        self.view = rng.choices(views, [view.weight for view in views])[0]
        pool = [machines.machine(card_id) for card_id in cards]
        able = [each for each in pool if each.has_counters(self.view.live)]
        self.counters = draw.counters and bool(able) and self.view.named
        without = [each for each in pool if not (self.view.live and each.model.counters)]
        self.machine = rng.choice(able if self.counters else without or pool)
        self.gpus = range(min(rng.choice(gpus), max(4, min(gpus))) if self.machine.card.desktop else rng.choice(gpus))
        self.seconds = rng.uniform(*seconds)
        shortest_s = min(self.seconds * len(self.gpus) / MOST_READINGS, max(INTERVALS_S))
        self.interval_s: float = rng.choice([each for each in INTERVALS_S if each >= shortest_s])
        self.seconds = max(self.seconds, FEWEST_SAMPLES * self.interval_s)
        self.util_window_s = rng.choice((1 / 6, 1 / 6, 0.5, 1))
        self.noise = spread(rng, 0.4, 2.5)
        self.jobs: list[Job] = []
        self.quirks: dict[int, Quirk] = {}
        self.events: list[tuple[float, Event]] = []
        self.origin = Origin(simulated=True)
        self.config = Config()

    def __str__(self) -> str:
        counters = " with counters" * self.counters
        return (
            f"{len(self.gpus)} × {self.machine.card.id}, {self.view.name}{counters}, "
            f"{self.seconds:.0f} s every {self.interval_s:g} s"
        )

    def onset(self, job: Job, leaving_s: float = 0) -> float:
        """Draw the time when a fault begins, at once or in the first half, and run the job normally until then."""
        latest_s = min(self.seconds / 2, self.seconds - leaving_s)
        if self.rng.random() < 0.7 and latest_s > job.now_s + 20:
            job.run(self.rng, self.rng.uniform(job.now_s + 20, latest_s))
        return job.now_s

    def good_work(self) -> Load:
        """Draw the load of mixed-precision training that keeps the card busy."""
        between = self.rng.uniform
        return Load(
            util=min(between(93, 103), 100),
            power=between(0.68, 1.02),
            sm=between(72, 92),
            tensor=between(28, 62),
            fp32=between(3, 12),
            dram=between(25, 55),
            main_cpu=between(60, 102),
            worker_cpu=between(3, 35),
        )

    def training(
        self,
        work: Load | None = None,
        memory: float | None = None,
        gpus: Sequence[int] | None = None,
        options: str | None = None,
        workers: int | None = None,
        warm_up: bool | None = None,
    ) -> Job:
        """Add a training job whose script has reached its first full step. Half are first seen long after that."""
        rng, gpus = self.rng, gpus or self.gpus
        share = memory or rng.uniform(0.55, 0.92)
        workers = rng.choice((2, 4, 4, 8)) if workers is None else workers
        if options is None:
            options = rng.choice(("", f"--{self.machine.half}", f"--precision {self.machine.half}"))
        size = rng.choice(("", f"--batch-size {rng.choice((8, 16, 32, 64, 128))} --num-workers {workers}"))
        script = " ".join(filter(None, (rng.choice(("train.py", "main.py", "finetune.py")), size, options)))
        job = Job(
            f"python {script}",
            gpus,
            work or self.good_work(),
            lambda _: share,
            step_s=spread(rng, 0.25, 5),
            dip_share=rng.choice((0, rng.uniform(0.02, 0.1))),
            launcher=f"python /opt/venv/bin/torchrun --nproc-per-node {len(gpus)} {script}" if len(gpus) > 1 else None,
            workers=workers,
            cores=rng.choice((12, 16, 32)) * len(gpus),
            started_s=-spread(rng, 900, 90_000),
        )
        self.jobs.append(job)
        if rng.random() < 0.5 if warm_up is None else warm_up:
            self._warm_up(job, share)
        return job

    def _warm_up(self, job: Job, share: float) -> None:
        """Give the job a start-up: imports, copying the weights in, and first steps that tune kernels."""
        rng = self.rng
        job.started_s = rng.uniform(0, 6)
        job.do(job.started_s + rng.uniform(2, 8), REST._replace(main_cpu=100))
        copying_s = job.now_s
        job.do(rng.uniform(3, 20), Load(util=rng.uniform(2, 15), power=0.03, sm=2, main_cpu=100))
        for intensity in (0.3, 0.6, 0.85):
            job.do(rng.uniform(0.7, 4), job.work.on_gpu(intensity))
        full_s, context = job.now_s, min(500 / self.machine.model.total_mib, share)
        job.memory = lambda t: context + (share - context) * min(max(t - copying_s, 0) / (full_s - copying_s), 1)


Case = tuple[Stage, Truth]
Kind = Callable[[Draw], Case]
