"""One GPU's share of a traced step. The formula gives the proportions, and the trace gives the amounts."""

from gputop.estimate.memory.formula import end_stages, phases
from gputop.estimate.memory.groups import tower_bytes
from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.recipe import Recipe, Stage
from gputop.estimate.memory.states import model_states, residual_element_bytes
from gputop.estimate.models.shape import Shape
from gputop.pytorch.trace.traced import Traced, UntraceableError


def memory_per_gpu(traced: Traced, shape: Shape | None, recipe: Recipe) -> Memory:
    """Return the peak memory of the fullest GPU of a job, given a trace of the same job settings on one GPU.

    Tensor and pipeline parallelism need the transformer's dimensions, `shape`, and raise UntraceableError without them.
    """
    if recipe.gpus == 1:
        return traced.memory
    one_gpu_recipe = recipe._replace(data=1, tensor=1, pipeline=1)
    if recipe.gpus == recipe.data:  # data parallelism only
        return max(_data_parallel_peaks(traced, shape or _bare_shape(traced), one_gpu_recipe, recipe), key=sum)
    if shape is None:
        raise UntraceableError("Tensor and pipeline parallelism need a transformer's config.")
    return max(
        _model_parallel_peaks(traced, shape._replace(parameters=traced.parameters), one_gpu_recipe, recipe), key=sum
    )


def with_images(traced: Traced, shape: Shape, recipe: Recipe) -> Traced:
    """Return a trace that ran on text only, with estimated activations and gradients of the vision encoder added.

    The estimates come from the closed-form memory formula. No gradients are added under accumulation, where the trace
    already holds them all, nor if the optimizer frees each one during the backward pass.
    """
    activations_bytes = tower_bytes(shape, recipe)
    gradients_bytes = shape.tower_parameters * residual_element_bytes(recipe) if recipe.mode == "train" else 0
    skips_gradients = recipe.accumulation > 1 or recipe.optimizer_in_backward
    new_phases = {}
    for name, memory in traced.phases.items():
        if name not in ("optimizer", "decode"):
            memory = memory._replace(activations_bytes=memory.activations_bytes + activations_bytes)
        if name in ("backward", "optimizer") and not skips_gradients:
            memory = memory._replace(gradients_bytes=memory.gradients_bytes + gradients_bytes)
        new_phases[name] = memory
    return traced._replace(phases=new_phases)


def _bare_shape(traced: Traced) -> Shape:
    """Return model dimensions with only the numbers of parameters and layers, which is all that sharding needs."""
    return Shape(
        traced.what, traced.parameters, traced.layers, hidden=0, heads=1, kv_heads=1, head_size=0, mlp=1, vocabulary=0
    )


def _ratio(part: float, whole: float) -> float:
    """Return part / whole, or 1 if the whole is 0."""
    return part / whole if whole else 1


def _data_parallel_peaks(traced: Traced, shape: Shape, one_gpu_recipe: Recipe, recipe: Recipe) -> list[Memory]:
    """Return one GPU's peak memory in each phase of the step under data parallelism, from a trace on one GPU.

    The traced weights, gradients and optimizer state are each scaled by the ratio of sharded to unsharded bytes that
    the closed-form memory formula gives. Activations stay as traced, since every GPU runs the whole model.
    """
    unsharded = model_states(shape, one_gpu_recipe, Stage(shape.layers))
    sharded = model_states(shape, recipe, Stage(shape.layers))
    gradients_bytes = max(memory.gradients_bytes for memory in traced.phases.values())
    buckets_bytes = sharded.buckets_bytes * _ratio(gradients_bytes, unsharded.gradients_bytes)
    # An optimizer with no state leaves nothing to scale, but sharding may still add fp32 master weights.
    master_weights_bytes = 0 if unsharded.optimizer_bytes else sharded.optimizer_bytes
    peaks = []
    for name, memory in traced.phases.items():
        # Working bytes are copies of weights that are cast or gathered for a pass. The trace counts the unsharded
        # ones among the activations, so if sharding changes them, they are taken out and the sharded ones added.
        working_bytes = 0 if name == "optimizer" else sharded.working_bytes
        cast_bytes = min(unsharded.working_bytes, memory.activations_bytes)
        if sharded.working_bytes == unsharded.working_bytes:
            working_bytes = cast_bytes = 0
        peaks.append(
            Memory(
                memory.weights_bytes * _ratio(sharded.weights_bytes, unsharded.weights_bytes) + working_bytes,
                memory.gradients_bytes * _ratio(sharded.gradients_bytes, unsharded.gradients_bytes) + buckets_bytes,
                memory.optimizer_bytes * _ratio(sharded.optimizer_bytes, unsharded.optimizer_bytes)
                + master_weights_bytes,
                memory.activations_bytes - cast_bytes,
                memory.kv_cache_bytes,
            )
        )
    return peaks


def _model_parallel_peaks(traced: Traced, shape: Shape, one_gpu_recipe: Recipe, recipe: Recipe) -> list[Memory]:
    """Return the peak memory in each phase on the first and last pipeline stage, under tensor or pipeline parallelism.

    The peaks come from the closed-form memory formula. Its weights, activations and KV cache are each corrected by the
    ratio of the trace to the formula on one GPU.
    """
    formula_peaks = phases(shape, one_gpu_recipe, Stage(shape.layers))
    unsharded = model_states(shape, one_gpu_recipe, Stage(shape.layers))
    # The trace counts cast copies of weights among the activations, and the formula does not.
    cast_bytes, weights_scale = unsharded.working_bytes, _ratio(traced.memory.weights_bytes, unsharded.weights_bytes)
    activations_scale = _ratio(
        max(0, *(memory.activations_bytes - cast_bytes for memory in traced.phases.values())),
        max(memory.activations_bytes for memory in formula_peaks),
    )
    cache_scale = _ratio(
        max(memory.kv_cache_bytes for memory in traced.phases.values()),
        max(memory.kv_cache_bytes for memory in formula_peaks),
    )
    return [
        memory._replace(
            weights_bytes=memory.weights_bytes * weights_scale,
            activations_bytes=memory.activations_bytes * activations_scale,
            kv_cache_bytes=memory.kv_cache_bytes * cache_scale,
        )
        for stage in end_stages(shape, recipe)
        for memory in phases(shape, recipe, stage)
    ]
