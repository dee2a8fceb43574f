"""Follow one step counter in a job's output, such as a progress bar, through its epochs."""

from gputop.collectors.jobs.progress.program import Program
from gputop.collectors.jobs.progress.rate import RateMeter
from gputop.collectors.jobs.progress.step_lines import StepLine
from gputop.samples.progress import OPTIMIZER_STEPS

LEAST_PLAIN_ADVANCES = 3  # before a counter is believed whose lines say nothing of training
LEAST_PLAIN_TOTAL = 10  # "Step 2/3" is a stage of a pipeline
MAX_STEP = 2**48
_UNBUFFERED_FORMS = ("bar", "torchtune", "lightning", "keras", "ultralytics", "megatron", "timm")


class StepCounter:
    """The lines of one form in a job's output, as a step that counts from the start of training."""

    def __init__(self, line: StepLine, program: Program) -> None:
        self.line, self._program = line, program
        self.meter = RateMeter()
        self.advances = 0
        self.stride = 1  # the steps from one line to the next
        self.says_training = line.says_training
        self.has_restarted = False  # it began again after reaching its total, so it counts within an epoch
        self.is_current = False  # it is known to be of this run of the job, and not of an earlier one
        self.stepped_at_s: float | None = None
        self.longest_gap_s: float | None = None
        self._is_time_exact = False
        self._scope = line.scope
        self._first_epoch = 0 if line.epoch == 0 else line.first_epoch
        self._earlier_steps = 0  # those of the epochs that it has completed, if its lines do not number them
        self._note_step_time(line)

    def add(self, line: StepLine) -> bool:
        """Take the counter's next line, and return whether it shows a new step."""
        before = self.line
        self.says_training |= line.says_training
        if (line.epoch, line.step) == (before.epoch, before.step) or self._is_from_slower_rank(line):
            return False
        if line.step == 0 and line.epoch is not None and line.epoch == before.epoch and self.has_reached_total:
            return False  # Lightning empties its bar before it gives it the next epoch's label
        if line.epoch != before.epoch:
            self._begin_epoch(line)
        elif line.step < before.step:
            self._begin_again()
        else:
            self.stride = line.step - before.step
            self._note_step_time(line)
        self.line = line
        self.advances += 1
        return True

    def _is_from_slower_rank(self, line: StepLine) -> bool:
        """Return whether a line repeats a step that another rank has already passed."""
        before = self.line
        if not self._program.has_several_ranks:
            return False
        if line.epoch is not None and before.epoch is not None and line.epoch != before.epoch:
            return line.epoch == before.epoch - 1
        steps_back = before.step - line.step
        if line.total and line.epoch is None and steps_back < 0 and self.has_restarted:
            steps_back += line.total  # it may be from the end of the epoch before
        return 0 < steps_back <= 2 * self.stride and steps_back < (line.total or before.step) / 2

    def _note_step_time(self, line: StepLine) -> None:
        """Keep the time of a step as the line states it, or else as its timestamp and the one before imply."""
        step_s, before_s = line.step_s, self.line.clock_s
        if step_s is None and line.clock_s is not None and before_s is not None:
            step_s = (line.clock_s - before_s) / self.stride
        if step_s and step_s > 0:
            self.meter.stated_step_s.append(step_s)

    def _begin_epoch(self, line: StepLine) -> None:
        """Learn from the first line of another epoch what the step counts within, and how epochs are numbered."""
        before, numbering = self.line, (self._first_epoch, self._scope or "epoch")
        is_next = before.epoch is not None and line.epoch is not None and line.epoch > before.epoch
        if is_next and not line.scope and line.step <= before.step:
            self._scope = "epoch"
        elif is_next and not self._scope and line.step - before.step <= 2 * self.stride and line.form != "bar":
            self._scope = "job"
        if line.epoch == 0:
            self._first_epoch = 0
        elif self._first_epoch is None:
            self._first_epoch = line.first_epoch
        self._earlier_steps = 0
        is_continuous = self._scope == "job" or (self.has_reached_total and line.total == before.total)
        if not (is_next and is_continuous and numbering == (self._first_epoch, self._scope)):
            self.meter.restart()

    def _begin_again(self) -> None:
        """Handle a step that went back: a new epoch if the counter had reached its total, and else a new run."""
        if self.has_reached_total and self._scope != "job" and not self._is_trainers_bar:
            self.has_restarted = True
            self._earlier_steps += self.line.total or 0
        else:
            self.forget_earlier_epochs()

    def forget_earlier_epochs(self) -> None:
        """Count from the start of the present epoch, because the steps before it are unknown or another run's."""
        self._earlier_steps = 0
        self.meter.restart()

    def forget_earlier_runs(self) -> None:
        """Drop the restarts so far, since each may have been another run. Without epochs, each certainly was."""
        self.forget_earlier_epochs()
        self.has_restarted &= not self._program.has_no_epochs

    def mark_written(self, time_s: float, is_exact: bool) -> None:
        """Record when the latest step was written. `is_exact` is False if it may have been long before."""
        if self._is_time_exact and self.stepped_at_s is not None:
            self.longest_gap_s = max(self.longest_gap_s or 0, time_s - self.stepped_at_s)
        self.stepped_at_s, self._is_time_exact, self.is_current = time_s, is_exact, True
        if is_exact and not self.line.form.startswith("event"):  # an event has a time of its own, which the meter has
            self.meter.add(time_s, self.step)

    @property
    def usual_gap_s(self) -> float | None:
        """The longest time between two writes of a step.

        Until two were seen, it is known only for a progress bar, whose output is never held back in a buffer.
        """
        if self.longest_gap_s is None and self.line.form in _UNBUFFERED_FORMS and self.meter.stated_step_s:
            return self.stride * max(self.meter.stated_step_s)
        return self.longest_gap_s

    @property
    def _is_trainers_bar(self) -> bool:
        return self._program.is_trainer and self.line.form == "bar" and self.line.epoch is None

    @property
    def has_reached_total(self) -> bool:
        """Whether the latest line is the last that is due before the counter's total, or nearly so."""
        return self.line.total is not None and self.line.step + 2 * self.stride >= self.line.total

    @property
    def is_believable(self) -> bool:
        """Whether the lines are more than a mention of a step, such as "batch 32" among the settings."""
        line = self.line
        if max(self.step, self.total_steps or 0) > MAX_STEP:
            return False
        if line.form == "bar" or line.counts == OPTIMIZER_STEPS or (self.says_training and line.total):
            return True
        if self.says_training:
            return self.advances > 0
        return self.advances >= LEAST_PLAIN_ADVANCES and (line.total or LEAST_PLAIN_TOTAL) >= LEAST_PLAIN_TOTAL

    @property
    def counts(self) -> str | None:
        return OPTIMIZER_STEPS if self._is_trainers_bar else self.line.counts

    @property
    def _epoch_base(self) -> int:
        """The number of the first epoch. It is taken to be 1, unless an epoch 0 was seen or the program is known."""
        if self._first_epoch is not None:
            return self._first_epoch
        return 0 if self._program.is_lightning else 1

    @property
    def step(self) -> int:
        """The steps since the start of training, or since that of the epoch if the earlier ones cannot be counted."""
        line = self.line
        if line.epoch is not None and line.total and self._scope != "job":
            return max(line.epoch - self._epoch_base, 0) * line.total + line.step
        return self._earlier_steps + line.step

    @property
    def total_steps(self) -> int | None:
        """The steps of the whole job, if the output or the command line tells."""
        total = self._total_over_epochs() if self.line.epoch is not None and self._scope != "job" else self._own_total()
        return total if total and total >= self.step else None

    def _own_total(self) -> int | None:
        """Return the total of a counter that does not count within a numbered epoch, if it is the whole job's."""
        line, program = self.line, self._program
        if self._scope == "job" or self._is_trainers_bar:
            return line.total or program.max_steps
        if self._scope == "epoch" or self.has_restarted:
            return None
        if line.form == "bar":
            return line.total if program.has_one_bar or line.total == program.max_steps else None
        return line.total if program.epochs in (None, 1) else None

    def _total_over_epochs(self) -> int | None:
        """Return the steps of all epochs, or None if their number is unknown or a limit on steps may end them."""
        line, program = self.line, self._program
        if not line.total or program.max_steps or self._may_count_whole_job():
            return None
        if line.last_epoch is None:
            return program.epochs and program.epochs * line.total
        # Programs that are known to count from 0 show the last epoch's number. Others show how many there are.
        shows_last_number = line.first_epoch == 0 and line.form != "imagenet"
        return (line.last_epoch + shows_last_number) * line.total

    def _may_count_whole_job(self) -> bool:
        """Return whether a line such as "epoch 3/10 step 1200/5000" may be counting the steps of all epochs."""
        line = self.line
        if self._scope or line.form == "bar" or line.epoch is None or not line.total:
            return False
        epochs = line.last_epoch or self._program.epochs or 1
        return epochs > 1 and line.epoch - 1 <= epochs * line.step / line.total <= line.epoch + 1
