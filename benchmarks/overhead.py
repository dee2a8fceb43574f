"""What gputop costs beside nvitop, gpustat and a bare Textual app, in one run: python -m benchmarks.overhead

The driver is simulated and its calls are nearly free, so this measures the clients alone.
"""

import argparse
import json
import math
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.tables import print_header, print_row

ROOT = Path(__file__).parent.parent
RIG = ROOT / "tests" / "rig"
MONITORS = ("gputop --interval 1", "python benchmarks/floor.py", "nvitop -m --interval 1", "gpustat -f -i 1")
ONE_SHOTS = ("gputop --json", "nvitop -1", "gpustat --json")
SCENARIOS = (("h100x8-training", "train.py", 0.75), ("crowded", "sweep.py", 0.3))  # its job, and the share of nvitop
HOSTS = {"h100x8-training": "One job", "crowded": "200 jobs"}  # what the tables call each scenario
PROGRAMS = dict(zip(MONITORS, ("gputop", "A bare Textual app", "nvitop", "gpustat")))
STEADY_AT_S = 20
# When a GPU stops answering, the scenario in which it does, and the second at which that scenario starts.
WEDGES = (("From the start", "faults/wedged", STEADY_AT_S), ("Between key presses", "driver-hang", 14))
WARM_UP_S = 30  # so that the graphs are full and the advisor has spoken
MEASURED_S, SETTLING_S = 30, 15
STARTS = 31
HUNG_AFTER_S = 5
MIB = 2**20


class Target(NamedTuple):
    what: str
    value: float
    at_most: float

    @property
    def is_met(self) -> bool:
        return self.value <= self.at_most


def in_rig(scenario: str, at_s: float, *arguments: object) -> Any:
    """What Python prints, as JSON."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = dict(os.environ, PATH=path, PYTHONPATH=str(ROOT), GPUTOP_FEED=os.devnull)  # no real probed job
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # pip compiles the peers, and an editable gputop compiles itself
    command = map(str, [sys.executable, RIG / "rig", scenario, "--at", at_s, "--", sys.executable, *arguments])
    done = subprocess.run([*command], cwd=ROOT, env=environment, stdout=subprocess.PIPE)
    return json.loads(done.stdout) if done.stdout else sys.exit(f"Nothing was measured on {scenario}.")


def measure(scenario: str, *commands: str, may_hang: bool = False, **options: object) -> list[dict[str, float]]:
    """Medians over several rounds. The options are those of tests/rig/overhead."""
    flags = (f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items())
    results = in_rig(scenario, STEADY_AT_S, RIG / "overhead", "--json", *flags, *commands)
    for result in results:
        if error := next((run["error"] for run in result["runs"] if "error" in run), None):
            if not (may_hang and error.startswith("still running")):
                sys.exit(f"`{result['command']}` failed on {scenario}: {error}")
            result["wall_s"] = math.inf
    return list(results)


def paired(ours: dict[str, Any], theirs: dict[str, Any], figure: str) -> float:
    """The median ratio within a round, since a machine's speed drifts from one round to the next."""
    return float(median(a[figure] / b[figure] for a, b in zip(ours["runs"], theirs["runs"])))


def monitors() -> Iterator[Target]:
    print_header("Host", "Monitor", "CPU, % of a core", "Memory, MB", "Terminal output, bytes/s", text_columns=2)
    for scenario, job, share in SCENARIOS:
        runs = measure(scenario, *MONITORS, text=job, warmup=WARM_UP_S, seconds=MEASURED_S, together=True)
        for command, run in zip(MONITORS, runs):
            run["rss_mb"] = run["rss_mib"] * MIB / 1e6
            figures = f"{run['cpu_percent']:.1f}", f"{run['rss_mb']:.0f}", f"{run['bytes_per_s']:,.0f}"
            print_row(HOSTS[scenario], PROGRAMS[command], *figures)
        ours, _, nvitop, _ = runs
        yield Target(f"CPU over nvitop's, `{scenario}`", ours["cpu_percent"] / nvitop["cpu_percent"], share)
        yield Target(f"RSS in MB, `{scenario}`", ours["rss_mb"], 60)
        yield Target(f"KB/s to the terminal, `{scenario}`", ours["bytes_per_s"] / 1000, 5)


