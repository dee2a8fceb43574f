"""Count the model states on one GPU: weights, gradients and optimizer state. None of them grows with the batch."""

from typing import NamedTuple

from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.quantization import METHODS, Quantization
from gputop.estimate.memory.recipe import Recipe, Stage
from gputop.estimate.models.shape import Shape

FP32 = 4  # bytes
# Tensors as large as the trained weights: those that an optimizer keeps, and those that its step makes and drops.
_OPTIMIZER_COPIES = {"adamw": (2, 1), "adam": (2, 1), "sgd-momentum": (1, 0)}
EIGHT_BIT_STATE_BYTES = 2 + 8 / 256  # two one-byte moments, each with an fp32 scale for a block of 256
ADAFACTOR_COPIES = 3  # in fp32, of the one tensor that it is updating; its lasting state is only a row and a column
GATHERED_LAYERS = 2  # ZeRO 3 gathers the layer that is running, and prefetches the next
LORA_TARGETS = ("q", "k", "v", "o", "gate", "up", "down")


class ModelStates(NamedTuple):
    """The memory on one GPU that depends on the model and the recipe, but not on the batch."""

    weights_bytes: float
    gradients_bytes: float = 0
    optimizer_bytes: float = 0
    step_bytes: float = 0  # temporary, while the optimizer steps
    buckets_bytes: float = 0  # copies of gradients on their way to other GPUs
    working_bytes: float = 0  # copies of weights that are cast, gathered or dequantized for a pass


class _StageParameters(NamedTuple):
    """How many of a model's parameters one GPU of a pipeline stage has, before any ZeRO sharding."""

    share_of_layers: float  # of the parameters in all the model's layers
    in_layers: float
    in_one_layer: float
    in_embeddings_and_output: float
    outside_layers: float  # the embeddings, the output, and any image and audio encoders


def matmul_element_bytes(recipe: Recipe) -> int:
    """Return the bytes of one element of a matrix product. Quantized weights are multiplied in 16 bits."""
    return FP32 if recipe.precision in ("fp32", "tf32") else 2


def residual_element_bytes(recipe: Recipe) -> int:
    """Return the bytes of one element of the residual stream, which has the type of the unquantized weights."""
    # Plain autocast keeps fp32 weights. With sharding, DeepSpeed and FSDP cast the weights themselves to 16 bits.
    return FP32 if recipe.mixed and recipe.zero_stage == 0 else matmul_element_bytes(recipe)


def stored_bytes(recipe: Recipe) -> int:
    """Return the bytes of one unquantized weight as it is stored. Mixed precision stores weights in fp32."""
    return FP32 if recipe.mixed else matmul_element_bytes(recipe)


def uses_autocast(recipe: Recipe) -> bool:
    """Say whether fp32 weights and inputs are copied to 16 bits for each matrix product."""
    return residual_element_bytes(recipe) > matmul_element_bytes(recipe)


def weight_quantization(shape: Shape | None, recipe: Recipe) -> Quantization | None:
    """Return how the job's weights are quantized, or None if they are not. Full training never quantizes them."""
    if recipe.mode == "train":
        return None
    wanted = "nf4" if recipe.mode == "qlora" else recipe.precision
    method = METHODS.get(wanted)
    if shape is None:
        return method
    # LoRA's adapters go on top of a quantized checkpoint as it is, and QLoRA takes any checkpoint that has 4 bits.
    accepted = ("nf4", "int4") if wanted == "nf4" else (wanted,)
    if shape.quantized and (recipe.mode == "lora" or shape.quantized.precision in accepted):
        method = shape.quantized
    if method and method.is_bitsandbytes and not shape.plain_linear:  # bitsandbytes skips subclasses of nn.Linear
        return method._replace(linear_bytes=None)
    return method


def lora_matrices(shape: Shape, recipe: Recipe) -> list[tuple[int, int]]:
    """Return the input and output widths of each matrix in a layer that gets a LoRA adapter."""
    query_width, key_width = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    widths = {
        "q": (shape.hidden, query_width),
        "k": (shape.hidden, key_width),
        "v": (shape.hidden, key_width),
        "o": (query_width, shape.hidden),
        "up": (shape.hidden, shape.mlp),
        "down": (shape.mlp, shape.hidden),
    }
    if shape.gated:
        widths["gate"] = (shape.hidden, shape.mlp)
    targets = [target for target in recipe.lora_targets if target in widths]
    targets_beyond_qkv = [target for target in targets if target not in ("q", "k", "v")]
    if shape.fused_qkv and targets_beyond_qkv != targets:  # q, k and v are one matrix, which gets one adapter
        return [(shape.hidden, query_width + 2 * key_width), *(widths[target] for target in targets_beyond_qkv)]
    return [widths[target] for target in targets]


