"""Each rig scenario's diagnosis, live and in real time: python -m benchmarks.scenarios [NAME...]

The rig is a simulation. All of it takes about 8 minutes, and the first three need two free cores.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.rules.score import Given, score
from benchmarks.rules.stage import CHOICES, Expected, Truth
from gputop.advisor.advice import Advice, at_least

RIG = Path(__file__).parent.parent / "tests/rig"
DEADLINE_S = 30
PATIENT_DEADLINE_S, PATIENT_RULES = 300, ("memory-leak", "memory-pressure", "hang", "idle-holder")
OVERTIME_S = 10  # so that advice that is a little late is seen to be late
CLOCK_ERROR_S = 0.5  # the rig's clock starts a moment before the command does
STAGGER_S, LATEST_START_S = 5, 12  # a gputop that is slow to start misses the start of its scenario
WITH_START_TIME = ("sh", "-c", 'date +%s.%N && exec "$@"', "sh")


class Row(NamedTuple):
    """Times are the scenario's. Any fault that is neither expected nor excused contradicts it, too."""

    expected: tuple[Expected, ...] = ()
    contradictory: Collection[str] = ()
    excused: Collection[str] = ()
    counted_from_s: float | None = None  # where the deadline does not run from the first sign
    watch_s: float = 60  # if nothing is expected
    stale: tuple[int, ...] = ()  # the GPUs that must be reported so at the end
    error: str | None = None
    burns_cpu: bool = False

    def window(self, expected: Expected) -> tuple[float, float]:
        """Its onset, and the seconds allowed from then."""
        allowed_s = PATIENT_DEADLINE_S if expected.rule in PATIENT_RULES else DEADLINE_S
        return self.counted_from_s or expected.onset_s, allowed_s

    @property
    def duration_s(self) -> float:
        return max((sum(self.window(each)) + OVERTIME_S for each in self.expected), default=self.watch_s)


def on(gpus: Collection[int], *rules: str, at_s: float = 0, cause: str | None = None) -> tuple[Expected, ...]:
    return tuple(Expected(rule, tuple(gpus), at_s, cause=cause) for rule in rules)


TRAINING = ("batch-size", "precision")
RESIZING = ("batch-size", "gpu-downgrade", "gpu-upgrade")
ROWS = {
    "a100-mig": Row(contradictory=CHOICES),
    "a100-no-workers": Row(on([0], "input-starved", cause="main-thread"), RESIZING, burns_cpu=True),
    "a100-power-limit": Row(on([0], "power-throttle", at_s=20), ("power-cap", "batch-size")),
    "a100-small-batch": Row(on([0], "batch-size"), ("gpu-upgrade", "power-cap"), burns_cpu=True),
    "a100-starved": Row(on([0], "input-starved", cause="workers"), RESIZING, burns_cpu=True),
    "checkpoint-heavy": Row(on(range(4), "pause-overhead", at_s=50), ("batch-size",), counted_from_s=130),
    "crowded": Row(contradictory=CHOICES),  # on a shared GPU the figures are no one job's
    "driver-hang": Row(excused=("gpu-fault",), watch_s=30, stale=(1,)),
    "driver-mismatch": Row(error="driver-mismatch", watch_s=5),
    "gpu-lost": Row(on([2], "gpu-fault", at_s=20), CHOICES, excused=("hang",)),
    "h100-fp32-oversized": Row(on([0], "precision"), ("batch-size", "gpu-upgrade")),
    "h100-small-bf16": Row(on([0], "gpu-downgrade"), ("precision", "gpu-upgrade")),
    "h100x8-container": Row(contradictory=("batch-size", "gpu-downgrade")),
    "h100x8-idle": Row(contradictory=CHOICES),
    "h100x8-straggler": Row(on([5], "straggler", "thermal-throttle", at_s=10), RESIZING),
    "h100x8-training": Row(contradictory=("batch-size", "gpu-downgrade")),
    "idle-holder": Row(on([0], "idle-holder"), CHOICES),
    "link-degraded": Row(on([1], "link-degraded", at_s=20), ("batch-size",)),
    "nccl-hang": Row(on(range(4), "hang", at_s=20), CHOICES),
    "rtx4090-hot": Row(on([0], "thermal-throttle", at_s=20), ("batch-size", "gpu-downgrade")),
    "rtx4090-leak": Row(on([0], "memory-leak", "memory-pressure"), ("batch-size",)),
    "server-bursty": Row(contradictory=TRAINING, watch_s=200),
    "server-idle": Row(contradictory=TRAINING, excused=("idle-holder",), watch_s=PATIENT_DEADLINE_S + OVERTIME_S),
    "server-saturated": Row(contradictory=(*TRAINING, "gpu-downgrade")),
    "t4-container": Row(contradictory=CHOICES),
    "t4-saturated": Row(on([0], "gpu-upgrade"), ("batch-size", "gpu-downgrade")),
}


