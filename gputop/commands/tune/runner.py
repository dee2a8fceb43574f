"""One trial: run the command until its throughput has settled, it fails, or its time is up."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gputop import units
from gputop.commands.tune import failure
from gputop.commands.tune.machine import Machine
from gputop.commands.tune.space import Setting
from gputop.commands.tune.throughput import Measurement, ThroughputMeter, sum_ranks
from gputop.commands.tune.trial import MemoryBudget, Outcome, Trial
from gputop.commands.tune.trial_process import TrialProcess, start_trial
from gputop.samples import ProbeFacts

POLL_S = 0.1
GRACE_S, SHORT_GRACE_S = 4.0, 0.5  # for a script to end by itself; less when it is taking too much memory
# PyTorch must be seen without the probe in this many checks in a row: a wrapper may import it briefly for its version.
PROBE_CHECK_INTERVAL_S, PROBE_CHECKS = 3.0, 4
NO_PROBE = (
    "no probe reported from it. The probe needs a Python process on this machine that runs a PyTorch model, "
    "and keeps PYTHONPATH and GPUTOP_FEED: `python -I`, `-E` and `-S`, `env -i`, sudo and containers drop them"
)


class Ending(NamedTuple):
    """How a trial ended, and why."""

    outcome: Outcome
    cause: str | None = None
    script_finished: bool = False


@dataclass
class TrialRunner:
    """Runs the trials of one search, within its limits of time and memory."""

    machine: Machine
    limit_bytes: float | None  # the user's --memory-limit
    trial_s: float  # a trial ends after this many seconds of timed steps, even if its speed is still imprecise
    deadline_s: float  # for the whole search, on the monotonic clock
    signals: Sequence[int]  # the stop signals received so far; a handler adds to it
    probe_facts: ProbeFacts | None = field(default=None, init=False)  # the job's set-up, once its device is known

    @property
    def memory_budget(self) -> MemoryBudget:
        """The user's limit or the free memory, whichever is less."""
        free = self.machine.free_memory(self.probe_facts)
        if self.limit_bytes and self.limit_bytes < (free.limit_bytes or math.inf):
            return MemoryBudget(self.limit_bytes, "flag")
        return free

    def must_stop(self, needed_s: float = 0) -> bool:
        """Return whether a stop signal has come, or no more than `needed_s` of the search's time is left."""
        return bool(self.signals) or time.monotonic() + needed_s >= self.deadline_s

    @property
    def stop_reason(self) -> Literal["signal", "budget"]:
        """Why the search has to stop early: a stop signal came, or else its time budget ran out."""
        return "signal" if self.signals else "budget"

    def run(
        self,
        setting: Setting,
        command: Sequence[str],
        best_rate: float,
        stall_timeout_s: float,
        show_progress: Callable[[Measurement | None, int | None], None],
    ) -> Trial:
        """Run one trial. `show_progress` is given its throughput and its peak memory so far, at every poll.

        The trial ends sooner if its throughput is far below `best_rate`, the best of the earlier trials, or if it makes
        no step for `stall_timeout_s`.
        """
        with start_trial(command) as process:
            trial = _RunningTrial(self, process, setting, best_rate, stall_timeout_s)
            while True:
                trial.poll()
                show_progress(trial.measurement, trial.memory_bytes)
                if ending := trial.ending():
                    break
                time.sleep(POLL_S)
            result = trial.result(ending)
            # Interrupting before killing lets the script remove temporary files and close its experiment trackers.
            grace_s = SHORT_GRACE_S if ending.outcome == "out-of-memory" else GRACE_S
            process.tree.interrupt(grace_s, is_hurried=lambda: len(self.signals) > 1)
            process.tree.end()
            return result._replace(seconds=time.monotonic() - trial.began_s)


