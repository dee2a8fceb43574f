"""Peak memory by arithmetic. A step has several moments that can be its peak, and the largest of them is."""

from gputop.estimate.memory import activations, cache
from gputop.estimate.memory.groups import Group, layer_groups, output_tokens, tower_bytes
from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.recipe import Recipe, Stage
from gputop.estimate.memory.states import FP32, compute_bytes, states, stream_bytes
from gputop.estimate.models.shape import Shape
from gputop.units import MIB

WORKSPACE_BYTES = 8.125 * MIB  # PyTorch allocates it for cuBLAS in each thread, and the backward pass has its own


def formula(shape: Shape, recipe: Recipe, stage: Stage | None = None) -> Memory:
    """On the GPU that runs `stage`; without one, on the fullest GPU of an even split."""
    stages = [stage] if stage else end_stages(shape, recipe)
    return max((memory for each in stages for memory in phases(shape, recipe, each)), key=sum)


def end_stages(shape: Shape, recipe: Recipe) -> list[Stage]:
    """The first keeps the most micro-batches, one for each stage, and the last has the logits."""
    depth = recipe.pipeline
    if depth == 1:
        return [Stage(shape.layers)]
    in_flight = depth if recipe.accumulation == 1 else min(depth, recipe.accumulation)
    return [Stage(-(-shape.layers // depth), True, False, in_flight), Stage(shape.layers // depth, False, True)]


def phases(shape: Shape, recipe: Recipe, stage: Stage) -> list[Memory]:
    return (_inference if recipe.mode == "infer" else _training)(shape, recipe, stage)


def _kept_by_stage(shape: Shape, recipe: Recipe, groups: list[Group], layers: int) -> float:
    """Return what so many layers keep of one sample. Where layers differ, a stage is taken to have the largest."""
    total = 0.0
    for group in sorted(groups, key=lambda group: -group.kept_bytes):
        taken = min(group.layers, layers)
        total, layers = total + taken * group.checkpointed_bytes(shape, recipe), layers - taken
    return total


def _training(shape: Shape, recipe: Recipe, stage: Stage) -> list[Memory]:
    held, groups, batch = states(shape, recipe, stage), layer_groups(shape, recipe), recipe.batch
    tower = tower_bytes(shape, recipe) if stage.first else 0
    kept = batch * _kept_by_stage(shape, recipe, groups, 1) + tower
    one_pass = batch * _kept_by_stage(shape, recipe, groups, stage.layers) + tower
    others = one_pass * (stage.in_flight - 1) + 2 * WORKSPACE_BYTES
    at_work = batch * max(group.kept_bytes * recipe.checkpointing + group.working_bytes for group in groups)
    loss = batch * output_tokens(shape, recipe) * activations.held_by_loss(shape, recipe) if stage.last else 0
    earlier = held.gradients_bytes if recipe.accumulation > 1 or recipe.pipeline > 1 else 0

    # A tied embedding gets two gradients and then their sum; any other waits beside the one that it is added to.
    trains_embedding = recipe.mode == "train" and stage.first
    spare = 2 * (shape.tied and shape.labels is None and stage.last) + bool(earlier)
    embedding = spare * trains_embedding * stream_bytes(recipe) * shape.embedding_parameters / recipe.tensor

    # The output's gradient is the first. After a cross-entropy, it comes when most of the loss has been freed.
    output = (recipe.mode == "train" and stage.last) * stream_bytes(recipe) * shape.output_parameters / recipe.tensor

    def moment(gradients: float, temporary: float, working: float = held.working_bytes, step: float = 0) -> Memory:
        weights, optimizer = held.weights_bytes + working, held.optimizer_bytes + step
        return Memory(weights, gradients + held.buckets_bytes, optimizer, temporary)

    cast = stream_bytes(recipe) == FP32 and recipe.mixed  # the copies go as the backward pass uses them
    late = 0 if cast else held.working_bytes
    return [
        moment(earlier + output * (recipe.optimizer == "none"), others + one_pass + loss),
        moment(earlier + output, others + one_pass + at_work, late if recipe.checkpointing else held.working_bytes),
        moment(held.gradients_bytes, others + kept + at_work, late),
        moment(held.gradients_bytes + embedding, others, late),
        moment(held.gradients_bytes, 2 * WORKSPACE_BYTES, 0, held.step_bytes),
    ]


def _inference(shape: Shape, recipe: Recipe, stage: Stage) -> list[Memory]:
    """Return the memory while the prompt is read, and at the last token to be generated."""
    held, batch, share = states(shape, recipe, stage), recipe.batch, stage.layers / shape.layers
    weights = held.weights_bytes + held.working_bytes
    prompt = batch * max(group.working_bytes for group in layer_groups(shape, recipe))
    if shape.labels is None and not shape.causal:  # a masked model has logits for every token
        prompt = max(prompt, batch * recipe.seq_len * compute_bytes(recipe) * (shape.vocabulary + 2 * shape.hidden))
    prompt += tower_bytes(shape, recipe) if stage.first else 0
    logits = batch * 2 * FP32 * shape.vocabulary * (stage.last and shape.causal) + WORKSPACE_BYTES
    # A layer's cache is copied as it grows.
    growing = batch * cache.cached_tokens(shape, recipe) * cache.token_bytes(shape, recipe) * shape.causal
    return [
        Memory(weights, 0, 0, prompt + logits, share * cache.prompt_cache_bytes(shape, recipe)),
        Memory(weights, 0, 0, growing + logits, share * cache.kept_cache_bytes(shape, recipe)),
    ]