class Line(NamedTuple):
    what: str
    outcome: str
    passed: bool


def judge(row: Row, report: dict[str, Any], launched_s: float) -> Iterator[Line]:
    if (error := report.get("error", {}).get("code")) or row.error:
        yield Line(f"error: {row.error or 'none'}", error or "none", error == row.error)
        return
    began_s = report["time_s"] - report["duration_s"] - launched_s
    if began_s > LATEST_START_S:
        yield Line("a prompt start", f"{began_s:.0f} s late: the machine is too busy to judge by", False)
    given = [
        Given(
            Advice(each["rule"], each["severity"], each["title"], suggest=each["suggest"]),
            each["gpus"],
            began_s + each["from_s"] + CLOCK_ERROR_S,
            began_s + (each["until_s"] or report["duration_s"]),
        )
        for each in report["advice"]
        if each["severity"] != "info"
    ]
    warned = {each.advice.rule for each in given if at_least(each.advice.severity, "warning")}
    result = score(Truth("", row.expected, row.contradictory, row.excused), given, warned, settling_s=DEADLINE_S)
    for expected, delay_s, cause_right, instead in result.marks:
        what = f"`{expected.rule}` on GPU {','.join(map(str, expected.gpus))}"
        onset_s, allowed_s = row.window(expected)
        if delay_s is None:
            yield Line(what, f"missed; got {instead}", False)
            continue
        # What was wrong from the launch can be seen only from the first sample.
        after_s = expected.onset_s + delay_s - CLOCK_ERROR_S - max(onset_s, began_s)
        yield Line(what, f"after {after_s:.0f} s, of {allowed_s} allowed", after_s <= allowed_s)
        if expected.cause:
            yield Line(f"cause: {expected.cause}", instead, bool(cause_right))
    if row.stale:
        stale = tuple(gpu["index"] for gpu in report["gpus"] if gpu["status"] == "stale")
        yield Line(f"stale: GPU {list(row.stale)}", f"GPU {list(stale)}", stale == row.stale)
    elif not row.expected:
        yield Line("no warning", ", ".join(result.warned) or f"none in {report['duration_s']:.0f} s", not warned)
    yield from (Line("nothing contradictory", advice, False) for advice in result.wrong)


def watch(name: str) -> list[Line]:
    """With none of the caller's configuration."""
    row = ROWS[name]
    advise = [sys.executable, "-m", "gputop", "advise", "--json", "--duration", str(row.duration_s)]
    with tempfile.TemporaryDirectory() as folder:
        own = {"XDG_CONFIG_HOME": folder, "GPUTOP_FEED": folder}  # or it would advise on real probed jobs too
        done = subprocess.run(
            [sys.executable, str(RIG / "rig"), name, "--", *WITH_START_TIME, *advise],
            env={k: v for k, v in os.environ.items() if k != "SLURM_JOB_ID"} | own,
            capture_output=True,
            text=True,
        )
    launched, _, report = done.stdout.partition("\n")
    if not report:
        return [Line("a report", f"exit {done.returncode}: {done.stderr.strip()[-200:]!r}", False)]
    return list(judge(row, json.loads(report), float(launched)))


def unmatched() -> set[str]:
    """Scenarios with no row, and rows with no scenario."""
    return {path.stem for path in (RIG / "scenarios").glob("*.toml")} ^ set(ROWS)


def main(names: list[str]) -> int:
    if odd := unmatched() | (set(names) - set(ROWS)):
        print(f"Not both a scenario and a row of ROWS: {', '.join(sorted(odd))}.", file=sys.stderr)
        return 2
    names = sorted(set(names) or ROWS)
    lines = {name: watch(name) for name in names if ROWS[name].burns_cpu}
    with ThreadPoolExecutor(len(names)) as pool:
        running = {}
        for name in sorted(set(names) - set(lines), key=lambda name: -ROWS[name].duration_s):
            running[name] = pool.submit(watch, name)
            time.sleep(STAGGER_S)
    lines |= {name: future.result() for name, future in running.items()}
    print("| Simulated scenario | Expected | Outcome | |\n|---|---|---|---|")
    for name in names:
        for line in lines[name]:
            print(f"| {name} | {line.what} | {line.outcome} | {'✓' if line.passed else '✗'} |")
    passed = sum(all(line.passed for line in each) for each in lines.values())
    print(f"\n{passed} of {len(names)} scenarios pass.")
    return 0 if passed == len(names) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
