"""How many bytes a quantized weight takes, and which weights each method leaves in 16 bits."""

from typing import NamedTuple


class Quantization(NamedTuple):
    """A method of quantization, with the bytes that one weight takes, including its share of the scales."""

    precision: str  # as --precision names it
    linear_bytes: float | None  # of a weight in a linear layer; None if those are not quantized
    expert_bytes: float | None  # of a weight in a routed expert; None if those are not quantized
    is_bitsandbytes: bool = False  # it quantizes only modules whose class is exactly nn.Linear
    covers_towers: bool = False  # it also quantizes the image and audio encoders


def grouped_bytes(bits: float, group_size: int) -> float:
    """Return the bytes of a weight as GPTQ and AWQ store it: each group has a 16-bit scale and a zero point."""
    return bits / 8 + (2 + bits / 8) / group_size


NF4_BYTES = 0.5 + 4 / 64  # an fp32 scale for 64 weights
METHODS = {
    "fp8": Quantization("fp8", 1, 1),
    "int4": Quantization("int4", grouped_bytes(4, 128), grouped_bytes(4, 128)),
    # transformers 5 stacks the experts of a layer in one tensor, which is no nn.Linear.
    "int8": Quantization("int8", 1, None, is_bitsandbytes=True, covers_towers=True),
    "nf4": Quantization("nf4", NF4_BYTES, None, is_bitsandbytes=True, covers_towers=True),
}
