"""The flags of `gputop tune`, their checks, and the search space that they describe."""

import argparse
import re
import shutil
from functools import partial
from pathlib import Path

from gputop.cli.flag_quantities import length_s, size_bytes
from gputop.cli.flag_values import number
from gputop.commands.tune import space
from gputop.commands.tune.space import ACCUMULATION, BATCH, Choices, SearchSpace
from gputop.errors import GputopError, usage_error

MAX_BATCH = 8192
BATCH_HEADROOM = 8  # without --max-batch, the search may go at least this many times past --min-batch and --batch
BUDGET_S, TRIAL_S = 900, 20
BUILT_IN_PLACEHOLDERS = (BATCH, "workers", "precision")
EXAMPLE = "gputop tune -- python train.py --batch-size {batch}"
EXAMPLES = f"""\
  {EXAMPLE}
  gputop tune --budget 5m --memory-limit 20G -- python train.py --bs={{batch}}
  gputop tune --global-batch 64 -- python train.py --bs {{batch}} --accum {{accum}}
  gputop tune --try amp=no,bf16 -- env AMP={{amp}} python train.py -j {{workers}}
"""
_EPILOG = """Trials run the real command, side effects included. In it, these are replaced:
  {batch}      from --min-batch to --max-batch
  {accum}      the steps of gradient accumulation that keep --global-batch
  {workers}    0, 1, 2, 4... up to the number of cores
  {precision}  fp32 and bf16, or fp16 on a card that has no bf16
  {NAME}       the values that --try gives it, which may be batch, workers or precision
"""