def adapter_parameters(shape: Shape, recipe: Recipe) -> int:
    """Count the parameters of all LoRA adapters. Each has rank × (inputs + outputs)."""
    return shape.layers * recipe.lora_rank * sum(inputs + outputs for inputs, outputs in lora_matrices(shape, recipe))


def model_states(shape: Shape, recipe: Recipe, stage: Stage) -> ModelStates:
    """Return the bytes of weights, gradients and optimizer state on one GPU of a pipeline stage, after sharding."""
    parameters, method = _stage_parameters(shape, recipe, stage), weight_quantization(shape, recipe)
    all_layers_bytes, encoders_bytes = _layer_and_tower_bytes(shape, method, stored_bytes(recipe))
    layers_bytes = all_layers_bytes * parameters.share_of_layers
    weights_bytes = layers_bytes + parameters.in_embeddings_and_output * stored_bytes(recipe)
    if stage.first:  # it also holds a multimodal model's image and audio encoders
        weights_bytes += encoders_bytes
    working_bytes = _working_copies_bytes(shape, recipe, stage, parameters, layers_bytes, is_quantized=bool(method))
    if recipe.mode == "infer":
        shards = recipe.data if recipe.zero_stage == 3 else 1
        return ModelStates(weights_bytes / shards, working_bytes=working_bytes)

    if recipe.mode == "train":
        trained = parameters.in_layers + parameters.outside_layers
    else:
        trained = adapter_parameters(shape, recipe) * parameters.share_of_layers
        weights_bytes += trained * _trained_weight_bytes(recipe)
    unsharded = ModelStates(weights_bytes, *_update_bytes(shape, recipe, trained), working_bytes=working_bytes)
    if recipe.zero_stage:
        return _sharded(unsharded, recipe, parameters, trained, is_quantized=bool(method))
    if recipe.data > 1:  # DDP copies every gradient into a bucket
        return unsharded._replace(buckets_bytes=unsharded.gradients_bytes)
    return unsharded


def _stage_parameters(shape: Shape, recipe: Recipe, stage: Stage) -> _StageParameters:
    """Count the parameters on one GPU of a pipeline stage.

    Tensor parallelism divides all but those of a multimodal model's image and audio encoders (its "towers").
    """
    share_of_layers = stage.layers / shape.layers / recipe.tensor
    in_layers = shape.body_parameters * share_of_layers
    embeddings = shape.embedding_parameters + shape.table_parameters if stage.first else 0
    output_is_the_embedding = shape.has_tied_output and stage.first
    output = shape.output_parameters if stage.last and not output_is_the_embedding else 0
    embeddings_and_output = (embeddings + output) / recipe.tensor
    towers = shape.tower_parameters if stage.first else 0
    in_one_layer = in_layers / max(stage.layers, 1)
    return _StageParameters(
        share_of_layers, in_layers, in_one_layer, embeddings_and_output, embeddings_and_output + towers
    )


def _layer_and_tower_bytes(shape: Shape, method: Quantization | None, unquantized_bytes: int) -> tuple[float, float]:
    """Return the bytes of the weights in all layers, and of those in the image and audio encoders ("towers")."""
    if method is None:
        return shape.body_parameters * unquantized_bytes, shape.tower_parameters * unquantized_bytes
    linear_bytes, expert_bytes = method.linear_bytes or unquantized_bytes, method.expert_bytes or unquantized_bytes
    in_experts = min(shape.routed_parameters, shape.body_parameters)
    layers_bytes = (shape.body_parameters - in_experts) * linear_bytes + in_experts * expert_bytes
    return layers_bytes, shape.tower_parameters * (linear_bytes if method.covers_towers else unquantized_bytes)


def _working_copies_bytes(
    shape: Shape, recipe: Recipe, stage: Stage, parameters: _StageParameters, layers_bytes: float, is_quantized: bool
) -> float:
    """Return the bytes of the temporary copies of weights that a pass makes. `layers_bytes` is for this stage."""
    element_bytes, total = matmul_element_bytes(recipe), 0.0
    if is_quantized:  # one MLP matrix at a time is dequantized
        total += element_bytes * shape.hidden * shape.mlp / recipe.tensor
    if uses_autocast(recipe):  # autocast keeps its 16-bit copies until the backward pass has used them
        keeps_every_layer = recipe.mode == "train" or (recipe.mode == "lora" and not recipe.checkpointing)
        cast_in_layers = parameters.in_layers if keeps_every_layer else parameters.in_one_layer
        cast_in_output = shape.output_parameters / recipe.tensor if stage.last else 0
        total += element_bytes * (cast_in_layers + cast_in_output)
    if recipe.zero_stage == 3:  # the shards are gathered into whole layers
        layer_bytes = min(layers_bytes / max(stage.layers, 1), element_bytes * parameters.in_one_layer)
        total += element_bytes * parameters.outside_layers + layer_bytes * min(GATHERED_LAYERS, stage.layers)
    return total


