"""`gputop diff` on files of simulated runs, by the steps of the command, with each file read once."""

import contextlib
import io
import json
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.diff.pairs import Job, samples, write
from gputop.cli.arguments import parse_arguments
from gputop.cli.context import CommandContext
from gputop.cli.main import main
from gputop.commands.diff.command import read_run
from gputop.commands.diff.compared_run import ComparedRun
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.json_result import diff_json

CHANGE = 0.05
MAIN = ("util_pct", "power_w")
ONE_RUN_TOTALS = ("job_s", "job_energy_j", "job_usd")  # the runs of a pair do differ in length


def diff(*arguments: object) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["diff", *map(str, arguments), "--json"])
    return dict(json.loads(printed.getvalue()))


@cache
def _setup() -> CommandContext:
    return CommandContext.of(parse_arguments(["diff", "A", "B"]))


def summed(path: Path) -> ComparedRun:
    return read_run(_setup(), "a", path)[0]


def called_changed(result: dict[str, Any]) -> bool:
    """By the verdict, or by any figure."""
    calls = [figure["call"] for name, figure in result["metrics"].items() if name not in ONE_RUN_TOTALS]
    return "changed" in calls or result["verdict"] in ("better", "worse")


def tally(unchanged: dict[str, Any], changed: dict[str, Any], name: str, change: float, is_gain: bool) -> Counter[str]:
    figure = changed["metrics"].get(name, {})
    right, wrong = ("better", "worse") if is_gain else ("worse", "better")
    return Counter(
        pairs=1,
        false=int(called_changed(unchanged)),
        same=int(unchanged["verdict"] == "same"),
        found=int(figure.get("call") == "changed" and (figure["b"] - figure["a"]) * change > 0),
        judged=int(changed["verdict"] == right),
        misjudged=int(changed["verdict"] in (wrong, "same")),
    )


def _coverage(result: dict[str, Any], truth: dict[str, float]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for name in MAIN:
        interval = result["metrics"].get(name, {}).get("change_pct")
        if interval and interval["low"] is not None:
            counts.update(intervals=1, covered=interval["low"] <= 100 * truth.get(name, 0) <= interval["high"])
    return counts


def score(job: Job, seed: int, folder: Path) -> Counter[str]:
    """One unchanged pair, and one in which utilization or power is 5% higher or lower."""
    name, change = MAIN[seed % 2], CHANGE * (1, -1)[seed // 2 % 2]
    factors = (1 + change, 1) if name == "util_pct" else (1, 1 + change)
    a, b, c = (
        summed(write(folder, run, job, samples(job, f"{seed} {run}", *scale)))
        for run, scale in (("a", (1, 1)), ("b", (1, 1)), ("c", factors))
    )
    unchanged, changed = (diff_json(Comparison.of(a, other), "AB") for other in (b, c))
    counts = tally(unchanged, changed, name, change, is_gain=(change > 0) == (name == "util_pct"))
    return counts + _coverage(unchanged, {}) + _coverage(changed, {name: change})
