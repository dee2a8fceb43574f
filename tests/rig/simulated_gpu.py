"""Let a real process drive a simulated GPU's utilization. See "Real processes" in README.md."""

import os
import struct
import time


class SimulatedGpu:
    """A queue of GPU work. Each piece is appended to the busy file as two doubles: its start and end in Unix time."""

    def __init__(self, busy_file: str) -> None:
        self._file = os.open(busy_file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        self._busy_until_s = 0.0

    def launch(self, work_s: float) -> None:
        """Queue that much work behind what is queued already, and return at once."""
        start_s = max(time.time(), self._busy_until_s)
        self._busy_until_s = start_s + work_s
        os.write(self._file, struct.pack("dd", start_s, self._busy_until_s))

    def synchronize(self) -> None:
        """Wait until the queued work is done."""
        time.sleep(max(self._busy_until_s - time.time(), 0))