class _RunningTrial:
    """Follows one trial's step reports and memory, and decides when it is over."""

    def __init__(
        self, runner: TrialRunner, process: TrialProcess, setting: Setting, best_rate: float, stall_timeout_s: float
    ) -> None:
        self._runner, self._process, self._setting = runner, process, setting
        self._best_rate, self._stall_timeout_s = best_rate, stall_timeout_s
        self._meter = ThroughputMeter(setting.batch)
        self._rank_measurements: list[Measurement] = []
        self._host_bytes = 0
        self._has_exited = False
        self.began_s = self._probe_checked_s = time.monotonic()
        self._checks_without_probe = 0

    @property
    def measurement(self) -> Measurement | None:
        """The throughput of all ranks so far, or None before the first timed step."""
        return sum_ranks(self._rank_measurements) if self._rank_measurements else None

    @property
    def memory_bytes(self) -> int | None:
        """The peak so far: of host memory for a CPU job, and otherwise of PyTorch's memory on one GPU."""
        log = self._meter.log
        if self._runner.machine.uses_host_memory(self._runner.probe_facts):
            return max(self._host_bytes, log.most("rss_peak_bytes") or 0) or None
        return log.most("reserved_peak_bytes") or log.most("allocated_peak_bytes")

    def poll(self) -> None:
        """Read the step reports from gputop's probe in each process, and the host memory unless the job is on a GPU."""
        runner, log, now_s = self._runner, self._meter.log, time.monotonic()
        self._has_exited = self._process.tree.has_ended  # checked before reading, so that no final report is missed
        have_new_steps = [self._meter.add(now_s, probe) for probe in self._process.probes()]
        if any(have_new_steps):
            self._rank_measurements = self._meter.measurements()
        if log.probes and log.facts.device:
            runner.probe_facts = log.facts
        if not runner.probe_facts or runner.machine.uses_host_memory(runner.probe_facts):
            self._host_bytes = self._process.host_peak_bytes()

    def ending(self) -> Ending | None:
        """Return how the trial ends, going by the last poll, or None if it should go on."""
        if cause := self._out_of_memory_cause():
            return Ending("out-of-memory", cause)
        if self._has_exited:
            return self._ending_after_exit()
        if self._is_measured_enough():
            return Ending("ok")
        if self._runner.must_stop():
            outcome: Outcome = "ok" if self.measurement and self.measurement.has_range else "stopped"
            return Ending(outcome, "interrupted" if self._runner.signals else "the budget ran out")
        return self._ending_without_steps()

    def _out_of_memory_cause(self) -> str | None:
        """Return why the trial counts as out of memory, or None if it does not.

        It does if it exceeds --memory-limit or the host's free memory. The GPU's free memory is not checked here,
        because running out of that shows as a failed allocation.
        """
        limit_bytes, limit_source = self._runner.memory_budget
        is_over_limit = limit_bytes and (self.memory_bytes or 0) > limit_bytes
        if is_over_limit and limit_source != "gpu":
            return "over the limit" if limit_source == "flag" else "the host's memory was nearly gone"
        if self._meter.log.total("out_of_memory_errors"):
            return "an allocation failed"
        return None

    def _is_measured_enough(self) -> bool:
        """Return whether the throughput is precise enough, or --trial-time is up and it has a confidence interval."""
        measurement = self.measurement
        if measurement is None:
            return False
        is_time_up = measurement.seconds >= self._runner.trial_s
        return measurement.is_settled(self._best_rate) or (is_time_up and measurement.has_range)

    def _ending_without_steps(self) -> Ending | None:
        """Return how the trial ends if no more steps will be reported, or None if more may come.

        None will come if the job has stalled, or if gputop's probe inside the job is missing or has switched itself
        off. A job that stalls after some steps were timed still counts as measured.
        """
        log = self._meter.log
        silent_s = time.monotonic() - (log.stepped_at_s or self.began_s)
        if silent_s > self._stall_timeout_s:
            return Ending("ok" if self._rank_measurements else "no-steps", f"no step for {units.duration(silent_s)}")
        if not log.probes and self._is_probe_missing():
            return Ending("no-steps", NO_PROBE)
        for probe in log.probes:
            if probe.facts.fault:
                return Ending("no-steps", f"the probe switched itself off: {probe.facts.fault}")
        return None

    def _is_probe_missing(self) -> bool:
        """Return whether PyTorch has run without gputop's step-timing probe for several checks in a row.

        One check is not enough, since a wrapper script may import PyTorch briefly. Checks are a few seconds apart.
        """
        now_s = time.monotonic()
        if now_s - self._probe_checked_s > PROBE_CHECK_INTERVAL_S:
            self._probe_checked_s = now_s
            if self._process.runs_torch_without_probe():
                self._checks_without_probe += 1
            else:
                self._checks_without_probe = 0
        return self._checks_without_probe >= PROBE_CHECKS

    def _ending_after_exit(self) -> Ending:
        """Work out from its exit status and output how a command that has exited by itself ended."""
        self._process.tree.end()
        status, output, log = self._process.tree.command_status, self._process.output(), self._meter.log
        if not status and self._rank_measurements:
            return Ending("ok", "the script finished", script_finished=True)
        if cause := failure.out_of_memory_cause(status, output):
            return Ending("out-of-memory", cause)
        if status:
            return Ending("crashed", failure.crash_cause(status, output))
        if not log.probes:
            return Ending("no-steps", NO_PROBE)
        steps = units.count(log.most("steps") or 0, "step")
        return Ending("no-steps", log.facts.fault or f"it finished after {steps}, and the first few are not timed")

    def result(self, ending: Ending) -> Trial:
        """Return the trial's record: with its throughput if it was measured, and otherwise the end of its output."""
        log = self._meter.log
        trial = Trial(
            self._setting,
            ending.outcome,
            memory_bytes=self.memory_bytes,
            facts=log.facts if log.probes else None,
            cause=ending.cause,
            script_finished=ending.script_finished,
        )
        if ending.outcome != "ok":
            return trial._replace(log_tail=failure.log_tail(self._process.output()))
        measurement = sum_ranks(self._rank_measurements)
        return trial._replace(
            throughput=measurement.throughput,
            has_range=measurement.has_range,
            settled=measurement.is_settled(self._best_rate),
            steps=measurement.steps,
            samples_per_step=measurement.samples_per_step,
            ranks=len(self._rank_measurements),
        )
