"""How a model is to be run."""

from typing import NamedTuple

MODES = ("train", "lora", "qlora", "infer")
OPTIMIZERS = ("adamw", "adam", "adamw8bit", "adafactor", "sgd", "sgd-momentum", "none")
ATTENTIONS = ("sdpa", "flash", "eager")
SHARDINGS = ("ddp", "zero1", "zero2", "zero3", "fsdp")  # FSDP is ZeRO 3 by another name


class Recipe(NamedTuple):
    mode: str = "train"
    precision: str = "bf16"  # of the weights, or with `mixed` of the matrix products
    mixed: bool = False  # autocast over fp32 weights
    optimizer: str = "adamw"
    batch: int = 1  # what one forward pass takes on one GPU
    seq_len: int = 2048  # in generation, of the prompt
    new_tokens: int = 0
    checkpointing: bool = False
    attention: str = "sdpa"
    accumulation: int = 1  # passes for each optimizer step: with more than one, gradients outlive a pass
    lora_rank: int = 8
    lora_targets: tuple[str, ...] = ("q", "v")
    data: int = 1  # the three degrees of parallelism
    tensor: int = 1
    pipeline: int = 1
    sharding: str = "ddp"  # across `data`
    chunked_loss: bool = False  # the fp32 logits are made for a few tokens at a time
    fused_optimizer: bool = False  # one kernel, without the temporary copy that Adam makes by default
    optimizer_in_backward: bool = False  # each gradient is applied and dropped as it arrives
    images: int = 0  # in each sample of a language model that has a tower; for a tower that hears, clips
    image_size: int | None = None  # pixels a side of those, where it is not the config's

    @property
    def target_length(self) -> int:
        """Return what the decoder behind an encoder takes: the new tokens, or in training as many as went in."""
        return self.new_tokens or (1 if self.mode == "infer" else self.seq_len)

    @property
    def gpus(self) -> int:
        return self.data * self.tensor * self.pipeline


class Stage(NamedTuple):
    """One GPU's part of a pipeline."""

    layers: int
    first: bool = True  # it holds the embedding
    last: bool = True  # it holds the output, and computes the loss
    in_flight: int = 1  # micro-batches whose activations it keeps
