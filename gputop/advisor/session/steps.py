"""A job's steps, from the running totals that the probes in its processes report."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from gputop.advisor.session.history import mean
from gputop.samples import EarlierModel, Probe, ProbeCounts, ProbeFacts

RECENT_S, RECENT_STEPS = 60, 20  # the recent past has at least both, where the job has
REPORTS_KEPT, PROCESSES_KEPT = 600, 256


class Step(NamedTuple):
    """The mean of some steps of one process. Times are the host's, which on CUDA runs ahead of the GPU."""

    steps: int
    step_s: float
    data_wait_s: float | None = None
    epoch_wait_s: float | None = None
    forward_s: float | None = None
    backward_s: float | None = None
    optimizer_s: float | None = None
    paused_s: float | None = None
    cpu_s: float | None = None
    data_cpu_s: float | None = None
    samples: float | None = None
    tokens: float | None = None

    @property
    def other_s(self) -> float:
        parts = self.data_wait_s, self.forward_s, self.backward_s, self.optimizer_s
        return max(self.step_s - sum(filter(None, parts)), 0)

    def pct(self, part_s: float | None) -> float | None:
        return None if part_s is None else min(100 * part_s / self.step_s, 100)


def step_between(before: ProbeCounts, after: ProbeCounts) -> Step | None:
    steps, seconds = after.timed_steps - before.timed_steps, (after.timed_s or 0) - (before.timed_s or 0)
    if steps <= 0 or seconds <= 0:
        return None
    totals = ((getattr(before, name), getattr(after, name)) for name in Step._fields[2:])
    return Step(steps, seconds / steps, *(None if b is None else max(b - (a or 0), 0) / steps for a, b in totals))


class Rank(NamedTuple):
    facts: ProbeFacts
    counts: ProbeCounts
    step: Step | None

    @property
    def name(self) -> str:
        return f"pid {self.facts.pid}" if self.facts.rank is None else f"rank {self.facts.rank}"


def _rank_with(model: EarlierModel, process: ProbeFacts) -> Rank:
    """Return the process as it was with an earlier model."""
    fields = model._asdict()
    facts = ProbeFacts(process.pid, rank=process.rank, world_size=process.world_size)
    facts = facts._replace(**{name: value for name, value in fields.items() if name in ProbeFacts._fields})
    counts = ProbeCounts(**{name: value for name, value in fields.items() if name in ProbeCounts._fields})
    return Rank(facts, counts, step_between(ProbeCounts(), counts))


class StepTiming(NamedTuple):
    """Of a job's processes on this host that have timed a step."""

    steps: Sequence[Step]

    @property
    def step(self) -> Step:
        """Their mean."""
        _, *columns = zip(*self.steps)
        step_s, *others = (mean([value for value in column if value is not None]) for column in columns)
        return Step(max(step.steps for step in self.steps), step_s or 0, *others)

    def per_s(self, unit: str) -> float | None:
        """Samples or tokens, of all of them together and between pauses."""
        counts = [(getattr(step, unit), step.step_s) for step in self.steps]
        return sum(count / step_s for count, step_s in counts) if all(count for count, _ in counts) else None


def pace_of(ranks: Sequence[Rank]) -> StepTiming | None:
    steps = [rank.step for rank in ranks if rank.step]
    return StepTiming(steps) if steps else None


