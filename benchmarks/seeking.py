"""How soon a minute of a long snapshot is on the screen: PYTHONPATH=tests/rig python -m benchmarks.seeking FILE"""

import os
import random
import statistics
import sys
import time
from itertools import takewhile
from pathlib import Path

from nvmlrig.terminal import Terminal

from gputop.collectors.files import open_recording
from gputop.collectors.player import SLACK_S
from gputop.snapshot.recording import Recording
from gputop.units import clock
from gputop.when import date_and_time

MINUTES, LIMIT_S, PATIENCE_S = 20, 2, 30


def _seconds_until(terminal: Terminal, text: str, since: float) -> float:
    return time.monotonic() - since if terminal.wait_for(text, PATIENCE_S) else PATIENCE_S


def _last_before(recording: Recording, time_s: float) -> float:
    return max(takewhile(time_s.__ge__, (sample.time_s for sample in recording.samples(time_s - 5))))


def measure(path: Path) -> bool:
    """Whether each opened in time: from the shell with --at, and by a key in the open replay."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an editable gputop compiles itself
    recording, rng = open_recording(path), random.Random(0)
    first = next(recording.samples())
    length_s, offset_s = recording.end_s() - first.time_s, first.host.utc_offset_s
    waits: dict[str, list[float]] = {"From the shell, with --at": [], "By a key": []}
    for _ in range(MINUTES + 1):
        at_s, tenth = first.time_s + rng.randrange(int(length_s)), rng.randrange(1, 10)
        replay = [sys.executable, "-m", "gputop", "replay", str(path), "--at", date_and_time(at_s, offset_s)]
        with Terminal(replay) as terminal:
            waits["From the shell, with --at"].append(_seconds_until(terminal, "paused", terminal.started))
            terminal.drain(0.3)
            shown_s = _last_before(recording, first.time_s + length_s * tenth / 10 + SLACK_S)
            pressed = time.monotonic()
            os.write(terminal.fd, str(tenth).encode())
            waits["By a key"].append(_seconds_until(terminal, clock(shown_s, offset_s), pressed))
    for name, (_, *seconds) in waits.items():  # the first run fills the caches
        print(f"{name}: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s, of {MINUTES}")
    return all(max(seconds[1:]) <= LIMIT_S for seconds in waits.values())


if __name__ == "__main__":
    sys.exit(int(not measure(Path(sys.argv[1]))))
