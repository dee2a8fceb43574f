"""Jobs that cast or shard their weights as FSDP2 and DeepSpeed do, and jobs with more than one model."""

import copy
import os
import sys

import torch
from parts import STEPS, job, loader, mlp, simply, train
from torch import nn


def sharded(model, groups):
    """Train with FSDP2 in bf16, with each of `groups` sharded on its own."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    for group in (*groups, model):
        fully_shard(group, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return simply(model, 5, 8)


@job
def fsdp2_on_each_layer():
    model = mlp()
    return sharded(model, [model[0], model[3]])


@job
def fsdp2_on_a_compiled_block():
    model = nn.Sequential(mlp(), nn.LayerNorm(4), nn.Linear(4, 2))
    model[0] = nn.Sequential(Compiled(model[0]))
    return sharded(model, [model[0], [model[1], model[2]]])


class Compiled(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers
        self.compile(backend="eager")

    def forward(self, x):
        return self.layers(x)


class Casting(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(x.dtype))


@job
def casts_in_forward():
    model = nn.Sequential(Casting(8, 16), Casting(16, 4))
    with torch.autocast("cpu", enabled=False):
        return train(model, lambda: model(torch.randn(5, 8).bfloat16()))


def without_counting_flops():
    os.environ["GPUTOP_FLOPS"] = "0"
    sys.modules["gputop_probe.fast_path"].WATCHER.start(os.environ["GPUTOP_FEED"])


@job
def casts_in_forward_uncounted():
    without_counting_flops()
    casts_in_forward()


@job
def mostly_compiled_uncounted():
    without_counting_flops()
    simply(nn.Sequential(Compiled(mlp()), nn.Linear(4, 1)), 5, 8)


@job
def zero_stage_3():
    """The optimizer steps once for each group, on flat copies, and the weights are empty between their uses."""
    model = mlp()
    weights = {weight: weight.data for weight in model.parameters()}
    copies = [torch.zeros(size, requires_grad=True) for size in (192, 20)]
    optimizer = torch.optim.SGD([{"params": [flat]} for flat in copies], 0.1, momentum=0.9)
    groups = optimizer.param_groups
    for _ in range(STEPS):
        for weight, data in weights.items():
            weight.data, weight.ds_numel, weight.ds_tensor = data, data.numel(), data
        model(torch.randn(5, 8)).sum().backward()
        for weight in weights:
            weight.grad, weight.data = None, torch.empty(0)
        for group, flat in zip(groups, copies):
            optimizer.param_groups, flat.grad = [group], torch.ones_like(flat)
            optimizer.step()


@job
def weights_kept_elsewhere():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(5, 8)).sum().backward()
    for weight in model.parameters():
        weight.grad, weight.data = None, torch.empty(0)
    optimizer.step()


@job
def two_models():
    first, second = mlp(), nn.Linear(8, 2).bfloat16()
    second(torch.randn(1, 8).bfloat16())  # a check of its shapes
    kept = torch.optim.Adam(first.parameters())
    batches = iter(loader(45))
    train(first, lambda: first(next(batches)[0]), 9, kept)
    first(torch.randn(30, 8))  # a prediction without no_grad()
    train(second, lambda: second(torch.randn(7, 8).bfloat16()))


@job
def compiled_model_then_plain():
    simply(Compiled(mlp()), 5, 8)
    simply(mlp(), 5, 8)


@job
def two_models_in_inference():
    with torch.no_grad():
        for model, size, calls in ((mlp(), 5, 9), (nn.Linear(8, 2), 7, STEPS)):
            for _ in range(calls):
                model(torch.randn(size, 8))


@job
def second_model_too_large():
    simply(mlp(), 5, 8)
    try:
        nn.Linear(8, 2)(torch.zeros(1, 8).expand(2**50, 8))
    except RuntimeError:
        return


@job
def gan_after_pretraining():
    maker, judge = nn.Linear(3, 8), mlp()
    makes, judges = torch.optim.SGD(maker.parameters(), 0.01), torch.optim.SGD(judge.parameters(), 0.01)
    train(maker, lambda: maker(torch.randn(5, 3)), optimizer=makes)
    for _ in range(STEPS):
        with torch.no_grad():
            fake = maker(torch.randn(5, 3))
        train(judge, lambda: judge(fake), 1, judges)  # noqa: B023
        train(maker, lambda: judge(maker(torch.randn(5, 3))), 1, makes)


@job
def average_of_the_weights():
    model = mlp()
    average, optimizer = copy.deepcopy(model).eval(), torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        train(model, lambda: model(torch.randn(5, 8)), 3, optimizer)
        with torch.no_grad():
            for _ in range(STEPS):
                average(torch.randn(9, 8))
