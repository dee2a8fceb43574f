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
        """The time of a step that is spent neither waiting for data nor in forward, backward or the optimizer."""
        parts = self.data_wait_s, self.forward_s, self.backward_s, self.optimizer_s
        return max(self.step_s - sum(filter(None, parts)), 0)

    def pct(self, part_s: float | None) -> float | None:
        """Return `part_s` as a percentage of the step's time, at most 100."""
        return None if part_s is None else min(100 * part_s / self.step_s, 100)


def step_between(before: ProbeCounts, after: ProbeCounts) -> Step | None:
    """Return the mean step between two reports of one process, or None if it timed no step between them."""
    steps, seconds = after.timed_steps - before.timed_steps, (after.timed_s or 0) - (before.timed_s or 0)
    if steps <= 0 or seconds <= 0:
        return None
    means = {
        field: max(total - (getattr(before, field) or 0), 0) / steps
        for field in Step._field_defaults  # the optional fields, each of which is a total in ProbeCounts
        if (total := getattr(after, field)) is not None
    }
    return Step(steps, seconds / steps, **means)


class Rank(NamedTuple):
    """One probed process of a job, with its mean step over some period."""

    facts: ProbeFacts
    counts: ProbeCounts
    step: Step | None

    @property
    def name(self) -> str:
        return f"pid {self.facts.pid}" if self.facts.rank is None else f"rank {self.facts.rank}"


def _earlier_rank(model: EarlierModel, process: ProbeFacts) -> Rank:
    """Return the set-up, totals and mean step of a model that the process ran before its present one."""
    fields = model._asdict()
    facts = ProbeFacts(process.pid, rank=process.rank, world_size=process.world_size)
    facts = facts._replace(**{name: value for name, value in fields.items() if name in ProbeFacts._fields})
    counts = ProbeCounts(**{name: value for name, value in fields.items() if name in ProbeCounts._fields})
    return Rank(facts, counts, step_between(ProbeCounts(), counts))


class StepTiming(NamedTuple):
    """The mean step of each of a job's processes on this host that has timed one."""

    steps: Sequence[Step]

    @property
    def step(self) -> Step:
        """The mean step over all the processes. Its `steps` is the most that any of them took."""
        _, *columns = zip(*self.steps)
        step_s, *others = (mean([value for value in column if value is not None]) for column in columns)
        return Step(max(step.steps for step in self.steps), step_s or 0, *others)

    def per_s(self, unit: str) -> float | None:
        """Return the "samples" or "tokens" a second of all processes together, pauses aside, if each counts them."""
        counts = [(getattr(step, unit), step.step_s) for step in self.steps]
        return sum(count / step_s for count, step_s in counts) if all(count for count, _ in counts) else None


def timing_of(ranks: Sequence[Rank]) -> StepTiming | None:
    """Return the timing of those ranks that have timed a step, or None if none has."""
    steps = [rank.step for rank in ranks if rank.step]
    return StepTiming(steps) if steps else None


