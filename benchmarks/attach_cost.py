"""Measure how much attaching slows a job, and how much CPU gputop takes while it samples the job's stacks.

    python -m benchmarks.attach_cost [--rounds 20]

One single-threaded PyTorch job runs throughout. Periods with and without `gputop advise -p` alternate, so that a drift
in the machine's speed affects both alike. It needs two idle cores.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.tables import print_header, print_row

PERIOD_S, START_UP_S = 8, 3  # gputop's start-up comes before its period, and is not counted
JOB = """
import time, torch
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 10))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1, 10**6):
    loss = torch.nn.functional.cross_entropy(model(torch.randn(512, 256)), torch.randint(10, (512,)))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}/1000000 loss {loss.item():.3f} at {time.time()}", flush=True)
"""


def cpu_s(process: psutil.Process) -> float:
    """Return the CPU time of a process and of all its descendants, running or ended."""
    total_s = 0.0
    for member in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total_s += sum(member.cpu_times()[:4])
    return total_s


def steps_per_s_in_next_period(log: Path) -> float:
    """Wait for one period, and return the job's rate during it by its own clock."""
    began_s = time.time()
    time.sleep(PERIOD_S)
    times_s = [float(line.rpartition(" ")[2]) for line in log.read_text().splitlines()[:-1] if line.startswith("step")]
    times_s = [time_s for time_s in times_s if time_s >= began_s]
    return (len(times_s) - 1) / (times_s[-1] - times_s[0])


def attached_period(pid: int, log: Path) -> tuple[float, float]:
    """Return the job's rate while gputop is attached, and the share of a core that gputop takes."""
    duration_s = START_UP_S + PERIOD_S + 1
    command = [sys.executable, "-m", "gputop", "advise", "-p", str(pid), "--json", "--duration", str(duration_s)]
    with psutil.Popen(command, stdout=subprocess.PIPE) as gputop:
        time.sleep(START_UP_S)
        before_s, began_s = cpu_s(gputop), time.monotonic()
        rate = steps_per_s_in_next_period(log)
        core_share = (cpu_s(gputop) - before_s) / (time.monotonic() - began_s)
        (job,) = json.loads(gputop.communicate()[0])["jobs"]
    if not (job["profile"] and job["progress"]):
        sys.exit("gputop did not read the job's stacks and its log, so its cost would be understated.")
    return rate, core_share


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.attach_cost", description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds, slowdowns, core_shares = parser.parse_args().rounds, [], []
    with tempfile.TemporaryDirectory() as folder:
        script, log = Path(folder, "train.py"), Path(folder, "train.log")
        script.write_text(JOB)
        with log.open("w") as output, subprocess.Popen([sys.executable, script], stdout=output) as job:
            try:
                while not log.stat().st_size and job.poll() is None:
                    time.sleep(1)
                alone_before = steps_per_s_in_next_period(log)
                for _ in range(rounds):
                    attached, core_share = attached_period(job.pid, log)
                    alone_after = steps_per_s_in_next_period(log)
                    slowdowns.append(1 - attached / statistics.mean([alone_before, alone_after]))
                    core_shares.append(core_share)
                    alone_before = alone_after
            finally:
                job.kill()
    slowdown, error = statistics.mean(slowdowns), statistics.stdev(slowdowns) / rounds**0.5
    print_header("Attached with stacks", "The job is slower by", "Standard error", "gputop and py-spy, of one core")
    print_row(f"{rounds} rounds", f"{slowdown:.1%}", f"{error:.1%}", f"{statistics.mean(core_shares):.1%}")
    return int(slowdown >= 0.01 or statistics.mean(core_shares) >= 0.05)


if __name__ == "__main__":
    sys.exit(main())
