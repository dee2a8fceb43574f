"""Rig scenarios through `gputop serve`, Prometheus and `--prometheus`: python -m benchmarks.prometheus.round_trip

The rig is a simulation. It takes 8 minutes, since 15 s scrapes need six to show a stable phase.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.prometheus.server import Prometheus, free_port, scraping
from benchmarks.scenarios import RIG

SCENARIOS = ("a100-starved", "h100x8-straggler", "rtx4090-leak", "h100x8-training")
INTERVALS_S, WATCH_S = (1, 15), 450
GPUTOP = (sys.executable, "-m", "gputop")


@contextlib.contextmanager
def serving(scenario: str, port: int, *rig_flags: str) -> Iterator[subprocess.Popen[bytes]]:
    argv = [
        sys.executable,
        str(RIG / "rig"),
        scenario,
        *rig_flags,
        "--",
        *GPUTOP,
        "serve",
        "--json",
        f"--listen={port}",
    ]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as rig:
        try:
            if not (rig.stdout and rig.stdout.readline()):
                raise RuntimeError(f"gputop serve did not start on {scenario}")
            yield rig
        finally:
            rig.terminate()


def _row(prometheus: Prometheus, port: int, interval_s: int) -> str:
    selector = f'job="every-{interval_s}s",instance="127.0.0.1:{port}"'
    advise = [*GPUTOP, "advise", "--json", "--prometheus", prometheus.url, "--since=1h", "--selector", selector]
    report = json.loads(subprocess.run(advise, capture_output=True).stdout)
    served = prometheus.query(f"count by (rule) (last_over_time(gputop_advice{{{selector}}}[1h]))")
    read = {each["rule"] for each in report["advice"] if each["severity"] != "info"}

    def gained(counter: str) -> float:
        series = f'{counter}{{{selector},gpu="0"}}[1h]'
        return float(prometheus.query(f"max_over_time({series}) - min_over_time({series})")[0]["value"][1])

    summary, busy_pct = (
        report["gpus"][0]["summary"],
        100 * gained("gputop_gpu_busy_seconds_total") / report["duration_s"],
    )
    rules = (", ".join(sorted(each)) or "none" for each in ({series["metric"]["rule"] for series in served}, read))
    energy = f"{summary['energy_j'] / 1000:.1f} of {gained('DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION') / 1e6:.1f} kJ"
    return " | ".join([*rules, f"{summary['util_pct_mean']:.1f} of {busy_pct:.1f}%", energy])


def _cost(rig: subprocess.Popen[bytes]) -> tuple[float, int]:
    serve = next(child for child in psutil.Process(rig.pid).children(True) if "serve" in child.cmdline())
    return sum(serve.cpu_times()[:2]), serve.memory_info().rss


def main() -> None:
    os.environ["GPUTOP_FEED"] = os.devnull  # or real probed jobs would be served too
    ports = {scenario: free_port() for scenario in SCENARIOS}
    config = {"scrape_configs": [scraping(f"every-{each}s", each, ports.values()) for each in INTERVALS_S]}
    with tempfile.TemporaryDirectory() as folder, Prometheus(Path(folder), config) as prometheus:
        with contextlib.ExitStack() as stack:
            *_, rig = (stack.enter_context(serving(scenario, port)) for scenario, port in ports.items())
            began_s, _ = _cost(rig)
            time.sleep(WATCH_S)
            cpu_s, rss_bytes = _cost(rig)
        print(f"serve on {SCENARIOS[-1]}: {(cpu_s - began_s) / WATCH_S:.1%} of a core, {rss_bytes / 2**20:.0f} MiB\n")
        print("| Simulated scenario | Scrapes | Served | Read back | GPU 0's mean utilization | Its energy |")
        print("|---|---|---|---|---|---|")
        for scenario, port in ports.items():
            for interval_s in INTERVALS_S:
                print(f"| {scenario} | {interval_s} s | {_row(prometheus, port, interval_s)} |", flush=True)


if __name__ == "__main__":
    main()
