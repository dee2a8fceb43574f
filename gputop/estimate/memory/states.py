"""What a GPU holds whatever the batch: weights, gradients and optimizer state, sharded or whole."""

from typing import NamedTuple

from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.quantization import METHODS, Quantization
from gputop.estimate.memory.recipe import Recipe, Stage
from gputop.estimate.models.shape import Shape

FP32 = 4
# Tensors as large as the trained weights: those that an optimizer keeps, and those that its step makes and drops.
_COPIES = {"adamw": (2, 1), "adam": (2, 1), "sgd-momentum": (1, 0)}
EIGHT_BIT_STATE_BYTES = 2 + 8 / 256  # two moments, each with an fp32 scale for a block
ADAFACTOR_COPIES = 3  # in fp32, of the one tensor that it is updating; its state is a row and a column
GATHERED_LAYERS = 2  # the one at work, and the next
LORA_TARGETS = ("q", "k", "v", "o", "gate", "up", "down")


class States(NamedTuple):
    weights_bytes: float
    gradients_bytes: float = 0
    optimizer_bytes: float = 0
    step_bytes: float = 0  # temporary, while the optimizer steps
    buckets_bytes: float = 0  # gradients on their way to other GPUs
    working_bytes: float = 0  # weights that are cast, gathered or unpacked for a pass


def compute_bytes(recipe: Recipe) -> int:
    """Of one element of a matrix product."""
    return FP32 if recipe.precision in ("fp32", "tf32") else 2


def stream_bytes(recipe: Recipe) -> int:
    """Of one element of a weight that is not quantized, and so of what passes from layer to layer."""
    halved = recipe.data > 1 and recipe.sharding != "ddp"  # DeepSpeed and FSDP cast the weights, not each product
    return FP32 if recipe.mixed and not halved else compute_bytes(recipe)


def quantization(shape: Shape | None, recipe: Recipe) -> Quantization | None:
    """Return how the job holds its weights, or None if they are not quantized. Weights that learn never are."""
    if recipe.mode == "train":
        return None
    asked, stored = "nf4" if recipe.mode == "qlora" else recipe.precision, shape.quantized if shape else None
    # Adapters go on top of a quantized checkpoint as it is, and QLoRA takes any that has 4 bits.
    stays_as_stored = stored and (recipe.mode == "lora" or stored.precision in (asked, asked.replace("nf4", "int4")))
    found = stored if stays_as_stored else METHODS.get(asked)
    if found and found.is_bitsandbytes and shape and not shape.plain_linear:
        return found._replace(linear_bytes=None)
    return found


def _frozen_bytes(shape: Shape, packed: Quantization | None, wide_bytes: int) -> tuple[float, float]:
    """Return the bytes of the weights in all layers, and of those in the towers."""
    if packed is None:
        return shape.body_parameters * wide_bytes, shape.tower_parameters * wide_bytes
    linear_bytes, routed = packed.linear_bytes or wide_bytes, min(shape.routed_parameters, shape.body_parameters)
    layers = (shape.body_parameters - routed) * linear_bytes + routed * (packed.expert_bytes or wide_bytes)
    return layers, shape.tower_parameters * (linear_bytes if packed.covers_towers else wide_bytes)


def lora_matrices(shape: Shape, recipe: Recipe) -> list[tuple[int, int]]:
    """The inputs and outputs of each matrix that is adapted in a layer."""
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    sizes = {
        "q": (shape.hidden, queries),
        "k": (shape.hidden, keys),
        "v": (shape.hidden, keys),
        "o": (queries, shape.hidden),
        "up": (shape.hidden, shape.mlp),
        "down": (shape.mlp, shape.hidden),
    } | ({"gate": (shape.hidden, shape.mlp)} if shape.gated else {})
    targets = [target for target in recipe.lora_targets if target in sizes]
    if shape.fused_qkv and (apart := [target for target in targets if target not in ("q", "k", "v")]) != targets:
        return [(shape.hidden, queries + 2 * keys), *(sizes[target] for target in apart)]
    return [sizes[target] for target in targets]


def adapter_parameters(shape: Shape, recipe: Recipe) -> int:
    return shape.layers * recipe.lora_rank * sum(map(sum, lora_matrices(shape, recipe)))


