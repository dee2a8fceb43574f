"""Score the rules across hosts: python -m benchmarks.fleet.rules

The jobs and sensors are those of benchmarks/rules. A job's GPUs are dealt out to several hosts.
"""

import argparse
from collections.abc import Callable, Iterator
from random import Random
from statistics import median
from typing import NamedTuple

from benchmarks.rules import machines, sensors
from benchmarks.rules.activity import REST, SPIN, Job, blend
from benchmarks.rules.hardware_faults import slowed
from benchmarks.rules.stage import SIZING, Draw, Stage
from benchmarks.tables import print_header, print_row
from gputop.advisor.fleet.fleet import Fleet
from gputop.config import Config
from gputop.samples import Origin, Sample
from scripts.simulate import START_S
from scripts.simulate_fleet import SW_THERMAL, on_host, together

SHAPES = ((2, 4), (2, 1), (4, 1), (4, 2), (3, 4), (8, 1))  # hosts, and the GPUs of each
ONSET_S, SECONDS, LONG_SECONDS = 60, 200, 460
WELL_PAST_S = 60  # from then on, sizing advice for a rank that waits is wrong
FAULTS = ("straggler", "hang", "idle-holder")


class Host(NamedTuple):
    stage: Stage
    job: Job


class Truth(NamedTuple):
    rule: str | None = None
    gpus: frozenset[int] = frozenset()  # of the first host
    is_one_job: bool = True


def _go(hosts: list[Host], script: Callable[[Random, Job, bool], None]) -> None:
    """Ranks move in step, so each host draws the same steps."""
    for number, (_, job) in enumerate(hosts):
        job.run(rng := Random(job.step_s), ONSET_S)
        script(rng, job, number == 0)


def _slow(hosts: list[Host], rng: Random, cause: str, whole: bool) -> Truth:
    speed, (stage, first) = rng.uniform(0.4, 0.72), hosts[0]
    gpus = frozenset(first.gpus if whole else [first.odd_rank])
    slow, waiting = first.work.on_gpu(speed) if cause == "host" else first.work, blend(first.work, SPIN, speed)
    for index in gpus if cause == "heat" else ():
        stage.quirks[index] = lambda t, gpu: slowed(gpu, SW_THERMAL, speed) if t >= ONSET_S else gpu
    _go(hosts, lambda rng, job, odd: job.run(rng, SECONDS, slow if odd and whole else waiting, slow if odd else None))
    return Truth("straggler", gpus)


def _healthy(hosts: list[Host], rng: Random) -> Truth:
    _go(hosts, lambda rng, job, _: job.run(rng, SECONDS))
    return Truth()


def _unrelated(hosts: list[Host], rng: Random) -> Truth:
    """The same command on each host, at loads that differ."""
    for _, job in hosts:
        job.run(rng, SECONDS, job.work.on_gpu(rng.uniform(0.45, 1)))
    return Truth(is_one_job=False)


def _long_save(hosts: list[Host], rng: Random) -> Truth:
    def script(rng: Random, job: Job, saves: bool) -> None:
        job.save(rng, LONG_SECONDS - 100) if saves else job.do(LONG_SECONDS - 100, SPIN)
        job.run(rng, LONG_SECONDS)

    _go(hosts, script)
    return Truth()


def _hang(hosts: list[Host], rng: Random) -> Truth:
    _go(hosts, lambda _, job, odd: job.do(LONG_SECONDS, SPIN, REST if odd else SPIN))
    return Truth("hang")


def _slow_kind(cause: str, whole: bool) -> Callable[[list[Host], Random], Truth]:
    return lambda hosts, rng: _slow(hosts, rng, cause, whole)


KINDS = {
    **{f"{cause}, one GPU": _slow_kind(cause, False) for cause in ("heat", "host", "work")},
    **{f"{cause}, whole host": _slow_kind(cause, True) for cause in ("heat", "host", "work")},
    "hang": _hang,
    "healthy": _healthy,
    "unrelated": _unrelated,
    "long save": _long_save,
}
# The kinds of fleet that each row of the printed table counts.
FAULTY_ROWS = {
    "One slow GPU": ("heat, one GPU", "host, one GPU", "work, one GPU"),
    "One slow host": ("heat, whole host", "host, whole host", "work, whole host"),
    "A hang": ("hang",),
}
HEALTHY_ROWS = {"No fault": ("healthy", "unrelated", "long save")}


def generate(kind: str, seed: int) -> tuple[Iterator[Sample], Truth]:
    (count, gpus), hosts = SHAPES[seed % len(SHAPES)], []
    for _ in range(count):
        stage = Stage(Draw(Random(f"{kind} {seed}"), seed % 4 < 2), (SECONDS,) * 2, (gpus,), machines.FLAGSHIPS, "host")
        stage.interval_s = (2, 2, 5)[seed % 3]
        stage.seconds = LONG_SECONDS if kind in ("hang", "long save") else SECONDS
        hosts.append(Host(stage, job := stage.training(warm_up=False)))
        job.launcher = f"torchrun {job.command}"
    truth = KINDS[kind](hosts, Random(f"{seed} {kind}"))
    each = (
        on_host(f"node{n}", sensors.samples(stage, f"{kind} {seed} {n}"), "job" if truth.is_one_job else None)
        for n, (stage, _) in enumerate(hosts)
    )
    return together(each), truth


def score(kind: str, seed: int) -> tuple[float | None, list[str]]:
    """How long after its onset the fault was found, and the wrong advice."""
    samples, truth = generate(kind, seed)
    fleet, found_s, wrong = Fleet(Origin(simulated=True, fleet=True), Config(), machines.catalog()), [], []
    for sample in samples:
        fleet.add(sample)
    for finding in (f for member in fleet.sessions.values() for f in member.findings.all if f.advice.actionable):
        rule, after_s = finding.advice.rule, finding.from_s - START_S - ONSET_S
        is_placed = not truth.gpus or (finding.host == "node0" and set(finding.gpus) <= truth.gpus)
        lasts = (finding.until_s or fleet.time_s) > START_S + ONSET_S + WELL_PAST_S
        if rule == truth.rule and is_placed and after_s >= 0:
            found_s += [after_s] * (not truth.gpus or set(finding.gpus) == truth.gpus)
        elif rule in FAULTS or (rule in SIZING and truth.rule and lasts):
            wrong.append(f"{kind} {seed}: {finding.host} {finding.advice.title}")
    return min(found_s, default=None), wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=12, help="fleets of each kind")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    args = parser.parse_args()
    print_header("Simulated fleet", "Found on the right GPUs", "With wrong advice")
    seeds, notes = range(args.first, args.first + args.seeds), []
    for name, kinds in (FAULTY_ROWS | HEALTHY_ROWS).items():
        scores = [score(kind, seed) for kind in kinds for seed in seeds]
        delays_s = [delay_s for delay_s, _ in scores if delay_s is not None]
        found = f"{len(delays_s)} of {len(scores)}" if name in FAULTY_ROWS else "–"
        print_row(name, found, f"{sum(bool(wrong) for _, wrong in scores)} of {len(scores)}")
        if delays_s:
            notes.append(f"{name} was found after a median of {median(delays_s):.0f} s.")
        notes += [f"Wrong advice in {line}" for _, wrong in scores for line in wrong[:2]]
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
