"""The time and memory of the whole `gputop fit` command, with its search for the largest batch on every card.

A size such as 7b is traced as a stand-in, as any model is without transformers. The exit status is 1 if a target is
missed.
"""

import contextlib
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.fit.configs import CONFIGS
from benchmarks.tables import print_header, print_row

POLL_S = 0.2  # memory only grows, and a faster poll would take CPU from the command
LIMIT_BYTES = 10**9
SIZES = {"7b": ("meta-llama/Llama-2-7b-hf", 20), "70b": ("meta-llama/Llama-2-70b-hf", 45)}  # with the limit in seconds
FORMULA_LIMIT_S = 1


def _meets_targets(title: str, limit_s: float, *arguments: str) -> bool:
    """Run `gputop fit`, print a table row of its time and memory, and say whether both are within their limits."""
    began_s, peak_rss_bytes = time.monotonic(), 0
    command = psutil.Popen([sys.executable, "-m", "gputop", "fit", *arguments], stdout=subprocess.DEVNULL)
    while command.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak_rss_bytes = max(
                peak_rss_bytes, sum(process.memory_info().rss for process in (command, *command.children()))
            )
        time.sleep(POLL_S)
    if command.returncode:
        raise SystemExit(f"gputop fit {' '.join(arguments)} failed.")
    wall_s = time.monotonic() - began_s
    print_row(title, f"{wall_s:.1f}", f"{peak_rss_bytes / 10**6:.0f}")
    return wall_s < limit_s and peak_rss_bytes < LIMIT_BYTES


def main() -> int:
    print_header("Model and method", "Seconds", "Memory, MB")
    met = [_meets_targets("7B, formula", FORMULA_LIMIT_S, "7b", "--formula")]
    with tempfile.TemporaryDirectory() as folder:
        for size, (name, limit_s) in SIZES.items():
            met.append(_meets_targets(f"{size.upper()}, trace without transformers", limit_s, size))
            if importlib.util.find_spec("transformers"):
                Path(folder, "config.json").write_text(json.dumps(CONFIGS[name]))
                met.append(_meets_targets(f"{size.upper()}, trace", limit_s, folder))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
