"""The advice on logs of other people's jobs: python -m benchmarks.real_jobs FOLDER

FOLDER has the logs and an index.csv, whose labels are model-labelled. Its columns `must_find` and `must_not_find` list
rules whose advice must or must not be above `info`. `rule@N` means on GPU N.
"""

import contextlib
import csv
import io
import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.tables import print_header, print_row
from gputop.cli.main import main as run_gputop

LEAST_FOUND_SHARE, MOST_BROKEN = 15 / 16, 1

Advice = dict[str, Any]  # an item of the JSON report's `advice`


class Score(NamedTuple):
    """How the advice on one log compares with its labels."""

    file: str
    cause: str
    has_must_find: bool
    has_must_not_find: bool
    missed: list[str]
    forbidden: list[str]
    warned: set[str]  # the rules that gave a warning, or worse


def advice_on(log: Path, flags: Sequence[str]) -> list[Advice]:
    """Return what `gputop advise` asks the owner of a log to act on, the most severe first."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_gputop(["advise", str(log), "--json", *flags])
    return [advice for advice in json.loads(output.getvalue())["advice"] if advice["severity"] != "info"]


def score(folder: Path, row: dict[str, str]) -> Score:
    """Return the score of the log that this row of the index describes."""
    advice = advice_on(folder / row["file"], row["flags"].split())
    given = {each["rule"] for each in advice} | {f"{each['rule']}@{gpu}" for each in advice for gpu in each["gpus"]}
    must_find, must_not_find = row["must_find"].split(), row["must_not_find"].split()
    return Score(
        row["file"],
        row["cause"],
        bool(must_find),
        bool(must_not_find),
        missed=[label for label in must_find if label not in given],
        forbidden=[label for label in must_not_find if label in given],
        warned={each["rule"] for each in advice if each["severity"] != "suggestion"},
    )


def _print_totals(title: str, scores: Sequence[Score]) -> None:
    """Print one row of the table, for these logs."""
    found = [not each.missed for each in scores if each.has_must_find]
    broken = [bool(each.forbidden) for each in scores if each.has_must_not_find]
    shares = (f"{sum(outcomes)} of {len(outcomes)}" if outcomes else "–" for outcomes in (found, broken))
    print_row(title, len(scores), *shares, sum(len(each.warned) for each in scores))


def main(folder: Path) -> int:
    with (folder / "index.csv").open() as file:
        scores = [score(folder, row) for row in csv.DictReader(file)]
    by_cause = defaultdict(list)
    for each in scores:
        by_cause[each.cause].append(each)
    print_header(
        "Model-labelled cause", "Logs", "Got the advice that it must", "Got advice that it must not", "Warnings"
    )
    _print_totals("**All**", scores)
    for cause in sorted(by_cause):
        _print_totals(cause, by_cause[cause])
    print()
    for each in scores:
        if complaints := [*(f"missed {rule}" for rule in each.missed), *(f"gave {rule}" for rule in each.forbidden)]:
            print(f"- {each.file}: {', '.join(complaints)}")
    found = [not each.missed for each in scores if each.has_must_find]
    broken_count = sum(bool(each.forbidden) for each in scores)
    return 0 if sum(found) >= LEAST_FOUND_SHARE * len(found) and broken_count <= MOST_BROKEN else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
