"""Follow one of a job's outputs: its step counters, its loss, and its last words."""

import math
import re
from collections.abc import Hashable

from gputop.collectors.jobs.progress.counter import MAX_STEP, StepCounter
from gputop.collectors.jobs.progress.ending import LastWords
from gputop.collectors.jobs.progress.event_files import tensorboard_steps, wandb_steps
from gputop.collectors.jobs.progress.outputs import Output, Written
from gputop.collectors.jobs.progress.program import Program
from gputop.collectors.jobs.progress.step_lines import Epoch, StepLine, parse_loss, parse_step

MAX_LINE_CHARS, MAX_RAW_LINE_CHARS = 1000, 4000  # the second with its escape codes
MANY_REDRAWS, REDRAWS_PER_PARSED = 64, 20  # an attached job's bar is redrawn less often between two reads
MAX_COUNTERS = 16
LEAST_NAN_LOSSES = 3  # in a row. With fp16, a few steps overflow and are skipped
REPLACED_AFTER_S = 600  # a counter that has stood still for this long, while another moves, is of an earlier stage
WRAPPED_LINES = 2  # onto which Lightning's bar may wrap its metrics in a narrow pane
EVENT_POINTS_APART_S = 1
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\0\b\ufeff]")
_TRAINING_METRICS = re.compile(r"[{]|[Tt]rain|^[Ll]oss")  # a line with no step whose loss may be that of training
_CURSOR_UP = "\x1b[A"  # ends the line of a tqdm bar that is drawn below another


