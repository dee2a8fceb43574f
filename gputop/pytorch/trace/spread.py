"""One GPU's share of a traced step. The arithmetic of sharing is the formula's; the amounts are the trace's."""

from gputop.estimate.memory.formula import end_stages, phases
from gputop.estimate.memory.groups import tower_bytes
from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.recipe import Recipe, Stage
from gputop.estimate.memory.states import states, stream_bytes
from gputop.estimate.models.shape import Shape
from gputop.pytorch.trace.traced import Traced, UntraceableError


def spread(traced: Traced, shape: Shape | None, recipe: Recipe) -> Memory:
    """On the fullest GPU. `traced` is of the same recipe on one. Tensor and pipeline parallelism need the shape."""
    if recipe.gpus == 1:
        return traced.memory
    alone = recipe._replace(data=1, tensor=1, pipeline=1)
    if recipe.gpus == recipe.data:
        return max(_replicated(traced, shape or _bare_shape(traced), alone, recipe), key=sum)
    if shape is None:
        raise UntraceableError("Tensor and pipeline parallelism need a transformer's config.")
    return max(_split(traced, shape._replace(parameters=traced.parameters), alone, recipe), key=sum)


def with_images(traced: Traced, shape: Shape, recipe: Recipe) -> Traced:
    """Add to a trace of text alone what the formula counts for the tower: its activations and its gradients."""
    activations_bytes = tower_bytes(shape, recipe)
    gradients_bytes = shape.tower_parameters * stream_bytes(recipe) if recipe.mode == "train" else 0
    has_them_already = recipe.accumulation > 1 or recipe.optimizer_in_backward
    changed = {}
    for name, memory in traced.phases.items():
        if name not in ("optimizer", "decode"):
            memory = memory._replace(activations_bytes=memory.activations_bytes + activations_bytes)
        if name in ("backward", "optimizer") and not has_them_already:
            memory = memory._replace(gradients_bytes=memory.gradients_bytes + gradients_bytes)
        changed[name] = memory
    return traced._replace(phases=changed)


def _bare_shape(traced: Traced) -> Shape:
    """Parameters in equal layers, which is all that sharding asks about."""
    return Shape(traced.what, traced.parameters, traced.layers, 0, 1, 1, 0, 1, 0)


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 1


def _replicated(traced: Traced, shape: Shape, alone: Recipe, recipe: Recipe) -> list[Memory]:
    """Every GPU runs the whole model, so its activations stay as traced."""
    one, each = (states(shape, how, Stage(shape.layers)) for how in (alone, recipe))
    gradients_bytes = max(memory.gradients_bytes for memory in traced.phases.values())
    buckets_bytes = each.buckets_bytes * _ratio(gradients_bytes, one.gradients_bytes)
    originals_bytes = 0 if one.optimizer_bytes else each.optimizer_bytes  # fp32 weights, where there is no other state
    found = []
    for name, memory in traced.phases.items():
        working_bytes = 0 if name == "optimizer" else each.working_bytes
        cast_bytes = min(one.working_bytes, memory.activations_bytes)  # the trace counts these among the activations
        if each.working_bytes == one.working_bytes:
            working_bytes = cast_bytes = 0
        found.append(
            Memory(
                memory.weights_bytes * _ratio(each.weights_bytes, one.weights_bytes) + working_bytes,
                memory.gradients_bytes * _ratio(each.gradients_bytes, one.gradients_bytes) + buckets_bytes,
                memory.optimizer_bytes * _ratio(each.optimizer_bytes, one.optimizer_bytes) + originals_bytes,
                memory.activations_bytes - cast_bytes,
                memory.kv_cache_bytes,
            )
        )
    return found


def _split(traced: Traced, shape: Shape, alone: Recipe, recipe: Recipe) -> list[Memory]:
    """The formula's moments, with the weights, activations and cache scaled to what the trace found of each."""
    expected = phases(shape, alone, Stage(shape.layers))
    held = states(shape, alone, Stage(shape.layers))
    cast_bytes, weights = held.working_bytes, _ratio(traced.memory.weights_bytes, held.weights_bytes)
    activations = _ratio(
        max(0, *(memory.activations_bytes - cast_bytes for memory in traced.phases.values())),
        max(memory.activations_bytes for memory in expected),
    )
    cache = _ratio(*(max(memory.kv_cache_bytes for memory in each) for each in (traced.phases.values(), expected)))
    return [
        memory._replace(
            weights_bytes=memory.weights_bytes * weights,
            activations_bytes=memory.activations_bytes * activations,
            kv_cache_bytes=memory.kv_cache_bytes * cache,
        )
        for stage in end_stages(shape, recipe)
        for memory in phases(shape, recipe, stage)
    ]
