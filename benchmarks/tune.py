"""`gputop tune` against an exhaustive sweep: python -m benchmarks.tune [--only real|simulated]

The sweep of a real job runs each setting without gputop, and goes by the script's own timer and peak memory.
"""

import argparse
import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks.tables import print_header, print_row
from benchmarks.tune_curves import CASES, job_of, searched
from gputop.commands.tune.space import fill_placeholders
from gputop.units import MIB

SHORTFALL_AT_MOST, TRIALS_AT_MOST = 0.05, 0.5
SWEEP_S, TRIAL_S = 2, 8
NOISE = 0.02  # the standard deviation of a simulated trial
FIRST_SEED = 1000  # the search's constants were chosen on lower ones
# glibc gives freed activations back to the kernel, by a threshold that settles differently in each process. With these
# it keeps them, as PyTorch's allocator does on a GPU.
KEEP_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(4096 * MIB), "MALLOC_MMAP_THRESHOLD_": str(32 * MIB)}


class Case(NamedTuple):
    """A real job, and the settings to try on it."""

    title: str
    arguments: str
    values: dict[str, list[object]]
    limit_mib: int
    keeps_heap: bool = False


REAL = {
    "mlp": Case(
        "An MLP, with batches of 4 to 4,096", "mlp --batch-size {batch}", {"batch": [2**n for n in range(2, 13)]}, 520
    ),
    "cnn": Case(
        "A CNN, with batches of 2 to 256 and two memory layouts",
        "cnn --batch-size {batch} --layout {layout}",
        {"batch": [2**n for n in range(1, 9)], "layout": ["contiguous_format", "channels_last"]},
        500,
    ),
}
REAL["cnn-kept-heap"] = REAL["cnn"]._replace(title="The CNN, with glibc keeping freed memory", keeps_heap=True)
SIMULATED_TITLES = {
    "powers of two": "Batch sizes that are powers of two",
    "multiples of 8": "Batch sizes that are multiples of 8",
    "with precision": "Batch size and precision",
    "with both": "Batch size, precision and loader workers",
}


def _output(command: list[str], case: Case) -> str:
    environment = os.environ | (KEEP_HEAP if case.keeps_heap else {})
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def real(case: Case) -> bool:
    """Print a table row that compares `tune` with a sweep on a real job, and return whether it met the targets."""
    words = [sys.executable, str(Path(__file__).with_name("tune_job.py")), *case.arguments.split()]
    settings, fitting = list(product(*case.values.values())), {}
    for setting in settings:
        command = fill_placeholders(words, dict(zip(case.values, map(str, setting))))
        rate, peak = map(float, _output([*command, f"--seconds={SWEEP_S}"], case).split())
        if peak <= case.limit_mib * MIB:
            fitting[setting] = rate
        print(f"  sweep {setting}: {rate:,.0f} samples/s, {peak / MIB:.0f} MiB", file=sys.stderr)
    flags = [f"--try={key}={','.join(map(str, values))}" for key, values in case.values.items()]
    flags += [f"--memory-limit={case.limit_mib}M", f"--trial-time={TRIAL_S}", "--json"]
    result = json.loads(_output([sys.executable, "-m", "gputop", "tune", *flags, "--", *words], case))
    for trial in (tried := result["trials"]):
        print(f"  tune {tuple(trial['values'].values())}: {trial['throughput'] or trial['outcome']}", file=sys.stderr)
    chosen, best = tuple(result["recommendation"]["values"].values()), max(fitting, key=fitting.__getitem__)
    share, broke = fitting.get(chosen, 0) / fitting[best], len(settings) - len(fitting)
    print_row(case.title, len(settings), broke, len(tried), f"{share:.0%}")
    return share >= 1 - SHORTFALL_AT_MOST and len(tried) <= TRIALS_AT_MOST * len(settings) and broke > 0


def simulated(name: str, curves: int) -> None:
    """Print a table row that compares the search with a sweep on many simulated jobs."""
    others, batches, swept = CASES[name]
    shares, counts, settings = [], [], 0
    for seed in range(FIRST_SEED, FIRST_SEED + curves // (1 + len(others) ** 2)):
        job = job_of(seed, others)
        (knee, trials), (best, settings) = searched(job, batches, NOISE, seed), job.best(swept)
        shares.append(job.rate(knee) / best)
        counts.append(len(trials))
    near_best = mean(share >= 1 - SHORTFALL_AT_MOST for share in shares)
    trials_used = f"{mean(counts):.1f}", max(counts)
    print_row(SIMULATED_TITLES[name], len(shares), settings, *trials_used, f"{near_best:.1%}", f"{min(shares):.0%}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("real", "simulated", *REAL))
    parser.add_argument("--curves", type=int, default=200, help="for each case; fewer with other placeholders")
    args = parser.parse_args()
    if args.only in (None, "simulated"):
        near_best = f"Within {SHORTFALL_AT_MOST:.0%} of the best"
        print_header("Searched", "Jobs", "Settings", "Mean trials", "Most trials", near_best, "Worst share of the best")
        for name in CASES:
            simulated(name, args.curves)
    real_cases = [case for name, case in REAL.items() if args.only in (None, "real", name)]
    if real_cases:
        print_header("Real job", "Settings", "Over the memory limit", "Trials", "Share of the best speed")
    met = [real(case) for case in real_cases]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
