"""The flags of `gputop tune`, and the settings that they and its command allow."""

import argparse
import re
import shutil
from functools import partial
from pathlib import Path

from gputop.cli.quantities import length_s, size_bytes
from gputop.cli.values import number
from gputop.commands.tune import space
from gputop.errors import GputopError, refuse

MAX_BATCH = 8192
BUDGET_S, TRIAL_S = 900, 20
USUAL = (space.BATCH, "workers", "precision")
EXAMPLE = "gputop tune -- python train.py --batch-size {batch}"
_seconds = partial(length_s, bare_unit="s")
_EPILOG = f"""Trials run the real command, side effects included. In it, these are replaced:
  {{batch}}      from --min-batch to --max-batch
  {{workers}}    0, 1, 2, 4... up to the number of cores
  {{precision}}  fp32 and bf16, or fp16 on a card that has no bf16
  {{NAME}}       the values that --try gives it, which may be one of those three

  {EXAMPLE}
  gputop tune --budget 5m --memory-limit 20G -- python train.py --bs={{batch}}
  gputop tune --try amp=no,bf16 -- env AMP={{amp}} python train.py -j {{workers}}
"""


def _values(text: str) -> tuple[str, list[str]]:
    name, equals, values = text.partition("=")
    if not (equals and values and re.fullmatch(space.NAME, name := name.strip("{} "))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name with its values, such as workers=2,4,8")
    return name, [value.strip() for value in values.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "%(prog)s [options] -- COMMAND...", _EPILOG
    add, batch = parser.add_argument, number(int, 1, 10**9)
    add("stray", nargs="*", help=argparse.SUPPRESS)
    about = "values for the placeholder {NAME}; repeat it for others"
    add("--try", dest="tries", metavar="NAME=A,B", type=_values, action="append", default=[], help=about)
    add("--min-batch", metavar="N", type=batch, help="the smallest batch to try (default: 1)")
    add("--max-batch", metavar="N", type=batch, help=f"the largest (default: {MAX_BATCH})")
    add("--batch", metavar="N", type=batch, help=f"the first, such as your present one (default: {space.FIRST_BATCH})")
    about = "a trial that takes more of a GPU, or of the host in a CPU job, is out of memory: 800M, 20G"
    add("--memory-limit", metavar="SIZE", type=size_bytes, help=about)
    add("--budget", metavar="TIME", type=_seconds, help=f"for all trials: 90s, 10m, 1h (default: {BUDGET_S // 60}m)")
    about = f"of steps, after which a trial ends even if it has not settled (default: {TRIAL_S}s)"
    add("--trial-time", metavar="TIME", type=_seconds, default=TRIAL_S, help=about)
    add("-y", "--yes", action="store_true", help="start at once, with no pause after the warning")
    add("--output", metavar="FILE", type=Path, help="write the JSON there too")
    add("--force", action="store_true", help="let --output replace a file")


def _given(args: argparse.Namespace) -> dict[str, list[str]]:
    given: dict[str, list[str]] = {}
    for name, values in args.tries:
        given.setdefault(name, []).extend(values)
    return given


def check(args: argparse.Namespace) -> None:
    if args.stray or not args.words:
        raise GputopError("usage", f"Give the command after --, as in `{EXAMPLE}`.")
    program, found, given = args.words[0], space.placeholders(args.words), _given(args)
    unused, listed = next((name for name in given if name not in found), None), given.get(space.BATCH, [])
    ranged = args.min_batch or args.max_batch
    hint = f"Give {{{found[0]}}} its values with --try {found[0]}=A,B, or put" if found else "Put"
    problems = {
        f"--try gives values for {{{unused}}}, which is not in the command.": unused,
        f"The command has nothing to tune. {hint} {{batch}} where its batch size goes: `{EXAMPLE}`.": (
            not set(found) & {*USUAL, *given}
        ),
        "--batch, --min-batch and --max-batch need {batch} in the command.": (ranged or args.batch)
        and space.BATCH not in found,
        "Give --try batch=..., or --min-batch and --max-batch, not both.": ranged and listed,
        "--try batch= takes whole numbers from 1 up.": not all(re.fullmatch(r"[1-9][0-9]{0,8}", n) for n in listed),
        "--min-batch is more than --max-batch.": args.max_batch and (args.min_batch or 1) > args.max_batch,
        "`gputop tune` records no snapshot. --output FILE writes its result.": args.export,
        "To choose the GPUs for trials, set CUDA_VISIBLE_DEVICES.": args.only,
    }
    refuse(problems)
    if not shutil.which(program) and (
        re.match(r"\w+=", program) or not space.placeholders([program]) or " " in program
    ):
        cure = "No shell reads the command: give its words one by one, and write `env NAME=value ...` for a variable"
        raise GputopError("cannot-run", f"{program!r} is not a program that can be run. {cure}.")


def space_of(args: argparse.Namespace, cores: float, compute_capability: float | None) -> space.Space:
    usual = {"workers": space.usual_workers(cores), "precision": space.usual_precisions(compute_capability)}
    values, found = usual | _given(args), space.placeholders(args.words)
    others = tuple(space.Choices.of(name, values[name]) for name in found if name in values and name != space.BATCH)
    if space.BATCH not in found:
        return space.Space((), others)
    if space.BATCH in values:
        return space.Space(tuple(sorted(set(map(int, values[space.BATCH])))), others, args.batch)
    low = args.min_batch or 1
    high = args.max_batch or max(MAX_BATCH, 8 * low, 8 * (args.batch or 0))
    present = [args.batch] if args.batch and low <= args.batch <= high else []
    return space.Space(tuple(sorted({*space.batch_ladder(low, high), *present})), others, args.batch)
