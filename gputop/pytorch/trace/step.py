"""One step of a model on fake tensors, as it runs once a job has warmed up."""

import contextlib
import logging
import warnings
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch._subclasses.fake_tensor import FakeTensorMode

from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.quantization import Quantization
from gputop.estimate.memory.recipe import Recipe
from gputop.pytorch.trace.cache import cached_tensors, kept_bytes
from gputop.pytorch.trace.kernels import like_cuda
from gputop.pytorch.trace.meter import GRADIENTS, KV_CACHE, OPTIMIZER, MemoryMeter, Moment
from gputop.pytorch.trace.model import TraceableModel, needs_loss
from gputop.pytorch.trace.optimizers import warmed_up_optimizer
from gputop.pytorch.trace.prepare import autocasts, compute_dtype, prepare
from gputop.pytorch.trace.traced import UntraceableError
from gputop.pytorch.trace.values import ValueGuesser


class StepTrace(NamedTuple):
    """What one step on fake tensors recorded: the memory after each allocation, by phase of the step, and totals."""

    moments: dict[str, list[Moment]]
    trainable_parameters: int
    flops: int
    notes: list[str]
    kept_cache_bytes: float  # at the last generated token

    def peaks(self) -> dict[str, Memory]:
        """Return the highest memory of each phase of the step, such as "forward" or "backward"."""
        return {phase: max((moment.memory for moment in moments), key=sum) for phase, moments in self.moments.items()}


def _autocast(recipe: Recipe) -> Any:
    """Return an autocast context if the job uses mixed precision, or else a context that does nothing."""
    return torch.autocast("cpu", compute_dtype(recipe)) if autocasts(recipe) else contextlib.nullcontext()


def _infer(model: TraceableModel, module: Any, recipe: Recipe, meter: MemoryMeter) -> float:
    """Run the prompt on fake tensors, and return the bytes that the KV cache will have at the last generated token."""
    meter.phase = "prefill" if model.generates else "forward"
    meter.record_moment()
    with torch.no_grad(), _autocast(recipe):
        cached = list(cached_tensors(model.call(module, recipe).cache))
    meter.label([entry.tensor for entry in cached], KV_CACHE)
    return kept_bytes(cached, recipe.seq_len, recipe.new_tokens if model.generates else 0)


def _train(model: TraceableModel, module: Any, trainable: list[Any], recipe: Recipe, meter: MemoryMeter) -> None:
    """Run a forward pass, a backward pass and an optimizer step, telling the meter which phase each is."""
    if not trainable:
        raise UntraceableError("None of the model's parameters needs a gradient, so there is nothing to train.")
    optimizer = warmed_up_optimizer(recipe.optimizer, recipe.fused_optimizer, trainable)
    meter.label(list(optimizer.state.values()), OPTIMIZER)

    def on_gradient(parameter: Any) -> None:
        """Label a parameter's new gradient, and free it if the optimizer steps during the backward pass."""
        meter.phase = "backward"
        meter.record_moment()
        meter.label(parameter.grad, GRADIENTS)
        if recipe.optimizer_in_backward:
            if recipe.optimizer in ("adamw", "adam") and not recipe.fused_optimizer:
                meter.label(parameter.grad.sqrt(), OPTIMIZER)  # stands for unfused Adam's one temporary
            parameter.grad = None

    for parameter in trainable:
        meter.label(parameter.grad, GRADIENTS)
        # Only with accumulation are the gradients of an earlier pass still there during this one.
        if recipe.accumulation == 1 or recipe.optimizer_in_backward:
            parameter.grad = None
        parameter.register_post_accumulate_grad_hook(on_gradient)
    meter.phase = "forward"
    with _autocast(recipe):
        loss, _, output = model.call(module, recipe)
    if needs_loss(recipe):  # a training loop keeps only the loss, whereas a speed test keeps the output too
        del output
    if not isinstance(loss, torch.Tensor):
        raise UntraceableError("The model returns no tensor that has a gradient.")
    # The time until the first gradient is a phase of its own: its peak grows with the batch, and the rest of the
    # backward pass's may not.
    meter.phase = "loss"
    loss.backward()
    meter.phase = "optimizer"
    meter.record_moment()
    optimizer.step()


def trace_step(model: TraceableModel, recipe: Recipe, quantization: Quantization | None, cuda: bool) -> StepTrace:
    """Run one step with the job's settings on a fake-tensor copy of the model, and record its memory and FLOPs.

    Warnings and logging are off meanwhile. With `cuda` false it follows the CPU's kernels, so that a trace can be
    checked against a real run anywhere.
    """
    meter, guesser, kept_cache_bytes = MemoryMeter(cuda), ValueGuesser(), 0.0
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        if cuda:
            stack.enter_context(like_cuda(fused_attention=recipe.attention != "eager"))
        for mode in (FakeTensorMode(allow_non_fake_inputs=True), guesser, meter):
            stack.enter_context(mode)
        module, notes = prepare(model.module, recipe, quantization, meter)
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if recipe.mode == "infer":
            kept_cache_bytes = _infer(model, module, recipe, meter)
        else:
            _train(model, module, trainable, recipe, meter)
    if guesser.routed:
        notes.append("Every expert is assumed to get the same number of tokens.")
    return StepTrace(
        meter.moments(), sum(parameter.numel() for parameter in trainable), meter.flops, notes, kept_cache_bytes
    )
