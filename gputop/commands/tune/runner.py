"""One trial: run the command until its throughput has settled, it fails, or its time is up."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gputop import units
from gputop.commands.tune import failure
from gputop.commands.tune.machine import Machine
from gputop.commands.tune.settling import FEWEST_SLOTS, Measure, Meter, together
from gputop.commands.tune.space import Setting
from gputop.commands.tune.trial import Outcome, Room, Trial
from gputop.commands.tune.trial_process import Child, started
from gputop.samples import ProbeFacts

POLL_S = 0.1
GRACE_S, SHORT_GRACE_S = 4.0, 0.5  # for a script to end by itself; less when it is taking too much memory
LOOK_FOR_PROBE_S, UNPROBED_LOOKS = 3.0, 4  # a wrapper's brief look at torch's version is not the job
NO_PROBE = (
    "no probe reported from it. The probe needs a Python process on this machine that runs a PyTorch model, "
    "and keeps PYTHONPATH and GPUTOP_FEED: `python -I`, `-E` and `-S`, `env -i`, sudo and containers drop them"
)
Ending = tuple[Outcome, str | None]


@dataclass
class Runner:
    machine: Machine
    limit_bytes: float | None = None
    trial_s: float = 20  # of timed steps, after which a trial ends unsettled
    until_s: float = math.inf  # by the monotonic clock
    signals: Sequence[int] = ()  # those received so far
    show: Callable[[Measure | None, int | None], None] = lambda *_: None
    facts: ProbeFacts | None = field(default=None, init=False)  # the latest that name a device

    @property
    def room(self) -> Room:
        there = self.machine.room(self.facts)
        return Room(self.limit_bytes) if 0 < (self.limit_bytes or 0) < (there.limit_bytes or math.inf) else there

    def run(self, setting: Setting, command: Sequence[str], best: float = 0, patience_s: float = math.inf) -> Trial:
        """A trial that is far behind the `best` throughput ends sooner. One with no step for `patience_s` is stuck."""
        with started(command) as child:
            watch = _Watch(self, child, setting)
            while (ending := watch.look(best, patience_s)) is None:
                time.sleep(POLL_S)
            trial = watch.trial(ending, best)
            child.end(SHORT_GRACE_S if ending[0] == "out-of-memory" else GRACE_S, lambda: len(self.signals) > 1)
            return trial._replace(seconds=time.monotonic() - watch.began_s)


class _Watch:
    def __init__(self, runner: Runner, child: Child, setting: Setting) -> None:
        self._runner, self._child, self._setting = runner, child, setting
        self._meter = Meter(setting.batch)
        self._ranks: list[Measure] = []
        self._host_bytes = 0
        self.began_s = self._looked_s = time.monotonic()
        self._unprobed = 0

    @property
    def _memory_bytes(self) -> int | None:
        log = self._meter.log
        if self._runner.machine.is_on_host(self._runner.facts):
            return max(self._host_bytes, log.most("rss_peak_bytes") or 0) or None
        return log.most("reserved_peak_bytes") or log.most("allocated_peak_bytes")

    def look(self, best: float, patience_s: float) -> Ending | None:
        runner, child, log = self._runner, self._child, self._meter.log
        now, has_ended = time.monotonic(), child.has_ended
        if sum(self._meter.add(now, probe) for probe in child.probes()):
            self._ranks = self._meter.measures()
        if log.probes and log.facts.device:
            runner.facts = log.facts
        if runner.machine.is_on_host(runner.facts) or not runner.facts:
            self._host_bytes = child.host_peak_bytes()
        runner.show(together(self._ranks) if self._ranks else None, self._memory_bytes)

        room = runner.room
        if room.limit_bytes and room.source != "gpu" and (self._memory_bytes or 0) > room.limit_bytes:
            return "out-of-memory", "over the limit" if room.source == "flag" else "the host's memory was nearly gone"
        if log.total("out_of_memory_errors"):
            return "out-of-memory", "an allocation failed"
        if has_ended:
            return self._own_ending()
        if self._is_done(best):
            return "ok", None
        if runner.signals or now >= runner.until_s:
            enough = self._ranks and together(self._ranks).slots >= FEWEST_SLOTS
            return "ok" if enough else "stopped", "interrupted" if runner.signals else "the budget ran out"
        if (silent_s := now - (log.stepped_at_s or self.began_s)) > patience_s:
            return "ok" if self._ranks else "no-steps", f"no step for {units.duration(silent_s)}"
        if not log.probes and self._lacks_probe(now):
            return "no-steps", NO_PROBE
        fault = next((probe.facts.fault for probe in log.probes if probe.facts.fault), None)
        return ("no-steps", f"the probe switched itself off: {fault}") if fault else None

    def _is_done(self, best: float) -> bool:
        if not self._ranks:
            return False
        all_ranks = together(self._ranks)
        return all_ranks.is_settled(best) or (
            all_ranks.seconds >= self._runner.trial_s and all_ranks.slots >= FEWEST_SLOTS
        )

    def _lacks_probe(self, now: float) -> bool:
        if now - self._looked_s > LOOK_FOR_PROBE_S:
            self._looked_s = now
            self._unprobed = self._unprobed + 1 if self._child.runs_torch_unprobed() else 0
        return self._unprobed >= UNPROBED_LOOKS

    def _own_ending(self) -> Ending:
        self._child.end(0)
        status, output, log = self._child.status, self._child.log(), self._meter.log
        if not status and self._ranks:
            return "ok", "the script finished"
        if how := failure.out_of_memory(status, output):
            return "out-of-memory", how
        if status:
            return "crashed", failure.crash_cause(status, output)
        if not log.probes:
            return "no-steps", NO_PROBE
        steps = units.count(log.most("steps") or 0, "step")
        return "no-steps", log.facts.fault or f"it finished after {steps}, and the first few are not timed"

    def trial(self, ending: Ending, best: float) -> Trial:
        (outcome, cause), log = ending, self._meter.log
        trial = Trial(self._setting, outcome, None, self._memory_bytes, cause=cause)
        trial = trial._replace(facts=log.facts if log.probes else None)
        if outcome != "ok":
            return trial._replace(log_tail=failure.tail(self._child.log()))
        measure = together(self._ranks)
        return trial._replace(
            throughput=measure.throughput,
            has_range=measure.slots >= FEWEST_SLOTS,
            settled=measure.is_settled(best),
            steps=measure.steps,
            samples_per_step=measure.samples_per_step,
            ranks=len(self._ranks),
        )
