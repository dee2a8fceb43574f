"""Diagnose a real starved job, apply the advice, and measure the gain: python -m benchmarks.closed_loop [ROUNDS]

Needs torch and an otherwise idle machine. The gain is by the script's own timer.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.tables import print_header, print_row

SCRIPT = Path(__file__).parent.parent / "examples/train.py"
LEAST_COVERED = 0.8
# A name, torch's threads, the workers at first, and the script's other flags.
CASES = (
    ("The script's defaults", None, 0, ""),
    ("Slow reads", 1, 0, "--read-ms 6 --steps 60"),
    ("Slow reads, one worker", 1, 1, "--read-ms 3 --steps 100"),
    ("Small model", 1, 0, "--read-ms 1 --width 8 --steps 250"),
    ("Slow decoding", 1, 0, "--read-ms 0 --decode-ms 0.8"),
    ("Slow reads and decoding", 1, 0, "--read-ms 2 --decode-ms 0.4 --steps 100"),
    ("Slow reads and decoding, all threads", None, 0, "--read-ms 1.5 --decode-ms 0.3 --width 48 --steps 100"),
)


def _gputop(*words: object, threads: int | None = None) -> str:
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    command = [sys.executable, "-m", "gputop", *map(str, words)]
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout


def _run(stem: Path, threads: int | None, flags: str) -> tuple[float, dict[str, Any]]:
    """The samples a second that the script prints, and the report."""
    outputs = "--export", f"{stem}.gz", "--output", f"{stem}.json", "--force"
    printed = _gputop("run", *outputs, "--", sys.executable, SCRIPT, *flags.split(), threads=threads)
    return float(printed.split()[0]), json.loads(Path(f"{stem}.json").read_text())


def main() -> int:
    print_header("Job", "Data wait", "Advice", "Predicted speedup", "Measured speedup", "`diff` says")
    inside, better = [], []
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "before"), Path(folder, "after")
        for name, threads, workers, flags in CASES * int(sys.argv[1] if sys.argv[1:] else 1):
            slow, report = _run(before, threads, f"--workers {workers} {flags}")
            wait = f"{report['jobs'][0]['probe']['data_wait_pct']:.0f}%"
            advice = next((each for each in report["advice"] if each["suggest"].get("cause") == "workers"), None)
            if advice is None:
                inside.append(False)
                print_row(name, wait, report["advice"][0]["suggest"] or "none", "–", "–", "–")
                continue
            action, gain = advice["action"].splitlines()[-1], advice["effect"]["speedup"]
            fast, _ = _run(after, threads, f"{action} {flags}")
            verdict = json.loads(_gputop("diff", f"{before}.gz", f"{after}.gz", "--json"))["verdict"]
            inside.append(gain["low"] <= fast / slow <= gain["high"])
            better.append(verdict == "better")
            predicted = "{value:.2f} ({low:.2f} to {high:.2f})".format(**gain)
            print_row(name, wait, f"`{action}`", predicted, f"{fast / slow:.2f}", verdict)
    print(f"\nInside the range: {sum(inside)} of {len(inside)}. `diff` says better: {sum(better)} of {len(better)}.")
    return int(sum(inside) < LEAST_COVERED * len(inside) or not all(better))


if __name__ == "__main__":
    sys.exit(main())