def first_frames() -> Iterator[Target]:
    print_header("Seconds to the first screen", *PROGRAMS.values())
    for scenario, job, _ in SCENARIOS:
        runs = measure(scenario, *MONITORS, text=job, warmup=0, seconds=0, repeats=STARTS)
        print_row(HOSTS[scenario], *(f"{run['first_frame_s']:.2f}" for run in runs))
        yield Target(
            f"First frame over the bare Textual app's, `{scenario}`", paired(runs[0], runs[1], "first_frame_s"), 1.4
        )


def one_shots() -> Iterator[Target]:
    healthy = measure("h100x8-training", *ONE_SHOTS, once=True, repeats=STARTS)
    wedged = measure("faults/wedged", *ONE_SHOTS, may_hang=True, once=True, timeout=HUNG_AFTER_S)
    print_header("Command", "Seconds", "With a GPU that never answers")
    for command, *runs in zip(ONE_SHOTS, healthy, wedged):
        print_row(f"`{command}`", *(f"{run['wall_s']:.2f}".replace("inf", f"over {HUNG_AFTER_S}") for run in runs))
    yield Target("`--json` over `nvitop -1`", paired(healthy[0], healthy[1], "wall_s"), 1)
    yield Target("`--json` in s, `faults/wedged`", wedged[0]["wall_s"], 2)


def recorder() -> Iterator[Target]:
    """The target is for the long run on eight GPUs. While a job settles, a recorder looks as often as the monitor."""
    print_header("Host", "CPU when steady, % of a core", "CPU at first, % of a core", "Memory, MB")
    for scenario, _, _ in SCENARIOS:
        with tempfile.TemporaryDirectory() as folder:
            command = f"gputop record --interval 1 --folder {shlex.quote(folder)}"
            (early,) = measure(scenario, command, text="Recording", warmup=1, seconds=SETTLING_S, repeats=1)
            (run,) = measure(scenario, command, text="Recording", warmup=WARM_UP_S, seconds=MEASURED_S, repeats=3)
        rss_mb = run["rss_mib"] * MIB / 1e6
        print_row(HOSTS[scenario], f"{run['cpu_percent']:.2f}", f"{early['cpu_percent']:.2f}", f"{rss_mb:.0f}")
        yield Target(f"`record` in % of a core, `{scenario}`", run["cpu_percent"], 0.5)


def wedges() -> Iterator[Target]:
    print_header("A GPU hangs", "Slowest key, ms", "Longest wait for another GPU, s", "Quitting, s")
    for when, scenario, at_s in WEDGES:
        run = in_rig(scenario, at_s, "-m", "benchmarks.wedged")
        print_row(when, f"{1000 * run['key_s']:.0f}", f"{run['gap_s']:.1f}", f"{run['quit_s']:.2f}")
        yield Target(f"Slowest key in ms, `{scenario}`", 1000 * run["key_s"], 100)
        yield Target(f"Longest wait for another GPU in s, `{scenario}`", run["gap_s"], 2)
        yield Target(f"Quitting in s, `{scenario}`", run["quit_s"], 2)


PARTS = {part.__name__: part for part in (monitors, first_frames, one_shots, recorder, wedges)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    targets = [target for name in parser.parse_args().only for target in PARTS[name]()]
    print_header("Target", "Measured", "At most", "")
    for target in targets:
        print_row(target.what, f"{target.value:.3g}", f"{target.at_most:g}", "met" if target.is_met else "missed")
    return int(not all(target.is_met for target in targets))


if __name__ == "__main__":
    sys.exit(main())
