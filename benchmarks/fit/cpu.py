"""Run small pretrained models on the CPU, and compare the peak of their tensors with the trace's.

The measurement shares nothing with the tracer: the loop is the usual one, and the bytes are those that PyTorch's
allocator reports to its profiler. The models are downloaded. The exit status is 1 if an error exceeds the target.
"""

import argparse
import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.tables import print_header
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.model import open_model
from gputop.pytorch.trace.traced import ModelSource
from gputop.pytorch.trace.tracing import Tracing
from gputop.units import MIB

TARGET = 0.05
MODELS = ("distilbert/distilgpt2", "distilbert/distilbert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct")
# With AdamW the states make most of the peak; in the others the activations and the cache count.
RECIPES = {
    "AdamW": Recipe("train", "fp32", batch=1, seq_len=256),
    "SGD": Recipe("train", "fp32", optimizer="sgd", batch=2, seq_len=256),
    "inference": Recipe("infer", "fp32", batch=4, seq_len=256, new_tokens=4),
}


def allocated_peak_bytes(run: Callable[[], object]) -> int:
    """Call `run`, and return the most bytes that it had allocated at once, beyond what existed before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda item: item.start_ns()))))


def _run_job(model: Any, recipe: Recipe) -> None:
    """Run a real model on random tokens as the recipe says, in the usual loop for inference or training."""
    tokens = torch.randint(1000, 2000, (recipe.batch, recipe.seq_len))
    if recipe.mode == "infer":
        with torch.no_grad():
            if model.can_generate():
                model.generate(tokens, max_new_tokens=recipe.new_tokens, do_sample=False)
            else:
                model(tokens)
        return
    kind = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.SGD
    optimizer = kind(model.train().parameters(), lr=1e-5, foreach=True)  # as on CUDA
    for _ in range(2 if recipe.optimizer == "adamw" else 1):  # its state exists from the second step on
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.fit.cpu", description=__doc__)
    parser.add_argument("models", metavar="MODEL", nargs="*", default=MODELS)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print_header("Real run", "Measured, MiB", "Trace as on a CPU", "Trace as on CUDA", "Stand-in as on a CPU")
    worst = 0.0
    for name in parser.parse_args().models:
        opened = open_model(name)
        assert opened.config
        real_class, standin = ModelSource(opened.config), ModelSource(shape=opened.shape)
        tracings = Tracing(real_class, cuda=False), Tracing(real_class), Tracing(standin, cuda=False)
        for title, recipe in RECIPES.items():
            model = getattr(transformers, opened.config["architectures"][0]).from_pretrained(name, dtype=torch.float32)
            weights_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
            measured = weights_bytes + allocated_peak_bytes(partial(_run_job, model, recipe))
            errors = [tracing.trace(recipe).memory.peak_bytes / measured - 1 for tracing in tracings]
            run, figures = f"{title}, {recipe.batch}×{recipe.seq_len}", " | ".join(f"{item:+.1%}" for item in errors)
            print(f"| {name.partition('/')[2]}, {run} | {measured / MIB:,.0f} | {figures} |", flush=True)
            worst = max(worst, abs(errors[0]))
    return worst > TARGET


if __name__ == "__main__":
    sys.exit(main())
