"""One GPU's share of a traced step. The formula gives the proportions, and the trace gives the amounts."""

from gputop.estimate.memory.formula import end_stages, phases
from gputop.estimate.memory.groups import tower_bytes
from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.recipe import Recipe, Stage
from gputop.estimate.memory.states import model_states, residual_element_bytes
from gputop.estimate.models.shape import Shape
from gputop.pytorch.trace.traced import Traced, UntraceableError


def memory_per_gpu(traced: Traced, shape: Shape | None, recipe: Recipe) -> Memory:
    """Return the peak memory of the fullest GPU, given a trace of the same recipe on one GPU.

    Tensor and pipeline parallelism need the `shape`, and raise UntraceableError without it.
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
    """Return a text-only trace with the formula's activations and gradients for the vision tower added."""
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
    """Return a Shape with only the numbers of parameters and layers, which is all that sharding needs."""
    return Shape(traced.what, traced.parameters, traced.layers, 0, 1, 1, 0, 1, 0)


def _ratio(part: float, whole: float) -> float:
    """Return part / whole, or 1 if the whole is 0."""
    return part / whole if whole else 1


def _data_parallel_peaks(traced: Traced, shape: Shape, one_gpu_recipe: Recipe, recipe: Recipe) -> list[Memory]:
    """Return one GPU's peak in each phase under data parallelism.

    Weights, gradients and optimizer state are scaled as the formula shards them. Activations stay as traced, since
    every GPU runs the whole model.
    """
    unsharded = model_states(shape, one_gpu_recipe, Stage(shape.layers))
    sharded = model_states(shape, recipe, Stage(shape.layers))
    gradients_bytes = max(memory.gradients_bytes for memory in traced.phases.values())
    buckets_bytes = sharded.buckets_bytes * _ratio(gradients_bytes, unsharded.gradients_bytes)
    # An optimizer with no state leaves nothing to scale, but sharding may still add fp32 master weights.
    master_weights_bytes = 0 if unsharded.optimizer_bytes else sharded.optimizer_bytes
    peaks = []
    for name, memory in traced.phases.items():
        working_bytes = 0 if name == "optimizer" else sharded.working_bytes
        cast_bytes = min(
            unsharded.working_bytes, memory.activations_bytes
        )  # the trace counts these among the activations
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
    """Return the peaks of the first and last stage under tensor or pipeline parallelism.

    They are the formula's, with weights, activations and cache each scaled by how the trace differs from the formula on
    one GPU.
    """
    formula_peaks = phases(shape, one_gpu_recipe, Stage(shape.layers))
    unsharded = model_states(shape, one_gpu_recipe, Stage(shape.layers))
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
