"""What the recorder loses to SIGKILL on eight simulated GPUs: python -m benchmarks.recorder"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.tables import print_header, print_row
from gputop.cli.flag_values import number
from gputop.recording.recorder.history import RecordedHistory
from gputop.recording.recorder.timeline import place_segments

RIG = [sys.executable, str(Path(__file__).parent.parent / "tests/rig/rig"), "h100x8-training", "--at", "20", "--"]
LOSS_AT_MOST_S = 5
AT_ONCE = 5
INTERVALS_S = (0.1, 0.25, 0.5, 1, 1, 2, 3)
SMALL_MB = 0.1


class Trial(NamedTuple):
    interval_s: float
    disk_mb: float
    after_s: float


class Outcome(NamedTuple):
    loss_s: float
    segments: int
    notes: list[str]


def trials(n: int, seed: int) -> list[Trial]:
    rng = random.Random(seed)

    def trial(i: int) -> Trial:
        if i % 10 == 0:  # about as its first minute ends, where a snapshot starts a new gzip member
            return Trial(rng.choice(INTERVALS_S), 1000, rng.uniform(57, 66))
        if i % 2:  # a new segment every few seconds
            return Trial(rng.choice(INTERVALS_S[:2]), SMALL_MB, rng.uniform(4, 25))
        return Trial(rng.choice(INTERVALS_S), 1000, rng.uniform(0.5, 20))

    return list(map(trial, range(n)))


def start(folder: str, *flags: str) -> subprocess.Popen[bytes]:
    """Returns once it has said that it is recording."""
    argv = [sys.executable, "-m", "gputop", "record", "--folder", folder, "--config", os.devnull, *flags]
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if not process.stderr or b"Recording" not in (said := process.stderr.readline()):
        raise SystemExit(f"The recorder did not start: {said!r}")
    return process


def kill(trial: Trial) -> Outcome:
    """The loss runs from the last sample that can be read back to the kill."""
    with tempfile.TemporaryDirectory() as folder:
        with start(folder, f"--interval={trial.interval_s}", f"--disk-mb={trial.disk_mb}") as process:
            began_s = time.time()
            time.sleep(trial.after_s)
            process.kill()
            killed_s = time.time()
        parts = place_segments(Path(folder))
        history = RecordedHistory(parts)
        last_s = max((sample.time_s for sample in history.samples()), default=began_s)
        return Outcome(killed_s - last_s, parts[-1].segment.number if parts else 0, history.notes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=number(int, 1), default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if "NVML_RIG_STATE" not in os.environ:
        return subprocess.call([*RIG, sys.executable, "-m", "benchmarks.recorder", *sys.argv[1:]])
    with ThreadPoolExecutor(AT_ONCE) as pool:
        outcomes = list(pool.map(kill, trials(args.kills, args.seed)))
    losses_s = sorted(outcome.loss_s for outcome in outcomes)
    notes = [note for outcome in outcomes for note in outcome.notes]
    print_header("Kills", "Median loss, s", "Largest loss, s", "Reports of damage", text_columns=0)
    print_row(len(outcomes), f"{losses_s[len(losses_s) // 2]:.1f}", f"{losses_s[-1]:.1f}", len(notes))
    later_segment = sum(outcome.segments > 1 for outcome in outcomes)
    print(f"\n{later_segment} kills came after the recorder had started a new segment.", *notes, sep="\n")
    return int(losses_s[-1] > LOSS_AT_MOST_S or bool(notes))


if __name__ == "__main__":
    sys.exit(main())
