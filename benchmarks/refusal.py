"""How soon, and in how much memory, hostile snapshots are refused: python -m benchmarks.refusal"""

import gzip
import os
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

from gputop.bundled import bundled

LIMIT_S, LIMIT_MB = 2, 200
_LINE = b'{"t":1890000000,"x":'
CASES = {  # a piece, and how many times it is repeated
    "a 4 GiB line": (b"0" * 2**20, 4096),
    "4 GiB of blank lines": (b"\n" * 2**20, 4096),
    "4 GiB of one instant": (b'{"t":1890000000}\n' * 2**16, 3855),
    "deep nesting": (_LINE + b"[" * 200_000 + b"\n", 1),
    "two million objects in a line": (_LINE + b"[" + b"{}," * 2_000_000 + b"{}]}\n", 1),
}
COMMANDS = (["advise"], ["advise", "--since", "1s"], ["verify"])


def main() -> int:
    start = b"".join(gzip.decompress((bundled("snapshots") / "leak.jsonl.gz").read_bytes()).splitlines(True)[:4])
    worst_s = worst_mb = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for name, (piece, times) in CASES.items():
            path, packer = Path(folder, "hostile.gz"), zlib.compressobj(wbits=31)
            first, other = (packer.compress(piece) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
            path.write_bytes(gzip.compress(start) + first + other * (times - 1))
            for command in COMMANDS:
                with subprocess.Popen([sys.executable, "-m", "gputop", *command, path], stdout=subprocess.PIPE) as run:
                    refused = run.stdout is not None and b"damaged" in run.stdout.read()
                    used = os.wait4(run.pid, 0)[2]
                cpu_s, peak_mb = used.ru_utime + used.ru_stime, used.ru_maxrss / 1000
                print(f"{name}, {' '.join(command)}: {cpu_s:.2f} s of CPU, {peak_mb:.0f} MB, refused: {refused}")
                worst_s, worst_mb = max(worst_s, cpu_s if refused else LIMIT_S), max(worst_mb, peak_mb)
    return int(worst_s >= LIMIT_S or worst_mb >= LIMIT_MB)


if __name__ == "__main__":
    sys.exit(main())
