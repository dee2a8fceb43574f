"""A transformer's dimensions, which are all that the memory formula and the planner need to know of a model."""

from typing import NamedTuple

from gputop.estimate.memory.quantization import Quantization


class Recurrent(NamedTuple):
    """The layers of a hybrid model that keep a state of a fixed size, in place of keys and values."""

    layers: int
    width: int  # of the values of linear attention; 0 where the layers are short convolutions
    state_elements: int  # what one such layer keeps for a sequence, in fp32
    input_elements: int  # the last inputs of its convolution, which it keeps too


class Shape(NamedTuple):
    """The dimensions of a transformer, and the details of its code that decide which tensors it stores."""

    name: str
    parameters: int  # the total, with tied weights counted once
    layers: int
    hidden: int  # the width of the residual stream
    heads: int
    kv_heads: int  # fewer than `heads` with grouped-query attention
    head_size: int
    mlp: int  # the inner width of the MLP, or in a mixture of experts of one expert
    vocabulary: int
    gated: bool = True  # three matrices in the MLP, as with SwiGLU, and not two
    tied: bool = False  # the output shares the embedding's weights
    causal: bool = True  # a decoder, which generates
    experts: int = 1
    active_experts: int = 1  # for each token
    context: int | None = None  # the longest sequence that it takes
    assumed: bool = False  # the dimensions are typical of its size, and not read from a config
    labels: int | None = None  # a classifier's number of labels; 0 with no head at all; None if it predicts tokens
    dense_layers: int = 0  # in a mixture of experts, the layers that have one plain MLP
    shared_mlp: int = 0  # the width of the experts that every token meets
    encoder_layers: int = 0  # how many of `layers` are the encoder of an encoder-decoder model, such as T5
    window: int | None = None  # the tokens that a sliding window keeps
    windowed_layers: int = 0  # the layers with a sliding window and a cache of their own
    latent: int | None = None  # the elements that latent attention caches for a token, in place of keys and values
    patch: int | None = None  # of an image model, whose tokens are patches of this many pixels a side
    image_size: int | None = None
    quantized: Quantization | None = None  # how its weights are stored, where they take less than 16 bits
    activation: str = "silu"  # as transformers names it
    rms_norm: bool = True  # False means layer norm
    norms: int = 2  # in each layer; one where attention and the MLP share their input
    head_norm: bool = False  # queries and keys are normalized
    fused_qkv: bool = False  # one matrix gives the queries, keys and values
    rotary: bool = True  # False means learned position embeddings
    wide_softmax: bool = True  # eager attention computes its softmax in fp32
    dropout: bool = False  # after attention and the MLP
    attention_dropout: bool = False
    mlp_dropout: bool = False  # inside the MLP too, as in T5
    capped_logits: bool = False  # the logits are soft-capped by a tanh
    fused_attention: str | None = "sdpa"  # "sdpa", else "flash", else None; without sdpa, the default is eager
    position_bias: bool = False  # a learned bias is added to every score, as in T5
    attention_sinks: bool = False  # eager attention copies its scores to add a column for them
    runs_every_expert: bool = False  # on every token, and then drops the results of those that were not chosen
    plain_linear: bool = True  # its matrices are of the class nn.Linear itself, which bitsandbytes insists on
    encoder_tokens: int | None = None  # what its encoder takes whatever the job's length, as Whisper's 1,500 frames
    masked_layers: int = 0  # all layers with a window; they need a mask once the sequence is longer than it
    uncached_layers: int = 0  # layers that cache no keys or values: they are recurrent, or reuse another layer's
    recurrent: Recurrent | None = None
    full_attention_keys: tuple[int, int] | None = None  # key-value heads and their size, in layers without a window
    table_parameters: int = 0  # of embeddings beside the tokens' own, which are neither multiplied nor quantized
    tower: "Shape | None" = None  # the encoder of images or sound beside a language model, with all such parameters
    unknown: str | None = None  # why the formula cannot count this model. The other fields are then a guess

    @property
    def has_tied_output(self) -> bool:
        """Say whether the output matrix is the embedding itself. A classifier's never is."""
        return self.tied and self.labels is None

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.gated else 2

    @property
    def attention_parameters(self) -> int:
        """Count the parameters of one layer's query, output, key and value matrices."""
        return 2 * self.hidden * self.head_size * (self.heads + self.kv_heads)

    @property
    def expert_parameters(self) -> int:
        """Count the parameters of one MLP, which in a mixture of experts is one expert."""
        return self.mlp_matrices * self.hidden * self.mlp

    @property
    def layer_parameters(self) -> int:
        """Count the parameters of one layer's matrices: attention, every routed expert and the shared experts."""
        shared = self.expert_parameters * self.shared_mlp // self.mlp
        return self.attention_parameters + self.experts * self.expert_parameters + shared

    @property
    def routed_parameters(self) -> int:
        """Count the parameters of the experts that a router chooses among, in all layers."""
        return (self.layers - self.dense_layers) * self.experts * self.expert_parameters if self.experts > 1 else 0

    @property
    def tower_parameters(self) -> int:
        """Count the parameters of the image and audio encoders beside a language model."""
        return self.tower.parameters if self.tower else 0

    @property
    def active_parameters(self) -> int:
        """Count the parameters that compute on one token: all but the experts that the router does not choose."""
        unused_experts = (self.layers - self.dense_layers) * (self.experts - self.active_experts)
        return self.parameters - unused_experts * self.expert_parameters

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def output_parameters(self) -> int:
        """Count the parameters of the matrix that gives the logits, whether it is tied or not."""
        return self.hidden * (self.vocabulary if self.labels is None else self.labels)

    @property
    def body_parameters(self) -> int:
        """Count the parameters of the layers: all but the embeddings, the output, and any image or audio encoder."""
        output = 0 if self.has_tied_output else self.output_parameters
        before_layers = self.embedding_parameters + self.table_parameters + self.tower_parameters
        return max(self.parameters - before_layers - output, 0)
