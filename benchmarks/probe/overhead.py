"""What the probe adds to a step: python -m benchmarks.probe.overhead [--python PATH]

Two processes run the same job, one with the probe, and take turns of five steps. A process has a speed of its own,
which can differ by more than the probe costs, so several pairs are run. With tiny layers, the cost stands out more.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

from benchmarks.tables import print_header, print_row
from gputop.collectors.jobs.feed import read_feed
from gputop.pytorch.inject import with_probe

STEP_S, MAX_SHARE = 0.02, 0.01
WARM_UP_TURNS, LAYERS = 3, 12
JOB = Path(__file__).with_name("jobs") / "turns.py"


class Pair(NamedTuple):
    step_cpu_s: float
    added_cpu_s: float  # of the job's thread
    reporting: float  # the share of a core that other threads add
    first_s: float  # added to the first turn
    same_losses: bool


def _turn(process: Any) -> Any:
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def run_pair(python: str, layers: int, width: int, turns: int) -> Pair:
    plain = os.environ | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as feed:
        with contextlib.ExitStack() as stack:
            command, pipe = [python, str(JOB), str(layers), str(width)], subprocess.PIPE
            jobs = [
                stack.enter_context(subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True))
                for environment in (plain, with_probe(plain, Path(feed)))
            ]
            bare: list[Any] = []
            probed: list[Any] = []
            for turn in range(WARM_UP_TURNS + turns):
                for job, results in list(zip(jobs, (bare, probed)))[:: -1 if turn % 2 else 1]:
                    results.append(_turn(job))
        [(facts, counts)] = read_feed(Path(feed))
    if facts.fault or counts.steps != sum(len(turn["losses"]) for turn in probed):
        sys.exit(f"The probe did not see every step: {facts.fault or counts.steps}")
    pairs = list(zip(bare, probed))[WARM_UP_TURNS:]
    first, last = ([other["others"] - one["others"], other["at"]] for one, other in (pairs[0], pairs[-1]))
    return Pair(
        median(one["cpu"] for one, _ in pairs),
        median(other["cpu"] - one["cpu"] for one, other in pairs),
        (last[0] - first[0]) / (last[1] - first[1]),
        (probed[0]["wall"] - bare[0]["wall"]) * len(bare[0]["losses"]),
        all(one["losses"] == other["losses"] for one, other in zip(bare, probed)),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="with torch")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--widths", type=int, nargs="+", default=[320, 8], help="the first for a step of about 20 ms")
    args = parser.parse_args()
    print_header(
        "Step, ms",
        "CPU added to a step, µs",
        "Reporting thread, % of a core",
        "Both, % of a 20 ms step",
        "Added at the start, s",
        "Losses",
        text_columns=0,
    )
    missed = False
    for width in args.widths:
        pairs = [run_pair(args.python, LAYERS, width, args.turns) for _ in range(args.pairs)]
        step_s, cpu_s, reporting, first_s, _ = map(mean, zip(*pairs))
        low, high = (1e6 * pick(pair.added_cpu_s for pair in pairs) for pick in (min, max))
        share, same = cpu_s / STEP_S + reporting, all(pair.same_losses for pair in pairs)
        print_row(
            f"{1e3 * step_s:.1f}",
            f"{1e6 * cpu_s:.0f} ({low:.0f} to {high:.0f})",
            f"{100 * reporting:.2f}",
            f"{100 * share:.2f}",
            f"{first_s:.2f}",
            "identical" if same else "different",
        )
        missed |= share > MAX_SHARE or not same
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