def _trained_weight_bytes(recipe: Recipe) -> int:
    """Return the bytes of one trained weight. PEFT keeps adapters in fp32, whatever the model's precision."""
    return stored_bytes(recipe) if recipe.mode == "train" else FP32


def _update_bytes(shape: Shape, recipe: Recipe, trained: float) -> tuple[float, float, float]:
    """Return the bytes of the gradients, the optimizer state and its step's temporaries, for `trained` parameters."""
    weight_bytes = _trained_weight_bytes(recipe)
    kept_copies, temporary_copies = _OPTIMIZER_COPIES.get(recipe.optimizer, (0, 0))
    state_bytes = EIGHT_BIT_STATE_BYTES if recipe.optimizer == "adamw8bit" else kept_copies * weight_bytes
    gradients_bytes = trained * weight_bytes
    step_bytes = 0 if recipe.fused_optimizer else trained * temporary_copies * weight_bytes
    largest_tensor = shape.hidden * max(shape.vocabulary, shape.mlp) / recipe.tensor
    if recipe.optimizer == "adafactor" and recipe.mode == "train":
        step_bytes = ADAFACTOR_COPIES * FP32 * largest_tensor
    if recipe.optimizer_in_backward:  # only one tensor's gradient and update exist at a time
        largest_share = min(largest_tensor / (trained or 1), 1)
        gradients_bytes, step_bytes = gradients_bytes * largest_share, step_bytes * largest_share
    return gradients_bytes, trained * state_bytes, step_bytes


def _sharded(
    unsharded: ModelStates, recipe: Recipe, parameters: _StageParameters, trained: float, is_quantized: bool
) -> ModelStates:
    """Return one replica's share of the states under ZeRO 1, 2 or 3. `trained` counts the trained parameters."""
    weights, gradients, optimizer = unsharded.weights_bytes, unsharded.gradients_bytes, unsharded.optimizer_bytes
    element_bytes, replicas, buckets = matmul_element_bytes(recipe), recipe.data, 0.0
    # Until it is reduce-scattered, the gradient of the largest part of the model (a layer, or all that lies outside
    # the layers) exists whole in two precisions: that of the computation, and that of the stored weights.
    if recipe.mode == "train":
        buckets = (element_bytes + stored_bytes(recipe)) * max(parameters.in_one_layer, parameters.outside_layers)
    if recipe.zero_stage == 3:
        weights /= replicas
    elif recipe.mixed and recipe.mode == "train":  # 16-bit weights, whose fp32 originals join the optimizer state
        weights = gradients = trained * element_bytes
        optimizer += trained * FP32
    elif recipe.mixed and not is_quantized:  # 16-bit frozen weights, and fp32 adapters
        weights = (parameters.in_layers + parameters.outside_layers) * element_bytes + trained * FP32
    if recipe.zero_stage >= 2:
        gradients /= replicas
    step = unsharded.step_bytes / replicas
    return ModelStates(weights, gradients, optimizer / replicas, step, buckets, unsharded.working_bytes)


def least_memory(parameters: int, method: Quantization | None, recipe: Recipe) -> Memory:
    """Return a lower bound on one GPU's memory for any model of this size. It has no activations and no buffers."""
    if method:
        quantized_bytes = [size for size in (method.linear_bytes, method.expert_bytes) if size]
        smallest_weight_bytes = min(quantized_bytes, default=matmul_element_bytes(recipe))
        shards = recipe.gpus if recipe.zero_stage == 3 else recipe.tensor * recipe.pipeline
        return Memory(parameters * smallest_weight_bytes / shards)
    # Count a stand-in model that has nothing but parameters, in one equal layer for each pipeline stage.
    shape = Shape(
        "", parameters, layers=recipe.pipeline, hidden=0, heads=1, kv_heads=1, head_size=0, mlp=1, vocabulary=0
    )
    least = model_states(shape, recipe, Stage(layers=1))
    return Memory(least.weights_bytes, least.gradients_bytes, least.optimizer_bytes)
