"""One step of a model on fake tensors, as it runs once a job has warmed up."""

import contextlib
import logging
import warnings
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch._subclasses.fake_tensor import FakeTensorMode

from gputop.estimate.memory.quantization import Quantization
from gputop.estimate.memory.recipe import Recipe
from gputop.pytorch.trace.cache import cached_tensors, kept_bytes
from gputop.pytorch.trace.kernels import like_cuda
from gputop.pytorch.trace.meter import GRADIENTS, KV_CACHE, OPTIMIZER, Meter, Moment
from gputop.pytorch.trace.optimizers import warmed_up
from gputop.pytorch.trace.prepare import autocasts, compute_dtype, prepare
from gputop.pytorch.trace.subject import Subject, needs_loss
from gputop.pytorch.trace.traced import UntraceableError
from gputop.pytorch.trace.values import Values


class Step(NamedTuple):
    moments: dict[str, list[Moment]]
    trainable_parameters: int
    flops: int
    notes: list[str]
    kept_cache_bytes: float


def _autocast(recipe: Recipe) -> Any:
    return torch.autocast("cpu", compute_dtype(recipe)) if autocasts(recipe) else contextlib.nullcontext()


def _infer(subject: Subject, module: Any, recipe: Recipe, meter: Meter) -> float:
    """Run the prompt, and return the size that the cache will have at the last token."""
    meter.phase = "prefill" if subject.generates else "forward"
    meter.mark()
    with torch.no_grad(), _autocast(recipe):
        cached = list(cached_tensors(subject.call(module, recipe).cache))
    meter.name([each.tensor for each in cached], KV_CACHE)
    return kept_bytes(cached, recipe.seq_len, recipe.new_tokens if subject.generates else 0)


def _train(subject: Subject, module: Any, trainable: list[Any], recipe: Recipe, meter: Meter) -> None:
    if not trainable:
        raise UntraceableError("None of the model's parameters needs a gradient, so there is nothing to train.")
    optimizer = warmed_up(recipe.optimizer, recipe.fused_optimizer, trainable)
    meter.name(list(optimizer.state.values()), OPTIMIZER)

    def arrived(parameter: Any) -> None:
        meter.phase = "backward"
        meter.mark()
        meter.name(parameter.grad, GRADIENTS)
        if recipe.optimizer_in_backward:
            if recipe.optimizer in ("adamw", "adam") and not recipe.fused_optimizer:
                meter.name(parameter.grad.sqrt(), OPTIMIZER)
            parameter.grad = None

    for parameter in trainable:
        meter.name(parameter.grad, GRADIENTS)
        if recipe.accumulation == 1 or recipe.optimizer_in_backward:
            parameter.grad = None
        parameter.register_post_accumulate_grad_hook(arrived)
    meter.phase = "forward"
    with _autocast(recipe):
        loss, _, output = subject.call(module, recipe)
    if needs_loss(recipe):
        del output
    if not isinstance(loss, torch.Tensor):
        raise UntraceableError("The model returns no tensor that has a gradient.")
    meter.phase = "loss"  # until the first gradient arrives: this peak grows with the batch, and the next may not
    loss.backward()
    meter.phase = "optimizer"
    meter.mark()
    optimizer.step()


def step(subject: Subject, recipe: Recipe, packed: Quantization | None, cuda: bool) -> Step:
    """Without `cuda` it is the CPU's kernels that are followed, against which a trace can be checked anywhere."""
    meter, values, kept_cache_bytes = Meter(cuda), Values(), 0.0
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        if cuda:
            stack.enter_context(like_cuda(fused_attention=recipe.attention != "eager"))
        for mode in (FakeTensorMode(allow_non_fake_inputs=True), values, meter):
            stack.enter_context(mode)
        module, notes = prepare(subject.module, recipe, packed, meter)
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if recipe.mode == "infer":
            kept_cache_bytes = _infer(subject, module, recipe, meter)
        else:
            _train(subject, module, trainable, recipe, meter)
    notes += ["Every expert is assumed to get as many tokens."] if values.routed else []
    return Step(
        meter.moments(), sum(parameter.numel() for parameter in trainable), meter.flops, notes, kept_cache_bytes
    )
