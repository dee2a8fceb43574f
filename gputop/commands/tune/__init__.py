"""gputop tune: measure which batch size, and what else, is fastest."""

import argparse
import contextlib
import json
import math
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from pathlib import Path

from gputop import units
from gputop.cli.progress import Progress
from gputop.cli.setup import CommandContext, print_json
from gputop.cli.sources import STOP_SIGNALS
from gputop.commands.tune import text as output
from gputop.commands.tune.flags import BUDGET_S, add_arguments, check, space_of
from gputop.commands.tune.machine import Machine
from gputop.commands.tune.runner import Runner
from gputop.commands.tune.search import next_setting
from gputop.commands.tune.settling import Measure
from gputop.commands.tune.space import Setting, filled, placeholders
from gputop.commands.tune.tuning import Tuning
from gputop.errors import GputopError
from gputop.privacy.redact import printable
from gputop.recording.snapshot.export import whole_or_not_at_all
from gputop.render.lines import wrap
from gputop.render.palette import Appearance
from gputop.render.terminal import print_lines, text_width

SHARED_FLAGS = ()

__all__ = ["add_arguments", "run"]

PAUSE_S = 4  # in a terminal, to read the warning and press Ctrl-C
# A trial is stuck once it has made no step for both this many times the longest trial, and this share of the time left.
PATIENCE, PATIENT_SHARE = 5, 0.5
WARNING = (
    "Each trial runs your real script and then interrupts it, side effects included: it may write or overwrite "
    "checkpoints and logs, and start runs in experiment trackers."
)


def run(args: argparse.Namespace) -> int:
    check(args)
    look, path = CommandContext.of(args).look, None if args.output == Path("-") else args.output
    args.json |= args.output == Path("-")
    if path:
        _check_output(path, args.force)
    machine = Machine()
    capabilities = (gpu.device.compute_capability for gpu in machine.gpus())
    tuning = Tuning(args.words, space_of(args, machine.cores, min(filter(None, capabilities), default=None)))
    budget_s = args.budget or args.duration or BUDGET_S
    _announce(tuning, machine, budget_s, look)
    if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty() and not args.yes:
        _say(look, f"Starting in {PAUSE_S} s. Ctrl-C cancels now, and later ends with what has been measured.")
        time.sleep(PAUSE_S)
    with _collected_signals() as signals:
        runner = Runner(machine, args.memory_limit, args.trial_time, time.monotonic() + budget_s, signals)
        _search(tuning, runner, look)
        try:
            if path:
                with whole_or_not_at_all(path, args.force) as draft:
                    draft.write_text(json.dumps(output.tune_json(tuning), indent=2) + "\n")
        finally:
            with contextlib.suppress(*[OSError] * (signal.SIGHUP in signals)):  # the terminal is gone
                _report(tuning, look, args.json)
    if tuning.error and not args.json:
        raise tuning.error
    return 128 + signals[0] if tuning.ended == "signal" else tuning.error.exit_status if tuning.error else 0


def _check_output(path: Path, force: bool) -> None:
    """A bad name should fail now, and not after the trials."""
    if path.is_dir():
        raise GputopError("cannot-write", f"Cannot write {path}: it is a folder.")
    with contextlib.suppress(CancelledError), whole_or_not_at_all(path, force):
        raise CancelledError  # leaves the file as it was


@contextlib.contextmanager
def _collected_signals() -> Iterator[list[int]]:
    """They are only noted, so that none can cut short the ending of a trial."""
    received: list[int] = []
    numbers = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _say(look: Appearance, text: str, indent: str = "") -> None:
    rows = wrap(text, text_width() - 1 - len(indent)) if sys.stderr.isatty() else [text]
    with contextlib.suppress(OSError):
        print(look.text(f"\n{indent}".join(map(printable, rows))), file=sys.stderr, flush=True)


