"""The advice on real jobs whose set-up is known: python -m benchmarks.known FOLDER

FOLDER has the logs and an index.csv, whose causes are model-labelled from their authors' code and notes.
"""

import csv
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.real_jobs import advice_on
from benchmarks.tables import print_header, print_row

ROOM = {"gpu-upgrade", "gpu-downgrade", "power-cap"}  # trade-offs, which a healthy job may be offered
WAITING = {"pause-overhead", "input-starved"}


class Verdict(NamedTuple):
    needed: set[str]  # one of these must be advised
    allowed: set[str]
    may_warn: bool = True


BY_CAUSE = {
    "healthy": Verdict(set(), ROOM, may_warn=False),
    "checkpoint-stall": Verdict(WAITING, WAITING),
    "host-bound": Verdict(WAITING, WAITING),
    "idle-holding-memory": Verdict({"idle-holder"}, {"idle-holder"}),
    "small-batch": Verdict({"batch-size"}, {"batch-size", "gpu-downgrade"}),
    "underused": Verdict(set(), {*WAITING, "batch-size", "gpu-downgrade"}),
}
SHORT_PAUSES = "h100x8-checkpoint-every-1000.csv"  # its saves take under 10% of the time, which is healthy


def judge(folder: Path, row: dict[str, str]) -> tuple[bool, str]:
    options = ["--columns", row["columns"]] if row["columns"] else []
    if row["gpu_name"].startswith("NVIDIA"):  # as its owner would, since several logs do not name their card
        options += ["--gpu", row["gpu_name"]]
    given = {each["rule"]: each["severity"] for each in reversed(advice_on(folder / row["file"], options))}
    verdict = BY_CAUSE["healthy" if row["file"] == SHORT_PAUSES else row["cause"]]
    right = (
        set(given) <= verdict.allowed
        and (not verdict.needed or not verdict.needed.isdisjoint(given))
        and (verdict.may_warn or set(given.values()) <= {"suggestion"})
    )
    return right, ", ".join(f"`{rule}` ({severity})" for rule, severity in given.items()) or "None"


def main(folder: Path) -> int:
    with (folder / "index.csv").open() as file:
        results = [(row, *judge(folder, row)) for row in csv.DictReader(file)]
    print_header("Log", "Model-labelled cause", "Advice", text_columns=3)
    for row, _, advice in results:
        print_row(Path(row["file"]).stem, row["cause"], advice)
    unexpected = [row["file"] for row, right, _ in results if not right]
    print(f"\nLogs whose advice does not suit their cause: {', '.join(unexpected) or 'none'}.")
    return 1 if unexpected else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
