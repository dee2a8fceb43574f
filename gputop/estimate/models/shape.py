"""A transformer's dimensions: what the formula, the planner and a stand-in module need to know of a model."""

from typing import NamedTuple

from gputop.estimate.memory.quantization import Quantization


class Recurrent(NamedTuple):
    """The layers of a hybrid model that keep a state of a fixed size, in place of keys and values."""

    layers: int
    width: int  # of the values of linear attention; 0 where the layers are short convolutions
    state_elements: int  # what one such layer keeps for a sequence, in fp32
    input_elements: int  # the last inputs of its convolution, which it keeps too


class Shape(NamedTuple):
    name: str
    parameters: int  # all of them, tied ones once
    layers: int
    hidden: int
    heads: int
    kv_heads: int  # fewer than `heads` with grouped-query attention
    head_size: int
    mlp: int  # the inner width, of one expert where there are several
    vocabulary: int
    gated: bool = True  # three matrices in the MLP, as with SwiGLU, and not two
    tied: bool = False  # the output shares the embedding's weights
    causal: bool = True  # a decoder, which generates
    experts: int = 1
    active_experts: int = 1  # for each token
    context: int | None = None  # the longest sequence that it takes
    assumed: bool = False  # typical dimensions for its size, not its own
    labels: int | None = None  # of a classifier, and 0 with no head at all; None where it predicts tokens
    dense_layers: int = 0  # those of a mixture that have one plain MLP
    shared_mlp: int = 0  # the width of the experts that every token meets
    encoder_layers: int = 0  # those of `layers` that the others attend to, as in T5
    window: int | None = None  # the tokens that a sliding window keeps
    windowed_layers: int = 0  # those with a window and a cache of their own
    latent: int | None = None  # what latent attention caches for a token, in place of keys and values
    patch: int | None = None  # of an image model, whose tokens are patches of this many pixels a side
    image_size: int | None = None
    quantized: Quantization | None = None  # how its weights are stored, where they take less than 16 bits
    activation: str = "silu"  # as transformers names it
    rms_norm: bool = True  # or a layer norm
    norms: int = 2  # in each layer; one where attention and the MLP share their input
    head_norm: bool = False  # on queries and keys
    fused_qkv: bool = False
    rotary: bool = True
    wide_softmax: bool = True  # eager attention takes it in fp32
    dropout: bool = False  # after attention and the MLP
    attention_dropout: bool = False
    mlp_dropout: bool = False  # inside it too, as in T5
    capped_logits: bool = False  # by a tanh
    fused_attention: str | None = "sdpa"  # the plainest kind that transformers has for it; without sdpa it runs eager
    position_bias: bool = False  # a learned bias is added to every score, as in T5
    attention_sinks: bool = False  # eager attention copies its scores to add a column for them
    runs_every_expert: bool = False  # on every token, and then drops the results of those that were not chosen
    plain_linear: bool = True  # its matrices are of the class nn.Linear itself, which bitsandbytes insists on
    encoder_tokens: int | None = None  # what its encoder takes whatever the job's length, as Whisper's 1,500 frames
    masked_layers: int = 0  # all with a window, whose attention needs a mask once the sequence is longer
    uncached_layers: int = 0  # they keep no keys or values: they are recurrent, or use those of another layer
    recurrent: Recurrent | None = None
    full_attention_keys: tuple[int, int] | None = None  # key-value heads and their size, in layers without a window
    table_parameters: int = 0  # of embeddings beside the tokens' own, which are neither multiplied nor quantized
    tower: "Shape | None" = None  # the encoder of images or sound beside a language model, with all such parameters
    unknown: str | None = None  # why the formula cannot count this model. The other fields are then a guess

    @property
    def attention_parameters(self) -> int:
        """Of one layer."""
        return 2 * self.hidden * self.head_size * (self.heads + self.kv_heads)

    @property
    def expert_parameters(self) -> int:
        """Of one MLP."""
        return (3 if self.gated else 2) * self.hidden * self.mlp

    @property
    def layer_parameters(self) -> int:
        shared = self.expert_parameters * self.shared_mlp // self.mlp
        return self.attention_parameters + self.experts * self.expert_parameters + shared

    @property
    def routed_parameters(self) -> int:
        """Count the parameters of the experts that a router chooses among, in all layers."""
        return (self.layers - self.dense_layers) * self.experts * self.expert_parameters if self.experts > 1 else 0

    @property
    def tower_parameters(self) -> int:
        return self.tower.parameters if self.tower else 0

    @property
    def active_parameters(self) -> int:
        """Those that one token meets."""
        unused = (self.layers - self.dense_layers) * (self.experts - self.active_experts)
        return self.parameters - unused * self.expert_parameters

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def output_parameters(self) -> int:
        """Of the matrix that gives the logits, whether it is tied or not."""
        return self.hidden * (self.vocabulary if self.labels is None else self.labels)

    @property
    def body_parameters(self) -> int:
        """Count the parameters of the layers, which are all but those of embeddings, towers and the output."""
        output = 0 if self.tied and self.labels is None else self.output_parameters
        before_layers = self.embedding_parameters + self.table_parameters + self.tower_parameters
        return max(self.parameters - before_layers - output, 0)
