"""What reading logs costs, and how fast hostile files are refused: python -m benchmarks.importing [ROWS]

ROWS is of the large CSV; 0 tries only the hostile files. The logs are simulated.
 Each figure is of a process of its own: its CPU time, start-up included, and its peak memory.
"""

import gzip
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path

from benchmarks import simulated_logs as logs
from gputop.units import MIB

WEEK_S = 7 * 86400
BOMB_MIB = 1024
_READ = """import collections, pathlib, sys
from gputop.collectors.files import open_recording
collections.deque(open_recording(pathlib.Path(sys.argv[1])).samples(), maxlen=0)"""
_HEADER, _ROW = (line.encode() + b"\n" for line in logs.query_csv(logs.noisy(1, 1)))
_JSON, _XML = b'{"query_time": "2026-01-31T12:00:00", "gpus": ', b"<nvidia_smi_log><gpu>"


def bomb(head: bytes, unit: bytes) -> Iterator[bytes]:
    """Members of 16 MiB, so that it is quick to make."""
    return chain([gzip.compress(head)], repeat(gzip.compress(unit * (16 * MIB // len(unit))), BOMB_MIB // 16))


_ENTITIES = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">\n' for n in range(1, 10)).encode()
HOSTILE: dict[str, Callable[[], Iterable[bytes]]] = {
    "a line of 256 MiB": lambda: chain([_HEADER, _ROW], repeat(b"x" * MIB, 256)),
    "JSON 20,000 deep": lambda: [_JSON, b"[" * 20_000, b"]" * 20_000, b"}\n"],
    "JSON of 64 MiB": lambda: chain([_JSON, b"[\n"], repeat(b"[],\n" * (MIB // 4), 64)),
    "XML 20,000 deep": lambda: [_XML, b"<a>" * 20_000, b"</a>" * 20_000, b"</gpu></nvidia_smi_log>\n"],
    "XML of 64 MiB": lambda: chain([_XML], repeat(b"<a>\n" * (MIB // 4), 64)),
    "XML entities": lambda: [b"<!DOCTYPE nvidia_smi_log [\n", _ENTITIES, b"]>\n", _XML, b"&e9;</gpu></nvidia_smi_log>"],
    "gzip of zeros": lambda: bomb(b"", b"\0"),
    "gzip of newlines": lambda: bomb(_HEADER + _ROW, b"\n"),
    "gzip of junk lines": lambda: bomb(_HEADER + _ROW, b"Epoch 1: loss 2.31, 14 it/s\n"),
    "gzip of one row": lambda: bomb(_HEADER, _ROW),
    "gzip of one row, no clock": lambda: bomb(b"utilization.gpu [%]\n", b"0 %\n"),
}


def measure(label: str, *arguments: str) -> None:
    child = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    error = child.stderr.read() if child.stderr else ""
    _, status, usage = os.wait4(child.pid, 0)
    outcome = {0: "read", 2: "refused: "}.get(os.waitstatus_to_exitcode(status), "FAILED: ") + error.strip()[-100:]
    print(f"{label:<42}{usage.ru_utime + usage.ru_stime:6.1f} s{usage.ru_maxrss / 1000:6.0f} MB  {outcome}", flush=True)


def main(rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log"

        def write(lines: Iterable[str], packed: bool = False) -> str:
            with gzip.open(path, "wt") if packed else path.open("w") as file:
                file.writelines(line + "\n" for line in lines)
            return str(path)

        for label, pieces in HOSTILE.items():
            with path.open("wb") as file:
                file.writelines(pieces())
            measure(label, "-m", "gputop", "advise", str(path))
        if not rows:
            return
        for gpus in (1, 8):
            measure(
                f"CSV, {rows:,} rows, {gpus} GPUs",
                "-c",
                _READ,
                write(logs.query_csv(logs.noisy(rows // gpus, gpus, steps_a_watt=100))),
            )
        for name, writer in logs.WRITERS.items():
            measure(f"{name}, an hour of 8 GPUs", "-c", _READ, write(writer(logs.noisy(3600, 8))))
        at_rest = repeat([logs.Load(0, 0, 60, 30)], WEEK_S)
        measure("dcgmi-dmon, a week at rest, gzipped", "-c", _READ, write(logs.dcgmi(at_rest), packed=True))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
