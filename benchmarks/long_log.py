"""Time and memory to advise on very long simulated nvidia-smi logs: python -m benchmarks.long_log [ROWS...]"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from benchmarks.tables import print_header, print_row

HEADER = (
    "timestamp, index, name, utilization.gpu [%], utilization.memory [%], memory.used [MiB], memory.total [MiB], "
    "power.draw [W], power.limit [W], temperature.gpu\n"
)
LEAK_AT_SHARE, LEAK_S = 0.9, 600
LIMIT_S, LIMIT_MB = 30, 150  # for each million rows; and for any number
LOADS = ("steady", "starved", "changing")


def _load(kind: str, rng: random.Random) -> Iterator[tuple[int, int]]:
    """Utilization and MiB, second by second. `changing` is a new job, or a rest, every few minutes."""
    while True:
        now = rng.choice(("steady", "starved", "light", "idle")) if kind == "changing" else kind
        memory_mib = 4 if now == "idle" else rng.randrange(8000, 40_000) if kind == "changing" else 30_000
        for second in range(rng.randrange(120, 900)):
            level = {"steady": 96, "starved": 90 * (second % 6 < 2), "light": 35, "idle": 0}[now]
            yield level, memory_mib


def write_log(path: Path, kind: str, gpus: int, rows: int) -> None:
    """Late in it, one job leaks for ten minutes."""
    rng, seconds = random.Random(0), rows // gpus
    with path.open("w") as file:
        file.write(HEADER)
        for second, (level, memory_mib) in zip(range(seconds), _load(kind, rng)):
            if 0 <= (leaked_s := second - int(LEAK_AT_SHARE * seconds)) < LEAK_S:
                level, memory_mib = 96, 40_000 + 50 * leaked_s
            stamp = (datetime(2026, 1, 1) + timedelta(seconds=second)).strftime("%Y/%m/%d %H:%M:%S")
            for gpu in range(gpus):
                util = min(max(round(rng.gauss(level, 3)), 0), 100) if level else 0
                file.write(
                    f"{stamp}.{rng.randrange(4) + 5 * gpu:03}, {gpu}, NVIDIA A100-SXM4-80GB, {util} %, {util // 2} %, "
                    f"{memory_mib} MiB, 81920 MiB, {rng.gauss(70 + 3 * util, 5):.2f} W, 400.00 W, {35 + level // 3}\n"
                )


class Cost(NamedTuple):
    """What one run of `gputop advise --skim` took, and whether it found the leak."""

    wall_s: float
    peak_mb: float
    found_leak: bool


def measure(kind: str, gpus: int, rows: int) -> Cost:
    """Write a simulated log, and advise on it in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        write_log(path := Path(folder, "log.csv"), kind, gpus, rows)
        began_s = time.monotonic()
        child = subprocess.Popen(
            [sys.executable, "-m", "gputop", "advise", path, "--skim", "--json"], stdout=subprocess.PIPE
        )
        assert child.stdout
        advice = json.load(child.stdout)["advice"]
        usage, wall_s = os.wait4(child.pid, 0)[2], time.monotonic() - began_s
    found_leak = any(item["rule"] == "memory-leak" and item["severity"] == "warning" for item in advice)
    return Cost(wall_s, usage.ru_maxrss * 1024 / 1e6, found_leak)


def main() -> int:
    missed = False
    print_header("Rows", "GPUs", "Longest time, s", "Most memory, MB", "Leaks found", text_columns=0)
    for rows in map(int, sys.argv[1:] or ["1000000"]):
        is_huge = rows > 10**6  # such a log takes minutes, so only one is tried
        for gpus in (1,) if is_huge else (1, 8):
            costs = [measure(kind, gpus, rows) for kind in (("steady",) if is_huge else LOADS)]
            wall_s, peak_mb = max(cost.wall_s for cost in costs), max(cost.peak_mb for cost in costs)
            leaks = sum(cost.found_leak for cost in costs)
            print_row(f"{rows:,}", gpus, f"{wall_s:.0f}", f"{peak_mb:.0f}", f"{leaks} of {len(costs)}")
            missed |= leaks < len(costs) or wall_s > LIMIT_S * max(rows / 1e6, 1) or peak_mb > LIMIT_MB
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