class StepLog:
    def __init__(self) -> None:
        self.stepped_at_s: float | None = None
        self.died_of_memory = False  # a process took no step after such an error, and ended
        self._failed_at_step: tuple[int, int] | None = None
        self._latest: dict[int, Probe] = {}
        self._reports: dict[int, deque[ProbeCounts]] = {}

    def add(self, time_s: float, probe: Probe) -> bool:
        """Whether the rules should see it at once: it is a last report, or tells of a new error."""
        pid, counts = probe.facts.pid, probe.counts
        facts_before, before = self._latest.get(pid, Probe(probe.facts))
        is_other_model = facts_before.model_number != probe.facts.model_number
        self._latest[pid], reports = probe, self._reports.setdefault(pid, deque(maxlen=REPORTS_KEPT))
        if counts.steps != before.steps or is_other_model:
            self.stepped_at_s = time_s
        if has_failed := (counts.out_of_memory_errors or 0) > (before.out_of_memory_errors or 0):
            self._failed_at_step = pid, counts.steps
        self.died_of_memory |= counts.ended and self._failed_at_step == (pid, counts.steps)
        if counts.timed_steps < before.timed_steps or is_other_model:  # it has begun to count afresh
            reports.clear()
        if counts.timed_steps != before.timed_steps or is_other_model:
            reports.append(counts)
        if len(self._latest) > PROCESSES_KEPT:
            oldest = next((pid for pid, each in self._latest.items() if each.counts.ended), next(iter(self._latest)))
            del self._latest[oldest], self._reports[oldest]
        return counts.ended > before.ended or has_failed

    @property
    def probes(self) -> list[Probe]:
        return list(self._latest.values())

    @property
    def _peers(self) -> list[Probe]:
        """Those that do the job's main work: a learner rather than its actors, and a restarted rank only once."""
        lead = max(self.probes, key=lambda probe: (probe.facts.workload == "train", probe.counts.steps))
        alike = (probe for probe in self.probes if probe.facts.workload == lead.facts.workload)
        by_rank = {-probe.facts.pid if probe.facts.rank is None else probe.facts.rank: probe for probe in alike}
        peers = sorted(by_rank.values(), key=lambda probe: (probe.facts.rank or 0, probe.facts.pid))
        if lead.facts.rank is None:  # nothing says that those which have ended ran side by side
            return [probe for probe in peers if not probe.counts.ended] or [lead]
        return peers

    @property
    def facts(self) -> ProbeFacts:
        return self._peers[0].facts

    def total(self, count: str) -> int | None:
        values = [value for probe in self.probes if (value := getattr(probe.counts, count)) is not None]
        return sum(values) if values else None

    def most(self, count: str) -> int | None:
        return max(
            (value for probe in self.probes if (value := getattr(probe.counts, count)) is not None), default=None
        )

    def overall(self) -> list[Rank]:
        return [Rank(*probe, step_between(ProbeCounts(), probe.counts)) for probe in self._peers]

    def earlier_models(self) -> list[list[Rank]]:
        """Return the ranks of each model that the job had before its latest, oldest first."""
        ranks: dict[int, list[Rank]] = {model.model_number: [] for model in self.facts.earlier_models}
        for facts, _ in self._peers:
            for model in facts.earlier_models:
                if model.model_number in ranks:
                    ranks[model.model_number].append(_rank_with(model, facts))
        return list(ranks.values())

    def recent(self) -> list[Rank]:
        return [Rank(*p, step_between(self._recently(p) or ProbeCounts(), p.counts)) for p in self._peers]

    def recent_rise(self, count: str) -> int:
        """Not before the first timed steps: cuDNN tries algorithms there that may not fit, and recovers."""
        since = ((self._recently(p) or next(iter(self._reports[p.facts.pid]), p.counts), p.counts) for p in self._peers)
        return sum((getattr(now, count) or 0) - (getattr(then, count) or 0) for then, now in since)

    def _recently(self, probe: Probe) -> ProbeCounts | None:
        steps, until_s = probe.counts.timed_steps - RECENT_STEPS, (probe.counts.timed_s or 0) - RECENT_S
        earlier = reversed(self._reports[probe.facts.pid])
        return next((c for c in earlier if c.timed_steps <= steps and (c.timed_s or 0) <= until_s), None)

    def step_times_s(self, most: int) -> list[float]:
        """Of the first rank, from each report to the next."""
        reports = list(self._reports[self.facts.pid])[-most - 1 :]
        return [step.step_s for step in map(step_between, reports, reports[1:]) if step]
