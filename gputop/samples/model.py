"""The record of the transformer that a job trains."""

from typing import NamedTuple


class ModelDimensions(NamedTuple):
    """What a model's config.json says of its size and layers. The fields are those of `estimate.models.shape.Shape`.

    Snapshots store the fields by position, so new ones go at the end.
    """

    is_complete: bool = False  # these fields describe the model fully, so that its memory can be computed from them
    fused_attention: str | None = None
    parameters: int | None = None
    layers: int = 0
    hidden: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    mlp: int = 0
    vocabulary: int = 0
    context: int | None = None
    labels: int | None = None
    gated: bool = True
    tied: bool = False
    causal: bool = True
    activation: str = "silu"
    rms_norm: bool = True
    norms: int = 2
    head_norm: bool = False
    fused_qkv: bool = False
    rotary: bool = True
    wide_softmax: bool = True
    dropout: bool = False
    attention_dropout: bool = False
    capped_logits: bool = False
    plain_linear: bool = True
    window: int | None = None
    windowed_layers: int = 0
    masked_layers: int = 0
