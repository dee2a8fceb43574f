"""Print, for each planted stall, whether `host-bound` names its line, and its sampled share against the job's own.

Usage: python -m benchmarks.stacks [--cases CASE...] [--devices cpu rig] [--modes attach run] [--step-ms MS]
"""

import argparse
import itertools
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.tables import print_header, print_row

ROOT = Path(__file__).parent.parent.parent
JOB = Path(__file__).with_name("job.py")
STALLS = "logging metric tokenizing save sleep augmenting compressing subprocess getitem workers".split()  # noqa: SIM905
# On the rig, the healthy job waits in `.item()` for a busy GPU, and the hidden one works while the GPU has work queued.
HEALTHY = {"cpu": ["healthy"], "rig": ["healthy", "hidden"]}
DEVICES, MODES = {"cpu": "On the CPU", "rig": "On a simulated GPU"}, {"attach": "attached", "run": "under `run`"}
CLOSE_POINTS = 5
SCENARIO = """
gpus = { a100-sxm = 1 }
metrics = [{ util = 100, mem_util = 50, power_w = 300, sm_mhz = 1410, throttle = "none", busy_file = "gpu.busy" }]
process = [{ pid_file = "job.pid", gpu = 0, memory_mib = 20000 }]
"""


def trial(case: str, device: str, mode: str, step_ms: int, duration_s: int) -> tuple[dict[str, Any], float]:
    """Run the job under gputop, and return gputop's report and the stall's share as the job timed it."""
    job = shlex.join([sys.executable, str(JOB), case, device, str(step_ms), str(duration_s)])
    gputop = shlex.join([sys.executable, "-m", "gputop"])
    script = {
        "run": f"{gputop} run --output report.json -- {job}",
        "attach": f"""{job} & until [ -s job.pid ]; do sleep 0.1; done
            {gputop} advise -p $! --duration {duration_s - 2} --json > report.json; wait""",
    }[mode]
    rig = [sys.executable, str(ROOT / "tests/rig/rig"), "scenario.toml", "--"] if device == "rig" else []
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests/rig'}"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "scenario.toml").write_text(SCENARIO)
        subprocess.run([*rig, "sh", "-c", script], cwd=folder, env=environment, capture_output=True, check=True)
        return json.loads((folder / "report.json").read_text()), float((folder / "share.txt").read_text())


class Outcome(NamedTuple):
    """What gputop said of one job."""

    lines: list[int]  # that host-bound named
    is_right: bool
    error_points: float | None = None  # the sampled share of the stall, less the job's own. None for a healthy job


def total_row(name: str, outcomes: list[Outcome]) -> list[object]:
    """Return the cells that sum up the trials on one device in one mode."""
    errors = [abs(outcome.error_points) for outcome in outcomes if outcome.error_points is not None]
    named = sum(outcome.is_right for outcome in outcomes if outcome.error_points is not None)
    alarms = [not outcome.is_right for outcome in outcomes if outcome.error_points is None]
    close = sum(error <= CLOSE_POINTS for error in errors)
    return [name, len(errors), named, close, f"{max(errors, default=0):.1f}", f"{sum(alarms)} of {len(alarms)}"]


def judge(case: str, report: dict[str, Any], true_pct: float) -> Outcome:
    """Compare gputop's report with the line that was planted, and with its share as the job timed it."""
    named = [item["suggest"]["line"] for item in report["advice"] if item["rule"] == "host-bound"]
    source = JOB.read_text().splitlines()
    if case not in STALLS:
        return Outcome(named, is_right=not named)
    is_loader = case in ("getitem", "workers")
    planted = 2 + source.index("        if self.load_s:" if is_loader else f"def stall_{case}() -> None:")
    waits_in = 1 + source.index("    batch = next(batches)") if case == "workers" else planted
    lines = [line for job in report["jobs"] for line in (job["profile"] or {}).get("lines", ())]
    sampled_pct = sum(line["share_pct"] for line in lines if line["line"] == waits_in)
    return Outcome(named, named == [planted], sampled_pct - true_pct)


def main() -> None:
    """Run each trial in turn, and print its row. Then print the totals."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--devices", nargs="+", default=["cpu", "rig"])
    parser.add_argument("--modes", nargs="+", default=["attach", "run"])
    parser.add_argument("--step-ms", type=int, default=100, help="the stall takes about 40%% of it")
    parser.add_argument("--duration", type=int, default=26, metavar="S")
    args = parser.parse_args()
    print_header("Device", "Mode", "Case", "Lines named", "Right", "Error of the share, points", text_columns=5)
    totals = []
    for device, mode in itertools.product(args.devices, args.modes):
        outcomes = {}
        for case in args.cases or [*STALLS, *HEALTHY[device]]:
            outcomes[case] = outcome = judge(case, *trial(case, device, mode, args.step_ms, args.duration))
            error = "" if outcome.error_points is None else f"{outcome.error_points:+.1f}"
            print_row(device, mode, case, outcome.lines or "none", "yes" if outcome.is_right else "NO", error)
        totals.append(total_row(f"{DEVICES[device]}, {MODES[mode]}", list(outcomes.values())))
    print_header("Job", "Stalls", "Line named", "Share within 5 points", "Worst error, points", "False alarms")
    for cells in totals:
        print_row(*cells)


if __name__ == "__main__":
    main()
