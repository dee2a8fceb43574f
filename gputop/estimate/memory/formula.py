"""Compute the peak memory of a job by arithmetic. Several moments of a step can be the peak, so each is counted."""

import math

from gputop.estimate.memory import activations, cache
from gputop.estimate.memory.groups import LayerGroup, layer_groups, output_tokens, tower_bytes
from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.recipe import Recipe, Stage
from gputop.estimate.memory.states import FP32, matmul_element_bytes, model_states, residual_element_bytes
from gputop.estimate.models.shape import Shape
from gputop.units import MIB

WORKSPACE_BYTES = 8.125 * MIB  # PyTorch allocates this for cuBLAS in each thread
TRAINING_WORKSPACES_BYTES = 2 * WORKSPACE_BYTES  # the backward pass runs in a thread of its own


def peak_by_formula(shape: Shape, recipe: Recipe, stage: Stage | None = None) -> Memory:
    """Compute a job's peak memory on one GPU from the model's dimensions, without running the model.

    The GPU runs the pipeline stage `stage`. By default, it is the fullest GPU of an evenly split pipeline.
    """
    stages = [stage] if stage else end_stages(shape, recipe)
    return max((memory for candidate in stages for memory in phases(shape, recipe, candidate)), key=sum)


def end_stages(shape: Shape, recipe: Recipe) -> list[Stage]:
    """Return the first and last stage of an evenly split pipeline, one of which needs the most memory.

    The first keeps the most micro-batches, and the last has the logits.
    """
    depth = recipe.pipeline
    if depth == 1:
        return [Stage(shape.layers)]
    # A pipeline needs several micro-batches, so an accumulation of 1 is taken to mean one for each stage.
    in_flight = depth if recipe.accumulation == 1 else min(depth, recipe.accumulation)
    return [
        Stage(math.ceil(shape.layers / depth), last=False, in_flight=in_flight),
        Stage(shape.layers // depth, first=False),
    ]


def phases(shape: Shape, recipe: Recipe, stage: Stage) -> list[Memory]:
    """Return the memory on one GPU of a stage, at each moment of a step that can be the peak."""
    if recipe.mode == "infer":
        return _inference_phases(shape, recipe, stage)
    return _training_phases(shape, recipe, stage)


def _saved_by_layers(shape: Shape, recipe: Recipe, groups: list[LayerGroup], layers: int) -> float:
    """Return the bytes that `layers` of the model's layers save for the backward pass, for one sample.

    `groups` are the model's kinds of layer. The kinds that save the most are counted first, to be safe.
    """
    total, remaining = 0.0, layers
    for group in sorted(groups, key=lambda group: -group.saved_bytes):
        taken = min(group.layers, remaining)
        total += taken * group.bytes_kept_until_backward(shape, recipe)
        remaining -= taken
    return total


def _backward_layer_bytes(recipe: Recipe, groups: list[LayerGroup]) -> float:
    """Return the temporary bytes that a batch needs while the largest layer runs backward.

    With checkpointing, they include the layer's saved activations, which are recomputed first.
    """
    if recipe.checkpointing:
        return recipe.batch * max(group.saved_bytes + group.working_bytes for group in groups)
    return recipe.batch * max(group.working_bytes for group in groups)


def _output_gradient_bytes(shape: Shape, recipe: Recipe, stage: Stage) -> float:
    """Return the bytes of the output matrix's gradient, which is the first that the backward pass makes."""
    if recipe.mode != "train" or not stage.last:
        return 0
    return residual_element_bytes(recipe) * shape.output_parameters / recipe.tensor


def _extra_embedding_gradient_bytes(shape: Shape, recipe: Recipe, stage: Stage, accumulates: bool) -> float:
    """Return the bytes of the temporary copies of the embedding's gradient, at the end of the backward pass."""
    if recipe.mode != "train" or not stage.first:
        return 0
    copies = 2 if shape.has_tied_output and stage.last else 0  # a tied matrix gets two gradients, and then their sum
    if accumulates:  # the new gradient exists beside the one that it is added to
        copies += 1
    return copies * residual_element_bytes(recipe) * shape.embedding_parameters / recipe.tensor


def _training_phases(shape: Shape, recipe: Recipe, stage: Stage) -> list[Memory]:
    """Return the memory at five moments of a training step, from the loss to the optimizer's update."""
    model, groups = model_states(shape, recipe, stage), layer_groups(shape, recipe)
    tower = tower_bytes(shape, recipe) if stage.first else 0  # the activations of an image or audio encoder
    saved_by_one_layer = recipe.batch * _saved_by_layers(shape, recipe, groups, 1) + tower
    saved_by_all_layers = recipe.batch * _saved_by_layers(shape, recipe, groups, stage.layers) + tower
    # Held throughout: the activations of a pipeline's other micro-batches, and cuBLAS's workspaces.
    baseline = saved_by_all_layers * (stage.in_flight - 1) + TRAINING_WORKSPACES_BYTES
    backward_layer = _backward_layer_bytes(recipe, groups)
    loss = recipe.batch * output_tokens(shape, recipe) * activations.loss_bytes(shape, recipe) if stage.last else 0

    # With several micro-batches in a step, the gradients of the earlier ones exist from the start.
    earlier_gradients = model.gradients_bytes if recipe.accumulation > 1 or recipe.pipeline > 1 else 0
    first_gradients = earlier_gradients + _output_gradient_bytes(shape, recipe, stage)
    # After a cross-entropy, the output's gradient is made only when most of the loss has been freed.
    gradients_at_loss = first_gradients if recipe.optimizer == "none" else earlier_gradients
    embedding_gradients = _extra_embedding_gradient_bytes(shape, recipe, stage, accumulates=bool(earlier_gradients))

    # The temporary copies of the weights, late and early in the backward pass. Autocast frees its 16-bit copies as
    # that pass uses them. Copies that are gathered or dequantized stay.
    late_copies = 0 if recipe.mixed and residual_element_bytes(recipe) == FP32 else model.working_bytes
    early_copies = late_copies if recipe.checkpointing else model.working_bytes

    def memory(gradients: float, temporaries: float, weight_copies: float, step: float = 0) -> Memory:
        """Return the memory at one moment, given the bytes that vary. `step` is the optimizer's temporary tensors."""
        weights, optimizer = model.weights_bytes + weight_copies, model.optimizer_bytes + step
        return Memory(weights, gradients + model.buckets_bytes, optimizer, temporaries)

    at_loss = memory(gradients_at_loss, baseline + saved_by_all_layers + loss, model.working_bytes)
    at_last_layer = memory(first_gradients, baseline + saved_by_all_layers + backward_layer, early_copies)
    at_first_layer = memory(model.gradients_bytes, baseline + saved_by_one_layer + backward_layer, late_copies)
    at_embedding = memory(model.gradients_bytes + embedding_gradients, baseline, late_copies)
    at_update = memory(model.gradients_bytes, TRAINING_WORKSPACES_BYTES, weight_copies=0, step=model.step_bytes)
    return [at_loss, at_last_layer, at_first_layer, at_embedding, at_update]


def _inference_phases(shape: Shape, recipe: Recipe, stage: Stage) -> list[Memory]:
    """Return the memory while the prompt is read, and at the last token to be generated."""
    model, batch, share_of_layers = model_states(shape, recipe, stage), recipe.batch, stage.layers / shape.layers
    weights = model.weights_bytes + model.working_bytes
    prefill = batch * max(group.working_bytes for group in layer_groups(shape, recipe))
    if shape.labels is None and not shape.causal:  # a masked language model has logits for every token
        head_bytes = batch * recipe.seq_len * matmul_element_bytes(recipe) * (shape.vocabulary + 2 * shape.hidden)
        prefill = max(prefill, head_bytes)
    if stage.first:  # it also runs any image or audio encoder
        prefill += tower_bytes(shape, recipe)
    next_token_logits = batch * 2 * FP32 * shape.vocabulary if stage.last and shape.causal else 0  # two fp32 copies
    baseline = next_token_logits + WORKSPACE_BYTES
    # Each new token makes a copy of one layer's cache at a time.
    cache_copy = batch * cache.cached_tokens(shape, recipe) * cache.token_bytes(shape, recipe) if shape.causal else 0
    prompt_cache = share_of_layers * cache.prompt_cache_bytes(shape, recipe)
    final_cache = share_of_layers * cache.final_cache_bytes(shape, recipe)
    return [
        Memory(weights, activations_bytes=prefill + baseline, kv_cache_bytes=prompt_cache),
        Memory(weights, activations_bytes=cache_copy + baseline, kv_cache_bytes=final_cache),
    ]
