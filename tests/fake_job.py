"""Stands in for a probed job: python fake_job.py NAME=VALUE... It reports at once what would take seconds."""

import json
import os
import signal
import subprocess
import sys
import time

MIB = 2**20
given = dict(word.split("=", 1) for word in sys.argv[1:])
batch = min(int(given.get("batch", 1)), int(given.get("dataset", 10**9)))
step_s = (0.016 + 0.001 * batch) / (2 if given.get("precision") == "bf16" else 1)
with open("started", "a") as started:
    print(os.getpid(), json.dumps(given), file=started)
if batch > int(given.get("wall", 10**9)):
    os.kill(os.getpid(), signal.SIGKILL) if given.get("say") is None else sys.exit(given["say"])
if batch > int(given.get("hang", 10**9)):
    time.sleep(600)
if "stubborn" in given:  # it ignores Ctrl-C, and so does an orphan of its own in another session
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    subprocess.run(["sh", "-c", "sleep 600 & echo $! >> started"], start_new_session=True)
held = b"x" * (int(given.get("host_mib", 0)) * batch * MIB)
for _ in range(int(given.get("forks", 0))):
    if not os.fork():
        time.sleep(600)
for report in range(1, int(given.get("reports", 10**4)) + 1):
    for rank in range(int(given.get("ranks", 1))):
        facts = {"pid": 10 + rank, "rank": rank, "batch_size": batch, "device": given.get("device", "cuda")}
        facts |= {"accumulation_steps": int(given["accum"])} if "accum" in given else {}
        counts = {"steps": 100 * report, "timed_steps": 100 * report, "timed_s": 100 * report * step_s}
        counts |= {"samples": 100 * report * batch, "reserved_peak_bytes": (1000 + 10 * batch) * MIB}
        counts["out_of_memory_errors"] = int(batch > int(given.get("caught", 10**9)))
        path = f"{os.environ['GPUTOP_FEED']}/{10 + rank}"
        with open(path, "w") as file:
            json.dump({"schema": "gputop.feed/1", "facts": facts | {"workers": 2}, "counts": counts}, file)
        os.replace(path, f"{path}.json")
    time.sleep(0.02)
if "stubborn" in given:
    time.sleep(600)
