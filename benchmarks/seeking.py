"""How soon a minute of a long snapshot is on the screen: python -m benchmarks.seeking FILE"""

import os
import random
import statistics
import sys
import time
from itertools import takewhile
from pathlib import Path

from benchmarks.onlooker import Onlooker
from benchmarks.tables import print_header, print_row
from gputop.collectors.files import open_recording
from gputop.recording.playback.player import SLACK_S
from gputop.recording.recording import Recording
from gputop.units import clock
from gputop.when import date_and_time
from tests.rig.nvmlrig.terminal import Terminal

MINUTES, LIMIT_S, PATIENCE_S = 20, 2, 30
FROM_SHELL, BY_KEY = "Opening it at a given time with `--at`", "Jumping to another time with a key"


def _last_before(recording: Recording, time_s: float) -> float:
    return max(takewhile(time_s.__ge__, (sample.time_s for sample in recording.samples(time_s - 5))))


def measure(path: Path) -> bool:
    """Print table rows of how long random times in the snapshot take to open. Return whether all were quick enough."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an editable gputop compiles itself
    recording, rng = open_recording(path), random.Random(0)
    first = next(recording.samples())
    length_s, offset_s = recording.end_s() - first.time_s, first.host.utc_offset_s
    waits: dict[str, list[float]] = {FROM_SHELL: [], BY_KEY: []}
    for _ in range(MINUTES + 1):
        at_s, tenth = first.time_s + rng.randrange(int(length_s)), rng.randrange(1, 10)
        replay = [sys.executable, "-m", "gputop", "replay", str(path), "--at", date_and_time(at_s, offset_s)]
        with Terminal(replay) as terminal:
            onlooker = Onlooker(terminal)
            waits[FROM_SHELL].append(onlooker.wait_for("paused", PATIENCE_S)[0] - terminal.started)
            onlooker.pass_time(0.3)
            shown_s = _last_before(recording, first.time_s + length_s * tenth / 10 + SLACK_S)
            pressed = time.monotonic()
            os.write(terminal.fd, str(tenth).encode())
            waits[BY_KEY].append(onlooker.wait_for(clock(shown_s, offset_s), PATIENCE_S)[0] - pressed)
    for name, (_, *seconds) in waits.items():  # the first run fills the caches
        print_row(name, f"{statistics.median(seconds):.2f} s (slowest {max(seconds):.2f} s)")
    return all(max(seconds[1:]) <= LIMIT_S for seconds in waits.values())


if __name__ == "__main__":
    print_header("Action", "Median time")
    sys.exit(int(not measure(Path(sys.argv[1]))))