def _parse_try(text: str) -> tuple[str, list[str]]:
    """Return the placeholder's name and values from an argument such as "workers=2,4,8"."""
    name, _, values = text.partition("=")
    name = name.strip("{} ")
    if not values or not re.fullmatch(space.NAME_PATTERN, name):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name with its values, such as workers=2,4,8")
    return name, [value.strip() for value in values.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `gputop tune`."""
    parser.usage, parser.epilog = "%(prog)s [options] -- COMMAND...", _EPILOG
    add = parser.add_argument
    batch, seconds = number(int, 1, 10**9), partial(length_s, bare_unit="s")
    add("stray", nargs="*", help=argparse.SUPPRESS)  # a command given without --, which gets a helpful error
    about = f"the time for all trials: 90s, 10m, 1h (default: {BUDGET_S // 60}m)"
    add("--budget", metavar="TIME", type=seconds, help=about)
    about = "count a trial that uses more GPU memory (host memory, for a CPU job) as out of memory: 800M, 20G"
    add("--memory-limit", metavar="SIZE", type=size_bytes, help=about)
    about = "values for the placeholder {NAME}; repeat it for others"
    add("--try", dest="tries", metavar="NAME=A,B", type=_parse_try, action="append", default=[], help=about)
    add("--min-batch", metavar="N", type=batch, help="the smallest batch to try (default: 1)")
    add("--max-batch", metavar="N", type=batch, help=f"the largest batch to try (default: {MAX_BATCH})")
    about = f"the batch to try first, such as your present one (default: {space.FIRST_BATCH})"
    add("--batch", metavar="N", type=batch, help=about)
    about = "keep {batch} × {accum} × the ranks at N, so that the model learns the same"
    add("--global-batch", metavar="N", type=batch, help=about)
    about = f"end a trial after this much time in steps, even if its speed has not settled (default: {TRIAL_S}s)"
    add("--trial-time", metavar="TIME", type=seconds, default=TRIAL_S, help=about)
    add("-y", "--yes", action="store_true", help="start at once, with no pause after the warning")
    add("--output", metavar="FILE", type=Path, help="also write the result to this file, as JSON")
    add("--force", action="store_true", help="let --output replace a file")


def _try_values(args: argparse.Namespace) -> dict[str, list[str]]:
    """Return the values from all the --try flags, by placeholder name."""
    by_name: dict[str, list[str]] = {}
    for name, values in args.tries:
        by_name.setdefault(name, []).extend(values)
    return by_name


def check_flags(args: argparse.Namespace) -> None:
    """Raise an error if the flags and the command do not make a search that can be run."""
    if args.stray or not args.words:
        raise usage_error(f"Give the command after --, as in `{EXAMPLE}`.")
    _check_placeholders(args)
    _check_batch_flags(args)
    _check_global_batch(args)
    if args.export:
        raise usage_error("`gputop tune` records no snapshot. --output FILE writes its result.")
    if args.only:
        raise usage_error("To choose the GPUs for trials, set CUDA_VISIBLE_DEVICES.")
    _check_program(args.words[0])


def _check_placeholders(args: argparse.Namespace) -> None:
    """Raise a usage error if --try names a placeholder that the command lacks, or if there is nothing to tune."""
    in_command, try_values = space.placeholders(args.words), _try_values(args)
    for name in try_values:
        if name not in in_command:
            raise usage_error(f"--try gives values for {{{name}}}, which is not in the command.")
    if set(in_command).isdisjoint([*BUILT_IN_PLACEHOLDERS, *try_values]):
        hint = f"Give {{{in_command[0]}}} its values with --try {in_command[0]}=A,B, or put" if in_command else "Put"
        message = f"The command has nothing to tune. {hint} {{batch}} where its batch size goes: `{EXAMPLE}`."
        raise usage_error(message)


def _check_batch_flags(args: argparse.Namespace) -> None:
    """Raise a usage error if the flags about the batch size contradict each other or the command."""
    has_range = args.min_batch or args.max_batch
    listed_batches = _try_values(args).get(BATCH, [])
    if (has_range or args.batch) and BATCH not in space.placeholders(args.words):
        raise usage_error("--batch, --min-batch and --max-batch need {batch} in the command.")
    if has_range and listed_batches:
        raise usage_error("Give --try batch=..., or --min-batch and --max-batch, not both.")
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", batch) for batch in listed_batches):
        raise usage_error("--try batch= takes whole numbers from 1 up.")
    if args.max_batch and (args.min_batch or 1) > args.max_batch:
        raise usage_error("--min-batch is more than --max-batch.")


def _check_global_batch(args: argparse.Namespace) -> None:
    """Raise a usage error if --global-batch is given without the placeholders that it fills."""
    if not args.global_batch:
        return
    if not {BATCH, ACCUMULATION}.issubset(space.placeholders(args.words)):
        raise usage_error("--global-batch needs {batch} and {accum} in the command.")
    if ACCUMULATION in _try_values(args):
        raise usage_error("Give --try accum=..., or --global-batch, not both.")


def _check_program(program: str) -> None:
    """Raise an error if the command's first word is not a program that can be run.

    A name with a {placeholder} in it cannot be looked up yet, so it passes unless it is plainly shell syntax.
    """
    if shutil.which(program):
        return
    is_shell_syntax = re.match(r"\w+=", program) or " " in program
    if is_shell_syntax or not space.placeholders([program]):
        fix = "No shell reads the command: give its words one by one, and write `env NAME=value ...` for a variable"
        raise GputopError("cannot-run", f"{program!r} is not a program that can be run. {fix}.")


def search_space(
    args: argparse.Namespace, cores: float, compute_capability: float | None, ranks: int = 1
) -> SearchSpace:
    """Return the values to try for each placeholder in the command.

    The defaults depend on the cores and the GPU. `ranks` is the number of processes that share --global-batch.
    """
    defaults = {"workers": space.default_workers(cores), "precision": space.default_precisions(compute_capability)}
    values = defaults | _try_values(args)
    in_command = space.placeholders(args.words)
    other_placeholders = tuple(
        Choices.of(name, values[name]) for name in in_command if name in values and name != BATCH
    )
    if BATCH not in in_command:
        return SearchSpace((), other_placeholders)
    if args.global_batch:
        batches = _batches_for_global_batch(args, ranks)
        return SearchSpace(tuple(sorted(batches)), other_placeholders, args.batch, args.global_batch // ranks)
    batches = set(map(int, values[BATCH])) if BATCH in values else _batches_in_range(args)
    return SearchSpace(tuple(sorted(batches)), other_placeholders, args.batch)


def _batches_for_global_batch(args: argparse.Namespace, ranks: int) -> set[int]:
    """Return the allowed batch sizes that make up --global-batch with a whole number of accumulation steps."""
    if args.global_batch % ranks:
        raise usage_error(f"--global-batch {args.global_batch} cannot be divided among the job's {ranks} ranks.")
    samples_per_rank = args.global_batch // ranks
    low, high = args.min_batch or 1, args.max_batch or samples_per_rank
    batches = {batch for batch in space.divisors(samples_per_rank) if low <= batch <= high}
    if listed := _try_values(args).get(BATCH):
        batches &= set(map(int, listed))
    if not batches:
        raise usage_error(
            f"None of the allowed batch sizes divides {samples_per_rank}, the samples of one rank's step."
        )
    return batches


def _batches_in_range(args: argparse.Namespace) -> set[int]:
    """Return round batch sizes from --min-batch to --max-batch, and the user's --batch if it is in that range."""
    low = args.min_batch or 1
    high = args.max_batch or max(MAX_BATCH, BATCH_HEADROOM * low, BATCH_HEADROOM * (args.batch or 0))
    batches = set(space.round_batches(low, high))
    if args.batch and low <= args.batch <= high:
        batches.add(args.batch)
    return batches
