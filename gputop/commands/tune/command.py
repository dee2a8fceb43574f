"""The course of `gputop tune`: announce the search, run trials until it is over, and report the result."""

import argparse
import contextlib
import json
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from pathlib import Path

from gputop import units
from gputop.cli.context import CommandContext, print_json
from gputop.cli.progress import Progress
from gputop.cli.watching import STOP_SIGNALS
from gputop.commands.tune.flags import BUDGET_S, search_space
from gputop.commands.tune.json_result import tune_json
from gputop.commands.tune.machine import Machine
from gputop.commands.tune.runner import TrialRunner
from gputop.commands.tune.search import next_setting
from gputop.commands.tune.space import ACCUMULATION, SearchSpace, Setting, fill_placeholders, placeholders, shell_line
from gputop.commands.tune.text import progress_text, trial_summary, tune_text
from gputop.commands.tune.throughput import Measurement
from gputop.commands.tune.tuning import Tuning
from gputop.errors import GputopError
from gputop.privacy.redact import printable
from gputop.recording.snapshot.export import atomic_write
from gputop.render.lines import wrap
from gputop.render.palette import Appearance
from gputop.render.terminal import print_lines, text_width

PAUSE_S = 4  # in a terminal, to read the warning and press Ctrl-C
# A trial is stuck once it has made no step for both this many times the longest trial, and this share of the time left.
STALL_FACTOR, STALL_BUDGET_SHARE = 5, 0.5
WARNING = (
    "Each trial runs your real script and then interrupts it, side effects included: it may write or overwrite "
    "checkpoints and logs, and start runs in experiment trackers."
)


def tune(args: argparse.Namespace) -> int:
    """Search for the best setting, write the result, and return the exit status. The flags have been checked."""
    appearance = CommandContext.of(args).appearance
    if args.output == Path("-"):
        args.output, args.json = None, True
    if args.output:
        _check_output(args.output, args.force)
    machine = Machine()
    space_for_ranks = partial(search_space, args, machine.cores, machine.lowest_compute_capability())
    tuning = Tuning(args.words, space_for_ranks(1), global_batch=args.global_batch)
    budget_s = args.budget or args.duration or BUDGET_S
    _announce(tuning, machine, budget_s, appearance)
    if not args.yes:
        _pause_in_terminal(appearance)
    with _recording_signals() as signals:
        runner = TrialRunner(machine, args.memory_limit, args.trial_time, time.monotonic() + budget_s, signals)
        _search(tuning, runner, appearance, space_for_ranks)
        _write_result(tuning, args, appearance, signals)
    if tuning.error and not args.json:
        raise tuning.error
    if tuning.ended == "signal":
        return 128 + signals[0]
    return tuning.error.exit_status if tuning.error else 0


def _check_output(path: Path, force: bool) -> None:
    """Raise an error now, and not after the trials, if the result could not be written to this path."""
    if path.is_dir():
        raise GputopError("cannot-write", f"Cannot write {path}: it is a folder.")
    with contextlib.suppress(CancelledError), atomic_write(path, force):
        raise CancelledError  # abandons the write, which leaves the file as it was


@contextlib.contextmanager
def _recording_signals() -> Iterator[list[int]]:
    """Yield a list that stop signals are added to. They raise nothing, so none can cut short a trial's clean-up."""
    received: list[int] = []
    previous_handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in STOP_SIGNALS
        if signal.getsignal(number) != signal.SIG_IGN  # one that is ignored, as under nohup, stays so
    }
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _print_status(appearance: Appearance, text: str, indent: str = "") -> None:
    """Print a message on standard error. In a terminal it is wrapped, with `indent` before its later rows."""
    rows = wrap(text, text_width() - 1 - len(indent)) if sys.stderr.isatty() else [text]
    with contextlib.suppress(OSError):
        print(appearance.text(f"\n{indent}".join(map(printable, rows))), file=sys.stderr, flush=True)


def _announce(tuning: Tuning, machine: Machine, budget_s: float, appearance: Appearance) -> None:
    """Say what will be searched, and warn of side effects and of GPUs that another job is using."""
    space = tuning.space
    ranges = [f"batch {space.batches[0]} to {space.batches[-1]}"] if space.batches else []
    ranges += [f"{choices.name} {', '.join(choices.values)}" for choices in space.others]
    _print_status(appearance, f"Searching {'; '.join(ranges)}, for at most {units.duration(budget_s)}.")
    for name in placeholders(tuning.template):
        if name not in space.names:
            flag = "--global-batch N" if name == ACCUMULATION else f"--try {name}=A,B"
            _print_status(appearance, f"{{{name}}} stays as it is. {flag} would give it values.")
    _print_status(appearance, WARNING)
    if busy := machine.busy_at_start():
        consequence = "Trials there will slow it, and be slowed by it."
        _print_status(appearance, f"{units.gpus_are(busy)} in use by another job. {consequence}")


