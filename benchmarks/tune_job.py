"""An ordinary training script on one CPU thread, which knows nothing of gputop. benchmarks/tune.py runs it.

With --seconds it stops after that much CPU time, and prints its own measure of its throughput and peak memory. On one
thread, that is the throughput of a quiet machine whatever else runs.
"""

import argparse
import resource
import time
from typing import Any

import torch
from torch import nn

WARM_UP_S = 0.5


def mlp(batch: int) -> tuple[Any, Any]:
    """Large weights make a step's fixed cost high, so it gains from a large batch."""
    layers = [layer for _ in range(3) for layer in (nn.Linear(1024, 1024), nn.LayerNorm(1024), nn.GELU())]
    return nn.Sequential(*layers, nn.Linear(1024, 10)), torch.randn(batch, 1024)


def cnn(batch: int) -> tuple[Any, Any]:
    """Its activations outgrow the caches, so a large batch is slower."""
    blocks = [(nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for inputs in (3, 16, 16)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    return nn.Sequential(*(layer for block in blocks for layer in block), *head), torch.randn(batch, 3, 32, 32)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=("mlp", "cnn"))
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--layout", choices=("contiguous_format", "channels_last"))
    parser.add_argument("--seconds", type=float, default=3600)
    args = parser.parse_args()
    torch.set_num_threads(1)
    model, inputs = {"mlp": mlp, "cnn": cnn}[args.model](args.batch_size)
    if args.layout:
        model, inputs = (each.to(memory_format=getattr(torch, args.layout)) for each in (model, inputs))
    labels, optimizer = torch.randint(10, (args.batch_size,)), torch.optim.AdamW(model.parameters(), 1e-5)

    def train(seconds: float) -> float:
        began_s, steps = time.process_time(), 0
        while (taken_s := time.process_time() - began_s) < seconds or steps < 2:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels.random_(10)).backward()
            optimizer.step()
            steps += 1
        return float(steps * args.batch_size / taken_s)

    train(WARM_UP_S)
    print(train(args.seconds), 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


if __name__ == "__main__":
    main()
