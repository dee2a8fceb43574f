"""A training job with one planted stall, which times that stall itself.

Usage: job.py CASE cpu|rig STEP_MS SECONDS. It writes job.pid once it trains, and its stall's share to share.txt.
"""

import json
import os
import re
import subprocess
import sys
import time
import zlib
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

CASE, DEVICE, STEP_S, DURATION_S = sys.argv[1], sys.argv[2], int(sys.argv[3]) / 1000, float(sys.argv[4])
BATCH = 8
TEXT = "the quick brown fox, 12 times " * 200
NOISE = os.urandom(50_000)
IMAGE = np.random.rand(200, 200)


def stall_logging() -> None:
    Path("log.json").write_text(json.dumps([{"step": step, "loss": step / 7} for step in range(500)]))


def stall_metric() -> None:
    sum(1 for first in range(120) for second in range(120) if first > second)


def stall_tokenizing() -> None:
    [hash(word) % 1000 for word in re.findall(r"\w+", TEXT)]


def stall_save() -> None:
    torch.save(MODEL.state_dict(), "model.pt")


def stall_sleep() -> None:
    time.sleep(0.002)


def stall_augmenting() -> None:
    np.sort(np.rot90(IMAGE) * 1.1)


def stall_compressing() -> None:
    zlib.compress(NOISE, 9)


def stall_subprocess() -> None:
    subprocess.run(["sleep", "0.002"])


class Data(torch.utils.data.Dataset):  # type: ignore[misc]
    """Random samples, each of which takes `load_s` to load."""

    def __init__(self, load_s: float) -> None:
        self.load_s, self.rows = load_s, torch.randn(64, 256)

    def __len__(self) -> int:
        return 10**5

    def __getitem__(self, index: int) -> Any:
        if self.load_s:
            time.sleep(self.load_s)
        return self.rows[index % 64]


def repeats_for(work: Any, wanted_s: float) -> int:
    """Return how often `work` must be called to take that long."""
    work()
    began_s = time.perf_counter()
    for _ in range(10):
        work()
    return max(round(wanted_s * 10 / (time.perf_counter() - began_s)), 1)


def train_on(batch: Any) -> None:
    """Take one real training step."""
    MODEL(batch.repeat(1 if DEVICE == "rig" else 32, 1)).sum().backward()
    OPTIMIZER.step()
    OPTIMIZER.zero_grad()


torch.set_num_threads(1)
MODEL = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256))
OPTIMIZER = torch.optim.SGD(MODEL.parameters(), lr=1e-9)
work_s = 0.6 * STEP_S
stall = globals().get("stall_metric" if CASE == "hidden" else f"stall_{CASE}")
stall_repeats = repeats_for(stall, 0.4 * STEP_S) if stall else 0
step_repeats = 1 if DEVICE == "rig" else repeats_for(partial(train_on, torch.randn(BATCH, 256)), work_s)
load_s = {"getitem": 0.4 * STEP_S, "workers": 2 * STEP_S}.get(CASE, 0) / BATCH
batches = iter(torch.utils.data.DataLoader(Data(load_s), BATCH, num_workers=2 if CASE == "workers" else 0))
if DEVICE == "rig":
    from simulated_gpu import SimulatedGpu

    gpu = SimulatedGpu("gpu.busy")
Path("job.pid").write_text(str(os.getpid()))

began_s, stalled_s = time.perf_counter(), 0.0
while (step_began_s := time.perf_counter()) - began_s < DURATION_S:
    batch = next(batches)
    stalled_s += time.perf_counter() - step_began_s if load_s else 0
    for _ in range(step_repeats):
        train_on(batch)
    if DEVICE == "rig":
        gpu.launch(work_s)
        if CASE != "hidden":  # as in PyTorch, `item` waits for the GPU and has no Python frame
            SimpleNamespace(item=partial(time.sleep, work_s)).item()
    stall_began_s = time.perf_counter()
    for _ in range(stall_repeats):
        stall()  # type: ignore[misc]
    stalled_s += time.perf_counter() - stall_began_s
    if CASE == "hidden":
        gpu.synchronize()
Path("share.txt").write_text(str(100 * stalled_s / (time.perf_counter() - began_s)))