class StepLog:
    """The reports of the probes in one job's processes."""

    def __init__(self) -> None:
        self.stepped_at_s: float | None = None
        self.died_of_memory = False  # a process ended without taking a step after an out-of-memory error
        self._failed_at_step: tuple[int, int] | None = None  # the pid and the step of the last such error
        self._latest: dict[int, Probe] = {}  # by pid
        self._reports: dict[int, deque[ProbeCounts]] = {}  # by pid; only those with new timed steps

    def add(self, time_s: float, probe: Probe) -> bool:
        """Add the running totals that gputop's probe in one process reported.

        Return whether the rules should run at once, because the process has just ended or run out of memory.
        """
        pid, counts = probe.facts.pid, probe.counts
        facts_before, before = self._latest.get(pid, Probe(probe.facts))
        is_other_model = facts_before.model_number != probe.facts.model_number
        self._latest[pid] = probe
        reports = self._reports.setdefault(pid, deque(maxlen=REPORTS_KEPT))
        if counts.steps != before.steps or is_other_model:
            self.stepped_at_s = time_s
        ran_out_of_memory = (counts.out_of_memory_errors or 0) > (before.out_of_memory_errors or 0)
        if ran_out_of_memory:
            self._failed_at_step = pid, counts.steps
        self.died_of_memory |= counts.ended and self._failed_at_step == (pid, counts.steps)
        if counts.timed_steps < before.timed_steps or is_other_model:  # it has begun to count afresh
            reports.clear()
        if counts.timed_steps != before.timed_steps or is_other_model:
            reports.append(counts)
        if len(self._latest) > PROCESSES_KEPT:
            self._forget_one_process()
        return (counts.ended and not before.ended) or ran_out_of_memory

    def _forget_one_process(self) -> None:
        """Forget the oldest process that has ended or, if none has, the oldest of all."""
        ended_pids = (pid for pid, probe in self._latest.items() if probe.counts.ended)
        pid = next(ended_pids, next(iter(self._latest)))
        del self._latest[pid], self._reports[pid]

    @property
    def probes(self) -> list[Probe]:
        """The latest report of each process."""
        return list(self._latest.values())

    @property
    def _main_probes(self) -> list[Probe]:
        """The latest report of each process that does the job's main work, in order of rank.

        The lead is the process with the most steps, among those that train if any does. Only processes with its kind of
        workload count, which leaves out the actors beside an RL learner. A restarted rank counts once.
        """
        lead = max(self.probes, key=lambda probe: (probe.facts.workload == "train", probe.counts.steps))
        latest_by_rank = {}
        for probe in self.probes:
            if probe.facts.workload == lead.facts.workload:
                key = ("pid", probe.facts.pid) if probe.facts.rank is None else ("rank", probe.facts.rank)
                latest_by_rank[key] = probe
        peers = sorted(latest_by_rank.values(), key=lambda probe: (probe.facts.rank or 0, probe.facts.pid))
        if lead.facts.rank is None:  # without ranks, processes that have ended may have run one after another
            return [probe for probe in peers if not probe.counts.ended] or [lead]
        return peers

    @property
    def facts(self) -> ProbeFacts:
        """The set-up of the job's first rank."""
        return self._main_probes[0].facts

    def total(self, field: str) -> int | None:
        """Return the sum of a field of ProbeCounts over all processes, or None if none reports it."""
        values = self._known_values(field)
        return sum(values) if values else None

    def most(self, field: str) -> int | None:
        """Return the highest value of a field of ProbeCounts in any process, or None if none reports it."""
        return max(self._known_values(field), default=None)

    def _known_values(self, field: str) -> list[int]:
        return [value for probe in self.probes if (value := getattr(probe.counts, field)) is not None]

    def overall(self) -> list[Rank]:
        """Return each rank with its mean step since it began."""
        return [Rank(*probe, step_between(ProbeCounts(), probe.counts)) for probe in self._main_probes]

    def earlier_models(self) -> list[list[Rank]]:
        """Return, for each model that the job ran before its present one, every rank's totals, oldest model first."""
        ranks: dict[int, list[Rank]] = {model.model_number: [] for model in self.facts.earlier_models}
        for facts, _ in self._main_probes:
            for model in facts.earlier_models:
                if model.model_number in ranks:
                    ranks[model.model_number].append(_earlier_rank(model, facts))
        return list(ranks.values())

    def recent(self) -> list[Rank]:
        """Return each rank with its mean step over about the last minute, or since it began if that is less."""
        return [
            Rank(*probe, step_between(self._start_of_recent_past(probe) or ProbeCounts(), probe.counts))
            for probe in self._main_probes
        ]

    def recent_rise(self, field: str) -> int:
        """Return how much a field of ProbeCounts rose in about the last minute, summed over the ranks.

        What came before the first timed steps does not count, because at start-up cuDNN tries algorithms that may run
        out of memory harmlessly.
        """
        rise = 0
        for probe in self._main_probes:
            first_report = next(iter(self._reports[probe.facts.pid]), probe.counts)
            baseline = self._start_of_recent_past(probe) or first_report
            rise += (getattr(probe.counts, field) or 0) - (getattr(baseline, field) or 0)
        return rise

    def _start_of_recent_past(self, probe: Probe) -> ProbeCounts | None:
        """Return the process's latest report that is at least `RECENT_STEPS` and `RECENT_S` old, if it has one."""
        max_steps, max_timed_s = probe.counts.timed_steps - RECENT_STEPS, (probe.counts.timed_s or 0) - RECENT_S
        for counts in reversed(self._reports[probe.facts.pid]):
            if counts.timed_steps <= max_steps and (counts.timed_s or 0) <= max_timed_s:
                return counts
        return None

    def step_times_s(self, most: int) -> list[float]:
        """Return the first rank's mean step time in each interval between its reports, for the last `most` of them."""
        reports = list(self._reports[self.facts.pid])[-most - 1 :]
        return [step.step_s for step in map(step_between, reports, reports[1:]) if step]