def states(shape: Shape, recipe: Recipe, stage: Stage) -> States:
    share = stage.layers / shape.layers / recipe.tensor
    body = shape.body_parameters * share
    tied = shape.tied and shape.labels is None and stage.first
    inputs = (shape.embedding_parameters + shape.table_parameters) * stage.first
    ends = (inputs + shape.output_parameters * (stage.last and not tied)) / recipe.tensor
    ends_here, layer = ends + shape.tower_parameters * stage.first, body / max(stage.layers, 1)
    compute, stream = compute_bytes(recipe), stream_bytes(recipe)
    stored = FP32 if recipe.mixed else compute
    packed = quantization(shape, recipe)
    layers_bytes, tower_bytes = _frozen_bytes(shape, packed, stored)
    weights = layers_bytes * share + ends * stored + tower_bytes * stage.first
    working = compute * shape.hidden * shape.mlp / recipe.tensor if packed else 0
    if stream > compute:  # autocast keeps its copies until the backward pass has used them
        kept = recipe.mode == "train" or (recipe.mode == "lora" and not recipe.checkpointing)
        working += compute * ((body if kept else layer) + shape.output_parameters * stage.last / recipe.tensor)
    ways = recipe.data
    level = {"ddp": 0, "zero1": 1, "zero2": 2}.get(recipe.sharding, 3) if ways > 1 else 0
    if level == 3:
        gathered = min(layers_bytes * share / max(stage.layers, 1), compute * layer)
        working += compute * ends_here + gathered * min(GATHERED_LAYERS, stage.layers)
    if recipe.mode == "infer":
        return States(weights / ways if level == 3 else weights, working_bytes=working)

    # PEFT keeps adapters in fp32, whatever the model is in.
    whole = recipe.mode == "train"
    trained, size = (body + ends_here, stored) if whole else (adapter_parameters(shape, recipe) * share, FP32)
    weights += 0 if whole else trained * size
    gradients = trained * size
    copies, temporary = _COPIES.get(recipe.optimizer, (0, 0))
    optimizer = trained * (EIGHT_BIT_STATE_BYTES if recipe.optimizer == "adamw8bit" else copies * size)
    step = 0 if recipe.fused_optimizer else trained * temporary * size
    if recipe.optimizer == "adafactor" and whole:
        step = ADAFACTOR_COPIES * FP32 * shape.hidden * max(shape.vocabulary, shape.mlp) / recipe.tensor
    if recipe.optimizer_in_backward:  # only the largest tensor's gradient and update count
        largest = min(shape.hidden * max(shape.vocabulary, shape.mlp) / recipe.tensor / (trained or 1), 1)
        gradients, step = gradients * largest, step * largest
    if level == 0:  # DDP copies every gradient into a bucket
        return States(weights, gradients, optimizer, step, gradients if ways > 1 else 0, working)
    buckets = (compute + size) * max(layer, ends_here) if whole else 0
    if level == 3:
        return States(weights / ways, gradients / ways, optimizer / ways, step / ways, buckets, working)
    if recipe.mixed and whole:  # 16-bit weights, whose fp32 originals are sharded with the optimizer's state
        weights, gradients, optimizer = trained * compute, trained * compute, optimizer + trained * FP32
    elif recipe.mixed and not packed:
        weights = (body + ends_here) * compute + trained * size
    return States(weights, gradients / (ways if level == 2 else 1), optimizer / ways, step / ways, buckets, working)


def least_memory(parameters: int, packed: Quantization | None, recipe: Recipe) -> Memory:
    """Return what any model of so many parameters takes on a GPU, whatever its layers: no activations, no buffers."""
    if packed:  # at the least, since some weights stay wide
        narrowest = min(filter(None, (packed.linear_bytes, packed.expert_bytes)), default=compute_bytes(recipe))
        ways = recipe.gpus if recipe.sharding in ("zero3", "fsdp") else recipe.tensor * recipe.pipeline
        return Memory(parameters * narrowest / ways)
    featureless = Shape("", parameters, recipe.pipeline, 0, 1, 1, 0, 1, 0)
    return Memory(*states(featureless, recipe, Stage(1))[:3])
