"""The settings that a model is trained or run with."""

from typing import NamedTuple

MODES = ("train", "lora", "qlora", "infer")
OPTIMIZERS = ("adamw", "adam", "adamw8bit", "adafactor", "sgd", "sgd-momentum", "none")
ATTENTIONS = ("sdpa", "flash", "eager")
SHARDINGS = ("ddp", "zero1", "zero2", "zero3", "fsdp")  # FSDP is ZeRO 3 by another name
_ZERO_STAGES = {"ddp": 0, "zero1": 1, "zero2": 2, "zero3": 3, "fsdp": 3}


class Recipe(NamedTuple):
    """Every setting of a job that changes its memory or speed. Most fields are named after a flag of `gputop fit`."""

    mode: str = "train"
    precision: str = "bf16"  # of the weights, or with `mixed` of the matrix products
    mixed: bool = False  # autocast over fp32 weights
    optimizer: str = "adamw"
    batch: int = 1  # the samples in one forward pass on one GPU
    seq_len: int = 2048  # in generation, the length of the prompt
    new_tokens: int = 0
    checkpointing: bool = False
    attention: str = "sdpa"
    accumulation: int = 1  # passes for each optimizer step: with more than one, gradients outlive a pass
    lora_rank: int = 8
    lora_targets: tuple[str, ...] = ("q", "v")
    data: int = 1  # the number of data-parallel replicas
    tensor: int = 1  # the number of GPUs that share each layer
    pipeline: int = 1  # the number of pipeline stages
    sharding: str = "ddp"  # across the replicas
    chunked_loss: bool = False  # the fp32 logits are made for a few tokens at a time
    fused_optimizer: bool = False  # one kernel, without the temporary copy that Adam makes by default
    optimizer_in_backward: bool = False  # each gradient is applied and dropped as it arrives
    images: int = 0  # images or audio clips in each sample of a multimodal language model
    image_size: int | None = None  # pixels a side of those images; None means the config's size

    @property
    def target_length(self) -> int:
        """Return the tokens that the decoder of an encoder-decoder model takes.

        That is `new_tokens` if given. Otherwise it is one in inference, and the length of the input in training.
        """
        return self.new_tokens or (1 if self.mode == "infer" else self.seq_len)

    @property
    def gpus(self) -> int:
        return self.data * self.tensor * self.pipeline

    @property
    def zero_stage(self) -> int:
        """Return what the replicas shard: 0 nothing, 1 the optimizer state, 2 also gradients, 3 also weights."""
        return _ZERO_STAGES[self.sharding] if self.data > 1 else 0


class Stage(NamedTuple):
    """The part of a model that one stage of a pipeline runs. Without a pipeline, it is the whole model."""

    layers: int
    first: bool = True  # it holds the embedding
    last: bool = True  # it holds the output matrix, and computes the loss
    in_flight: int = 1  # the micro-batches whose activations it keeps at once