def _announce(tuning: Tuning, machine: Machine, budget_s: float, look: Appearance) -> None:
    space = tuning.space
    parts = [f"batch {space.batches[0]} to {space.batches[-1]}"] if space.batches else []
    parts += [f"{choices.name} {', '.join(choices.values)}" for choices in space.others]
    _say(look, f"Searching {'; '.join(parts)}, for at most {units.duration(budget_s)}.")
    for name in placeholders(tuning.words):
        if name not in space.names:
            _say(look, f"{{{name}}} stays as it is. --try {name}=A,B would give it values.")
    _say(look, WARNING)
    if busy := machine.busy():
        _say(look, f"{units.gpus_are(busy)} in use by another job. Trials there will slow it, and be slowed by it.")


def _search(tuning: Tuning, runner: Runner, look: Appearance) -> None:
    began_s, machine = time.monotonic(), runner.machine
    busy = set(machine.busy())
    while not tuning.error and (setting := next_setting(tuning.space, tuning.trials, tuning.room)):
        shortest_s = min((trial.seconds for trial in tuning.measured), default=0)
        if not runner.signals and time.monotonic() + shortest_s / 2 < runner.until_s:
            _try(setting, tuning, runner, look)
            tuning.room, tuning.on_host = runner.room, machine.is_on_host(runner.facts)
            busy.update(machine.busy(again=True))
            if not runner.signals and time.monotonic() < runner.until_s:
                continue
        if not tuning.error:
            tuning.ended = "signal" if runner.signals else "budget"
        break
    tuning.busy_gpus = [gpu.device.index for gpu in machine.gpus(runner.facts) if gpu.device.index in busy]
    tuning.seconds = time.monotonic() - began_s
    tuning.conclude()


def _try(setting: Setting, tuning: Tuning, runner: Runner, look: Appearance) -> None:
    name, began_s = f"Trial {len(tuning.trials) + 1}, {tuning.space.label(setting)}", time.monotonic()
    longest_s = max((trial.seconds for trial in tuning.measured), default=math.inf)
    best = verdict.best.rate if (verdict := tuning.verdict) else 0
    progress = Progress(look)

    def show(measure: Measure | None, memory_bytes: int | None) -> None:
        state = "waiting for its first steps"
        if measure:
            value, _, high = measure.throughput
            state = f"{units.three_digits(value)}/s" + f" ±{high / value - 1:.1%}" * (high > value and not look.ascii)
        taken = f", {units.size(memory_bytes)}" * bool(memory_bytes)
        with contextlib.suppress(OSError):
            progress.show(None, printable(f"{name}: {state}{taken}, {units.elapsed(time.monotonic() - began_s)}"))

    runner.show = show
    if not sys.stderr.isatty():
        _say(look, f"{name}: starting")
    command = filled(tuning.words, tuning.space.values(setting))
    tuning.add(
        runner.run(setting, command, best, max(PATIENCE * longest_s, PATIENT_SHARE * (runner.until_s - began_s)))
    )
    with contextlib.suppress(OSError), progress:  # wipes its line
        trial = tuning.trials[-1]
    if trial.rate:
        said = [f"{output.speed(trial)[0]} {tuning.unit}/s", output.outcome(trial)]
        said.insert(1, output.memory(trial) * bool(trial.memory_bytes))
    else:
        said = [output.outcome(trial) + f" ({trial.cause})" * (not tuning.error)]
    _say(look, f"{name}: {', '.join(filter(None, said))}, {units.duration(trial.seconds)}", "  ")
    if trial.outcome in ("crashed", "no-steps") or (trial.outcome == "stopped" and not runner.signals):
        with contextlib.suppress(OSError):
            sys.stderr.writelines(look.text(f"  │ {line}\n") for line in trial.log_tail)


def _report(tuning: Tuning, look: Appearance, as_json: bool) -> None:
    if as_json:
        print_json(output.tune_json(tuning))
    elif tuning.measured or len(tuning.trials) > 1:
        _say(look, "")
        print_lines(output.tune_text(tuning, text_width()), look)
        if tuning.verdict:  # as it is to be pasted, whatever the look
            print(f"\n{output.for_the_shell(tuning.command(tuning.verdict.knee))}")
        sys.stdout.flush()
