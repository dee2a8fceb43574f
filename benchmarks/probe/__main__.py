"""The probe against each script's own timers: python -m benchmarks.probe [--python PATH] [NAME...]"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.tables import print_header, print_row
from gputop.collectors.jobs.feed import read_feed
from gputop.samples import Probe

MAX_STEP_PCT, MAX_WAIT_POINTS, MAX_FLOPS_PCT = 3, 3, 5
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29617"
JOBS = {
    "cnn": "loop.py",
    "transformer": "loop.py --transformer",
    "accumulation": "loop.py --accumulate 4",
    "bf16": "loop.py --transformer --bf16",
    "compiled": "loop.py --compile",
    "fork": "loop.py --workers 2 --start fork",
    "spawn": "loop.py --workers 2 --start spawn",
    "torchrun": f"{TORCHRUN} loop.py",
    "inference": "infer.py",
    "inference-loader": "infer.py loader",
    "generate": "generate.py",
    "trainer": "hugging_face.py",
    "trainer-bf16": "hugging_face.py bf16",
    "lightning": "lit.py",
    "lightning-ddp": "lit.py 2",
    **{f"zero-{stage}": f"{TORCHRUN} zero.py {stage}" for stage in (2, 3)},
    **{f"fsdp2-{layout}": f"{TORCHRUN} fsdp.py {layout}" for layout in ("blocks", "compiled", "linears")},
    **{f"lengths-{model}": f"lengths.py {model}" for model in ("sdpa", "eager", "encoder", "gpt2", "llama")},
    "lengths-checkpointed": "lengths.py llama checkpointed",
    "lengths-compiled": "lengths.py sdpa compiled",
}


def _signed(value: float, unit: str = "") -> str:
    """Format a number to one decimal place, with its sign unless it rounds to zero."""
    return f"{value:+.1f}{unit}" if round(value, 1) else f"0.0{unit}"


def compare(truth: dict[str, Any], probe: Probe) -> tuple[list[str], bool]:
    """Return the table cells that compare a probe's report with the script's own, and whether it met the targets."""
    facts, counts = probe
    found, timed_s = facts._asdict() | {"steps": counts.steps}, counts.timed_s or 0
    wrong = [
        f"{name} {found[name]}, not {truth[name]}" for name in found if truth.get(name, found[name]) != found[name]
    ]
    step_pct = 100 * (timed_s / max(counts.timed_steps, 1) / truth["step_s"] - 1)
    met = abs(step_pct) <= MAX_STEP_PCT and not wrong
    wait_cell = flops_cell = "–"
    if truth["data_wait_pct"] is None:
        met &= counts.data_wait_s is None
    else:
        points = 100 * (counts.data_wait_s or 0) / (timed_s or 1) - truth["data_wait_pct"]
        wait_cell = _signed(points)
        met &= abs(points) <= MAX_WAIT_POINTS
    if "flops" in truth:
        flops_pct = 100 * ((facts.flops_per_step or 0) / truth["flops"] - 1)
        flops_cell = _signed(flops_pct, "%")
        met &= abs(flops_pct) <= MAX_FLOPS_PCT
    return [_signed(step_pct, "%"), wait_cell, flops_cell, "; ".join(wrong) or "exact"], met


def run(python: str, command: str, steps: int) -> Iterator[tuple[list[str], bool]]:
    """Run a job under `gputop run`, and compare each rank's last report with what that rank printed."""
    with tempfile.TemporaryDirectory() as feed:
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        environment |= {"STEPS": str(steps), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "GPUTOP_FEED": feed}
        # DeepSpeed builds an operator with the `ninja` beside the interpreter.
        environment["PATH"] = os.pathsep.join(filter(None, (os.path.dirname(python), os.environ["PATH"])))
        words = [sys.executable, "-m", "gputop", "run", "--", python, *command.split()]
        folder = Path(__file__).with_name("jobs")
        done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
        probes = {probe.facts.pid: probe for run in Path(feed).iterdir() for probe in read_feed(run)}
    truths = [json.loads(line[6:]) for line in done.stdout.splitlines() if line.startswith("TRUTH ")]
    if done.returncode or not truths or "gputop:" in done.stderr or set(probes) != {truth["pid"] for truth in truths}:
        print(done.stderr[-2000:], file=sys.stderr)
        yield [f"exit status {done.returncode}; {len(probes)} reports for {len(truths)} ranks"], False
    else:
        yield from (compare(truth, probes[truth["pid"]]) for truth in truths)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(JOBS))
    parser.add_argument(
        "--python", default=sys.executable, help="with torch, transformers, accelerate, lightning, deepspeed"
    )
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    if unknown := set(args.names) - set(JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    print_header("Script", "Step time error", "Data wait error, points", "FLOPs error", "Other facts")
    missed = []
    for name in args.names or JOBS:
        for cells, met in run(
            os.path.abspath(args.python) if os.sep in args.python else args.python, JOBS[name], args.steps
        ):
            print_row(f"`{name}`", *cells)
            if not met:
                missed.append(name)
    print(f"\nScripts that missed a target: {', '.join(missed) or 'none'}.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
