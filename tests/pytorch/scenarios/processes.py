"""Jobs that fork, fail, or start the probe themselves."""

import contextlib
import json
import os
import sys
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch
from parts import STEPS, job, loader, mlp, simply, train
from torch import nn


def _rank(rank, store):
    torch.distributed.init_process_group("gloo", store=torch.distributed.FileStore(store, 2), rank=rank, world_size=2)
    simply(nn.parallel.DistributedDataParallel(mlp()), 5, 8)
    torch.distributed.barrier()


@job
def ranks():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    started = torch.multiprocessing.start_processes(_rank, (f"store{os.getpid()}",), 2, False, start_method="fork")
    while not started.join():
        pass
    return started.pids()


@job
def wrong_shape():
    model = mlp()
    train(model, lambda: model(torch.randn(5, 8)), 2)  # the probe then observes each product
    try:
        model(torch.randn(5, 9))
    except RuntimeError as error:
        return [frame.name for frame in traceback.extract_tb(error.__traceback__) if "gputop_probe" in frame.filename]


@job
def out_of_memory():
    class Greedy(nn.Linear):
        def forward(self, x):
            return torch.empty(2**60, dtype=torch.uint8)

    for _ in range(2):
        with contextlib.suppress(RuntimeError):
            nn.Sequential(Greedy(1, 1))(torch.randn(5, 8))
    report, until = Path(os.environ["GPUTOP_FEED"], f"{os.getpid()}.json"), time.monotonic() + 30
    while not report.exists() and time.monotonic() < until:
        time.sleep(0.01)
    return json.loads(report.read_text())["counts"]


@job
def recovered_inside_cudnn():
    """The allocator counts an error that cuDNN catches before it tries another plan."""
    runtime = sys.modules["gputop_probe.runtime"]
    cuda = SimpleNamespace(is_initialized=lambda: True, device_count=lambda: 1)
    cuda.memory_stats_as_nested_dict = lambda _: {"num_ooms": 3, "num_alloc_retries": 3}
    runtime.memory = lambda *_, memory=runtime.memory: memory(SimpleNamespace(cuda=cuda), None)
    simply(mlp(), 5, 8)


@job
def kernels_refused():
    torch._C._dispatch_library = None
    simply(mlp(), 5, 8)


@job
def fault():
    model = mlp()
    simply(model, 5, 8)
    sys.modules["gputop_probe.steps"].Steps.record_backward = lambda *_: 1 / 0
    return len(simply(model, 5, 8))


@job
def folder_gone():
    watcher = sys.modules["gputop_probe.fast_path"].WATCHER
    watcher.start("gone")
    return [len(simply(mlp(), 5, 8)), os.path.exists("gone")]


@job
def told():
    import gputop

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gputop.probe() as probe:
        for _ in range(STEPS):
            train(model, lambda: model(torch.randn(5, 8)), 2, optimizer)
            probe.step(tokens=70)


@job
def started_late():
    import gputop

    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with gputop.probe():
        for _ in range(STEPS):
            train(model, lambda: model(torch.randn(5, 8)), 1, optimizer)
            scheduler.step()


@job
def uncaught_out_of_memory():
    torch.empty(2**60, dtype=torch.uint8)


@job
def first_step_too_large():
    model = mlp()
    torch.optim.SGD(model.parameters(), 0.1)
    with torch.no_grad():
        [model(x) for x, _ in loader()]
    with contextlib.suppress(RuntimeError):
        model(torch.zeros(1, 8).expand(2**50, 8))


@job
def watches_a_held_out_loss():
    model, held_out = mlp(), torch.randn(100, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, _ in loader(30):
        train(model, lambda: model(x), 1, optimizer)  # noqa: B023
        with torch.no_grad():
            model(held_out)


@job
def uncaught_interrupt():
    simply(mlp(), 5, 8)
    raise KeyboardInterrupt


@job
def launcher():
    torch.optim.SGD(mlp().parameters(), 0.1)
    return len(list(loader()))
