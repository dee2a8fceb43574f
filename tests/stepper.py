"""Stands in for a job with the probe in it, without the seconds that torch takes: stepper.py [NAME=JSON...]

It reports 50 steps of 0.1 s, mostly spent waiting for data, prints its pid, and ends when standard input does.
"""

import json
import os
import sys

given = {name: json.loads(value) for name, _, value in (word.partition("=") for word in sys.argv[1:])}
rank = {"rank": int(os.environ["RANK"]), "world_size": 2} if "RANK" in os.environ else {}
facts = {"pid": os.getpid(), "device": "cpu", "workload": "train", "batch_size": 32, "workers": 0} | rank | given


def write(steps, ended):
    counts = {"steps": steps, "timed_steps": steps, "timed_s": steps / 10, "data_wait_s": steps * 0.08, "ended": ended}
    path = os.path.join(os.environ["GPUTOP_FEED"], f"{os.getpid()}.json")
    with open(f"{path}.draft", "w") as file:
        json.dump({"schema": "gputop.feed/1", "facts": facts, "counts": counts | {"samples": 32 * steps}}, file)
    os.replace(f"{path}.draft", path)


if not given.get("late"):
    write(50, False)
os.write(1, f"{os.getpid()}\n".encode())
sys.stdin.read()
write(60, True)