class Log:
    """What has been learned from one output."""

    def __init__(self, output: Output, program: Program) -> None:
        self.output, self._program = output, program
        self.is_readable = True
        self.wrote_at_s: float | None = None
        self._parse_events = None
        if "tfevents" in output.name or output.name.endswith(".wandb"):
            self._parse_events = wandb_steps if output.name.endswith(".wandb") else tensorboard_steps
        self._has_been_read = self._skipped_redraws = False
        self.forget()

    def forget(self) -> None:
        """Drop all that was learned, because it was or may have been written by another job."""
        self.last_words = LastWords()
        self._counters: dict[Hashable, StepCounter] = {}
        self._epoch: Epoch | None = None
        self._unfinished_line = b""
        self._latest_step = 0
        self._nan_steps: list[int] = []  # at which the latest losses were logged, if those were not finite

    @property
    def is_text(self) -> bool:
        return self._parse_events is None

    @property
    def nan_since_step(self) -> int | None:
        return self._nan_steps[0] if len(self._nan_steps) >= LEAST_NAN_LOSSES else None

    @property
    def counter(self) -> StepCounter | None:
        """The counter of the training steps. Of several, it is the one that says most, or else the longest."""
        counters = [counter for counter in self._counters.values() if counter.is_current and counter.is_believable]
        running = [counter for counter in counters if not self._is_replaced(counter, counters[-1])]
        return max(running, key=_merit, default=None)

    def _is_replaced(self, counter: StepCounter, latest: StepCounter) -> bool:
        """Return whether a counter is of an earlier stage of the job than `latest`, the one that moved last."""
        if counter is latest:
            return False
        if counter.line.step == counter.line.total and not (counter.says_training or counter.has_restarted):
            return True
        is_still = (latest.stepped_at_s or 0) - (counter.stepped_at_s or 0) > REPLACED_AFTER_S
        return is_still and latest.says_training >= counter.says_training

    def read(self, time_s: float) -> None:
        """Read what is new. The first read takes only those lines at the end that this run of the job wrote."""
        try:
            written = self.output.read(time_s)
        except OSError:
            self.is_readable = False
            return
        is_first, self._has_been_read, self.is_readable = not self._has_been_read, True, True
        if written is None or (is_first and written.time_s < self._program.started_s and not self.output.is_screen):
            return
        self.wrote_at_s = written.time_s
        if self._parse_events:
            self._add_events(written)
        elif is_first:
            self._add_tail(written)
        else:
            self._add_appended(written)

    def _add_tail(self, written: Written) -> None:
        """Take the text that was there when gputop began. An earlier run may have written any but its last lines."""
        moved, at_end = self._add_lines(written)
        is_own = self.output.is_own
        if not is_own and (not at_end or written.time_s < self._program.started_s):
            self.forget()
            return
        for counter in moved if is_own else at_end:
            if not is_own:
                counter.forget_earlier_runs()
            counter.mark_written(written.time_s, is_exact=counter in at_end[-1:] and not self.output.is_screen)

    def _add_appended(self, written: Written) -> None:
        """Take the text that was written since the last read."""
        if written.follows_gap:
            self._unfinished_line = b""
        for counter in self._add_lines(written)[0]:
            # A bar that starts again with no epoch in its label may have done so more often than was seen.
            may_hide_epochs = written.follows_gap or self.output.is_screen or self._skipped_redraws
            if may_hide_epochs and counter.has_restarted and counter.line.epoch is None:
                counter.forget_earlier_epochs()
            counter.mark_written(written.time_s, is_exact=True)

    def _whole_lines(self, written: Written) -> list[str]:
        """Return the new lines, and keep an unfinished one for the next read. A redrawn bar needs no line end."""
        data = self._unfinished_line + written.data
        end = max(data.rfind(b"\n"), data.rfind(b"\r"), 0)
        self._unfinished_line = data[end : end + MAX_RAW_LINE_CHARS]
        whole = data if self._unfinished_line.startswith(b"\r") else data[:end]
        lines, self._skipped_redraws = _split_lines(whole.decode(errors="replace"))
        return lines

    def _add_lines(self, written: Written) -> tuple[list[StepCounter], list[StepCounter]]:
        """Parse text. Return the counters that moved, and those that no other kind of line follows, the latest last."""
        moved: dict[StepCounter, None] = {}
        at_end: list[StepCounter] = []
        wrapped_lines_left = 0
        for raw_line in self._whole_lines(written):
            line = _ESCAPES.sub("", raw_line[-MAX_RAW_LINE_CHARS:])[:MAX_LINE_CHARS]
            if not line.strip():
                continue
            is_nested = raw_line.endswith(_CURSOR_UP)
            counter, has_moved = self._add_line(line, written.time_s, is_nested)
            if counter:
                at_end = [*(other for other in at_end if other is not counter), counter]
                wrapped_lines_left = WRAPPED_LINES if counter.line.form == "lightning" else 0
                if has_moved:
                    moved[counter] = None
            elif wrapped_lines_left:
                wrapped_lines_left -= 1
            elif not is_nested:
                at_end = []
        return list(moved), at_end

    def _add_line(self, line: str, time_s: float, is_nested: bool) -> tuple[StepCounter | None, bool]:
        """Parse one line. Return the counter that it shows, if any, and whether that has moved."""
        if self.last_words.add(line, time_s):
            return None, False
        found = parse_step(line)
        is_trainers_evaluation = is_nested and self._program.is_trainer
        counter, has_moved = None, False
        if isinstance(found, Epoch):
            self._epoch = found
        elif found and not is_trainers_evaluation:
            counter, has_moved = self._count(self._with_epoch(found))
        if not has_moved:
            self.last_words.look_for_sign(line)
        if found or (not is_nested and _TRAINING_METRICS.search(line)):
            self._note_loss(parse_loss(line), has_step=counter is not None)
        return counter, has_moved

    def _with_epoch(self, line: StepLine) -> StepLine:
        """Return a step with the epoch that was last announced, unless it has its own."""
        epoch = self._epoch
        if epoch is None or line.epoch is not None or line.scope == "job" or self._program.is_trainer:
            return line
        first_epoch = line.first_epoch if epoch.first is None else epoch.first
        return line._replace(epoch=epoch.number, last_epoch=epoch.last, first_epoch=first_epoch)

    def _count(self, line: StepLine) -> tuple[StepCounter, bool]:
        """Give a line to the counter of its form and total. Return that counter, and whether it has moved."""
        key = line.form, line.total
        counter = self._counters.get(key)
        has_moved = counter is None or counter.add(line)
        counter = counter or StepCounter(line, self._program)
        if has_moved:
            self._counters.pop(key, None)
            self._counters[key] = counter  # last, as the one that moved last
            if len(self._counters) > MAX_COUNTERS:
                del self._counters[min(list(self._counters)[:-1], key=lambda key: self._counters[key].advances)]
            if counter.advances:
                self.last_words.note_advance()
            self._latest_step = counter.step
        return counter, has_moved

    def _note_loss(self, loss: float | None, has_step: bool) -> None:
        """Count a loss that is not finite, once for each step if its line shows one."""
        if loss is None:
            return
        if math.isfinite(loss) or self._latest_step > MAX_STEP:
            self._nan_steps = []
        elif len(self._nan_steps) < LEAST_NAN_LOSSES and not (has_step and self._latest_step in self._nan_steps):
            self._nan_steps.append(self._latest_step)

    def _add_events(self, written: Written) -> None:
        """Take a part of a TensorBoard or W&B file, in which each step has its own time."""
        assert self._parse_events
        times_s: dict[StepCounter, float] = {}
        for name, time_s, step, loss in self._parse_events(written.data):
            if not (self._program.started_s - 1 <= time_s <= written.time_s + REPLACED_AFTER_S and step >= 0):
                continue
            counter, has_moved = self._count(StepLine(f"event {name}", step, says_training=loss is not None))
            if has_moved and time_s - times_s.get(counter, 0) >= EVENT_POINTS_APART_S:
                times_s[counter] = time_s
                counter.meter.add(time_s, step)
            self._note_loss(loss, has_step=True)
        for counter in times_s:
            counter.mark_written(written.time_s, is_exact=True)


def _split_lines(text: str) -> tuple[list[str], bool]:
    """Return the lines and the redraws of a text, and whether some were left out of a long series to save CPU."""
    lines, has_skipped = [], False
    for line in text.split("\n"):
        redraws = line.split("\r")
        if len(redraws) > MANY_REDRAWS:
            redraws, has_skipped = [*redraws[1:-1:REDRAWS_PER_PARSED], redraws[-1] or redraws[-2]], True
        lines += redraws
    return lines, has_skipped


def _merit(counter: StepCounter) -> tuple[bool, bool, int, int]:
    """Return a key by which the most likely counter of training steps sorts last."""
    return counter.total_steps is not None, counter.says_training, counter.line.total or 0, counter.advances
