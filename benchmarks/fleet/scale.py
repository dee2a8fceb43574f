"""What the real monitor costs on a fleet, in a terminal: python -m benchmarks.fleet.scale --hosts 16 128

A stand-in `ssh` replays prepared streams, so the figures are gputop's own, without those of ssh clients.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from statistics import median

from benchmarks.onlooker import Onlooker, queued_s_of
from benchmarks.tables import print_header, print_row
from gputop.recording.snapshot.codec import Encoder, header_line
from gputop.samples import Origin, Sample
from scripts.simulate_fleet import cluster_hosts
from tests.rig.nvmlrig.terminal import Terminal
from tests.rig.nvmlrig.usage import cpu_seconds

INTERVAL_S, SETTLE_S = 2, 30
KEYS = (
    (b"m", "~Waste 0"),
    (b"M", "Utilization 0"),
    (b"\r", "Esc fleet"),
    (b"\t", "Esc back"),
    (b"\x1b[Z", "Esc fleet"),
    (b"\x1b[27u", "m metric"),  # Esc, without the wait for a sequence
    (b"a", "c copy"),
    (b"a", "m metric"),
)
SSH = f"""#!/bin/bash
for word; do [[ $word = node* ]] && host=$word; done
exec 3<>"${{0%/*}}/never"
printf '#gputop hello\\n#gputop try gputop\\n'
exec <"${{0%/*}}/$host"
read -r line; echo "$line"
while read -r line; do echo "$line"; read -t {INTERVAL_S} -u 3; done
"""


def streams(hosts: int, seconds: float, one_job: bool = False) -> Iterator[Iterator[Sample]]:
    """The demo's eight hosts again and again; or its job of four, on all."""
    made = [list(each) for each in cluster_hosts(seconds, INTERVAL_S)]
    for number in range(hosts):
        like = (2 if number == 2 else number % 2) if one_job else number % len(made)
        yield _renamed(made[like], f"node{number + 1}", 0 if one_job else number // len(made))


def _renamed(samples: list[Sample], name: str, rack: int) -> Iterator[Sample]:
    host = samples[0].host._replace(name=name)
    processes = tuple(
        each._replace(group=each.group and f"{each.group}-{rack}", command=f"{each.command} --seed {rack}")
        for each in samples[0].processes
    )
    return (sample._replace(host=host, processes=processes) for sample in samples)


def prepare(folder: Path, hosts: int, seconds: float, one_job: bool) -> None:
    header = header_line(Origin(simulated=True, about="A benchmark."))
    for number, samples in enumerate(streams(hosts, seconds, one_job), 1):
        (folder / f"node{number}").write_bytes(header + b"".join(map(Encoder(header).encode, samples)))
    os.mkfifo(folder / "never")
    (folder / "ssh").write_text(SSH)
    (folder / "ssh").chmod(0o755)


def peak_mb(pid: int | str = "self") -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def measure(hosts: int, seconds: float) -> str:
    """Run the monitor while pressing keys, and print a table row. Return a note on the effect of other programs."""
    argv = [sys.executable, "-m", "gputop", "--ssh", f"node[1-{hosts}]", "--interval", str(INTERVAL_S)]
    with Terminal(argv) as terminal:
        onlooker = Onlooker(terminal)
        onlooker.wait_for("m metric", 120)
        onlooker.pass_time(SETTLE_S)
        began_s, cpu_s, waits = time.monotonic(), cpu_seconds(terminal.pid), []
        for key, answer in cycle(KEYS):
            onlooker.pass_time(0.1)
            pressed_s, queued_s = time.monotonic(), queued_s_of(terminal.pid)
            os.write(terminal.fd, key)
            shown_s, then_queued_s = onlooker.wait_for(answer, 20)
            wait_s = shown_s - pressed_s
            waits.append((1000 * wait_s, 1000 * max(wait_s - then_queued_s + queued_s, 0)))
            if time.monotonic() - began_s > seconds:
                break
        cpu_pct = 100 * (cpu_seconds(terminal.pid) - cpu_s) / (time.monotonic() - began_s)
        whole_ms, own_ms = zip(*waits)
        cpu = f"{cpu_pct:.1f}" if cpu_pct < 10 else f"{cpu_pct:.0f}"
        key_times = f"{median(whole_ms):.0f}", f"{max(whole_ms):.0f}"
        print_row(f"{8 * hosts:,}", cpu, f"{peak_mb(terminal.pid):.0f}", *key_times)
        return (
            f"{8 * hosts} GPUs: without waiting for a core, the median of {len(waits)} keys took "
            f"{median(own_ms):.0f} ms and the slowest {max(own_ms):.0f} ms (load {os.getloadavg()[0]:.1f})."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[16, 128])
    parser.add_argument("--seconds", type=float, default=90)
    parser.add_argument("--one-job", action="store_true", help="on all hosts")
    args, path = parser.parse_args(), os.environ["PATH"]
    print_header("GPUs", "CPU, % of a core", "Memory, MB", "Median key, ms", "Slowest key, ms", text_columns=0)
    notes = []
    for hosts in args.hosts:
        with tempfile.TemporaryDirectory() as folder:
            prepare(Path(folder), hosts, args.seconds + SETTLE_S + 60, args.one_job)
            os.environ["PATH"] = f"{folder}:{path}"
            notes.append(measure(hosts, args.seconds))
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