def _pause_in_terminal(appearance: Appearance) -> None:
    """If someone is at a terminal, give them a few seconds to cancel."""
    if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        _print_status(
            appearance, f"Starting in {PAUSE_S} s. Ctrl-C cancels; during the trials, it shows the result so far."
        )
        time.sleep(PAUSE_S)


def _search(
    tuning: Tuning, runner: TrialRunner, appearance: Appearance, space_for_ranks: Callable[[int], SearchSpace]
) -> None:
    """Run trials until none is worth running, the search fails, a signal comes or the time is up.

    The job is taken to have one rank. If a trial shows more and they share a global batch, the search starts again.
    """
    began_s, machine = time.monotonic(), runner.machine
    busy = set(machine.busy_at_start())
    while not tuning.error and (setting := next_setting(tuning.space, tuning.trials, tuning.memory_budget)):
        shortest_s = min((trial.seconds for trial in tuning.measured), default=0)
        if runner.must_stop(needed_s=shortest_s / 2):  # too little time is left for even half of a trial
            tuning.ended = runner.stop_reason
            break
        _run_trial(setting, tuning, runner, appearance)
        if ranks := tuning.unexpected_ranks:
            _print_status(appearance, f"The job has {ranks} ranks, which share the global batch. Starting again.")
            tuning.space, tuning.trials = space_for_ranks(ranks), []
        tuning.memory_budget = runner.memory_budget
        tuning.uses_host_memory = machine.uses_host_memory(runner.probe_facts)
        busy.update(machine.busy_between_trials())
        if runner.must_stop() and not tuning.error:
            tuning.ended = runner.stop_reason
            break
    tuning.busy_gpus = [gpu.device.index for gpu in machine.gpus(runner.probe_facts) if gpu.device.index in busy]
    tuning.seconds = time.monotonic() - began_s
    tuning.fail_if_nothing_measured()


def _stall_timeout_s(tuning: Tuning, runner: TrialRunner) -> float:
    """Return how long the next trial may go without a step. Until one has been measured, there is no limit."""
    longest_s = max((trial.seconds for trial in tuning.measured), default=math.inf)
    return max(STALL_FACTOR * longest_s, STALL_BUDGET_SHARE * (runner.deadline_s - time.monotonic()))


def _run_trial(setting: Setting, tuning: Tuning, runner: TrialRunner, appearance: Appearance) -> None:
    """Run one trial with a progress line, add it to `tuning`, and print how it went."""
    name = f"Trial {len(tuning.trials) + 1}, {tuning.space.label(setting)}"
    began_s, progress = time.monotonic(), Progress(appearance)

    def show_progress(measurement: Measurement | None, memory_bytes: int | None) -> None:
        state = progress_text(measurement, memory_bytes, appearance.ascii)
        with contextlib.suppress(OSError):
            progress.show(None, printable(f"{name}: {state}, {units.elapsed(time.monotonic() - began_s)}"))

    if not sys.stderr.isatty():
        _print_status(appearance, f"{name}: starting")
    recommendation = tuning.recommendation
    best_rate = recommendation.fastest.rate if recommendation else 0
    command = fill_placeholders(tuning.template, tuning.space.values(setting))
    tuning.add(runner.run(setting, command, best_rate, _stall_timeout_s(tuning, runner), show_progress))
    with contextlib.suppress(OSError), progress:  # leaving the block wipes the progress line
        trial = tuning.trials[-1]  # `tuning.add` may have changed the trial's outcome
    _print_status(appearance, f"{name}: {trial_summary(tuning, trial)}", "  ")
    ran_out_of_time = trial.outcome == "stopped" and not runner.signals
    if trial.is_broken or ran_out_of_time:
        with contextlib.suppress(OSError):
            sys.stderr.writelines(appearance.text(f"  │ {line}\n") for line in trial.log_tail)


def _write_result(tuning: Tuning, args: argparse.Namespace, appearance: Appearance, signals: list[int]) -> None:
    """Write the --output file, if any, and print the result even if that fails."""
    try:
        if args.output:
            with atomic_write(args.output, args.force) as draft:
                draft.write_text(json.dumps(tune_json(tuning), indent=2) + "\n")
    finally:
        try:
            _print_result(tuning, appearance, args.json)
        except OSError:
            if signal.SIGHUP not in signals:  # after a hang-up the terminal is gone, and that is no error
                raise


def _print_result(tuning: Tuning, appearance: Appearance, as_json: bool) -> None:
    """Print the JSON, or the text followed by the recommended command. A single failed trial gets no text."""
    if as_json:
        print_json(tune_json(tuning))
    elif tuning.measured or len(tuning.trials) > 1:
        _print_status(appearance, "")
        print_lines(tune_text(tuning, text_width()), appearance)
        if recommendation := tuning.recommendation:  # printed unwrapped and unstyled, so that it can be pasted
            print(f"\n{shell_line(tuning.command(recommendation.trial))}")
        sys.stdout.flush()
