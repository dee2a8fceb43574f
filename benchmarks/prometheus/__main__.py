"""A simulated cluster's past in a real Prometheus: the cost of `gputop advise` on it, and what that gets wrong."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.prometheus.cluster import KINDS, Cluster, Pod
from benchmarks.prometheus.server import BLOCK_S, Prometheus, backfill
from benchmarks.rules.stage import CHOICES
from benchmarks.tables import print_header, print_row

START_S = 1_790_000_000 // BLOCK_S * BLOCK_S
# Other readings of the same evidence. A save that takes 5% of the time is worth a word.
EXCUSED = {"leaks": "memory-pressure", "saves": "pause-overhead", "evaluates": "pause-overhead"}
MISLEADING = {
    "starved": ("batch-size", "gpu-upgrade"),
    "serves": ("batch-size", "precision"),
    "straggles": ("batch-size",),
}


def advise(url: str, since_s: float, until_s: float, *flags: str) -> tuple[dict[str, Any], str]:
    times = (
        time.strftime(f"--{flag}=%Y-%m-%d %H:%M:%SZ", time.gmtime(at_s))
        for flag, at_s in (("since", since_s), ("until", until_s))
    )
    argv = [sys.executable, "-m", "gputop", "advise", "--json", "--prometheus", url, *times, *flags]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as child:
        report = json.loads(child.stdout.read() if child.stdout else "")
        usage = os.wait4(child.pid, 0)[2]
    cpu_s = usage.ru_utime + usage.ru_stime
    return report, f"{cpu_s:.0f} s | {usage.ru_maxrss / 1024:.0f} MiB"


def judge(report: dict[str, Any], pods: list[Pod]) -> tuple[str, list[str]]:
    """`pods` are those that lie wholly in the period."""
    given = {(each["job"], each["rule"]): each for each in report["advice"] if each["severity"] != "info"}
    faulty = [pod for pod in pods if KINDS[pod.kind][0]]
    missed = Counter(pod.kind for pod in faulty if (f"ml/{pod.name}", KINDS[pod.kind][0]) not in given)
    wrong = []
    for (job, rule), advice in given.items():
        kind = (job or "").removeprefix("ml/").partition("-")[0]
        is_right = kind in KINDS and rule in (KINDS[kind][0], EXCUSED.get(kind))
        if not is_right and (rule not in CHOICES or rule in MISLEADING.get(kind, ())):
            wrong.append(f"{job}: {advice['severity']} {rule}: {advice['title']}")
    cells = f"{len(faulty) - missed.total()} of {len(faulty)} | {len(wrong)}"
    return cells, [*(f"missed: {count} {kind}" for kind, count in missed.items()), *wrong]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prometheus", description=__doc__)
    parser.add_argument("--hosts", type=int, default=8, help="of 8 GPUs each")
    parser.add_argument("--days", type=int, default=7)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, nargs="*", default=[30, 60, 120], help="also tried, on the first days")
    parser.add_argument("--folder", type=Path, help="keep Prometheus's data here, and use it again")
    args = parser.parse_args()
    end_s = START_S + args.days * 86400
    cluster = Cluster(args.hosts, START_S, end_s, args.seed)
    with tempfile.TemporaryDirectory() as temporary:
        (folder := args.folder or Path(temporary)).mkdir(exist_ok=True)
        for start_s in () if (folder / "data").exists() else range(START_S, end_s, BLOCK_S):
            backfill(folder, cluster.lines(start_s, start_s + BLOCK_S))
        print(f"{8 * args.hosts} simulated GPUs, scraped every 30 s; seed {args.seed}.")
        print_header("Period read", "CPU time", "Memory", "Faults found", "Wrong advice")
        with Prometheus(folder) as prometheus:
            for step_s in (None, *args.steps):
                until_s = min(START_S + 2000 * step_s, end_s) if step_s else end_s
                report, cost = advise(prometheus.url, START_S, until_s, f"--step={step_s}" if step_s else "--skim")
                cells, faults = judge(report, [pod for pod in cluster.pods if pod.end_s <= until_s])
                hours = (until_s - START_S) / 3600
                period = f"{hours:.0f} hours, in steps of {step_s} s" if step_s else f"{args.days} days, with `--skim`"
                print_row(period, cost, cells)
                print(*(f"  {line}\n" for line in (*report["notes"], *faults)), sep="", end="", file=sys.stderr)


if __name__ == "__main__":
    main()
