"""Work out a Shape from the names and sizes of a checkpoint's tensors, for a checkpoint that has no config."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from gputop import units
from gputop.errors import GputopError
from gputop.estimate.memory.quantization import METHODS
from gputop.estimate.models.safetensors import Tensor
from gputop.estimate.models.shape import Shape

_LAYER = re.compile(r"(?P<stack>.*?\b(?:layers?|h|blocks?))\.(?P<index>\d+)\.(?P<name>.+)")
_BUFFER = re.compile(r"(\.attn\.bias|\.attention\.bias|masked_bias|inv_freq|position_ids|scale_inv|_scale)$")
_PACKED = re.compile(r"qweight|absmax|weight_packed|_blocks$|\.SCB$")
_EMBEDDING = r"(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|shared|^embeddings?)\.weight"
_POSITIONS = r"(wpe|position_embeddings|embed_positions)\.weight"
_MASKED_HEAD = r"cls\.predictions|lm_head|vocab_transform"
_OUTPUT = r"(lm_head|embed_out|^output)\.weight"
_ATTENTION = re.compile("att(n|ention)", re.IGNORECASE)
_FUSED = r"(qkv|qkv_proj|c_attn|query_key_value|W_pack|in_proj)[._]weight"
_DOWN = r"(down_proj|w2|fc2|c_proj|dense_4h_to_h|output\.dense|wo|lin2|linear2|fc_out)(\.weight)?$"
_SPECULATIVE_LAYER = re.compile(r"(^|\.)mtp\.")  # layers for speculative decoding, which transformers does not load
_PACKED_DTYPES = ("U8", "U32", "I32")
# Convolutions, recurrent layers, latent attention and towers hold other activations than their size suggests.
_OTHER_LAYER = re.compile(r"conv|mamba|ssm|linear_attn|kv_a_proj|indexer|vision|visual|audio")
UNEXPLAINED_SHARE = 0.03  # of the parameters: for norms, biases, positions and a classifier's head
WIDE_HEADS_FROM = 3072  # models at least this wide have heads of 128, and narrower ones of 64
GATED_ABOVE = 2.5  # matrices in an MLP: a plain one has 2 and a gated one 3, and biases add a fraction
FEW_EXPERTS = 16  # mixtures of up to this many usually run 2 experts on a token, and larger ones 8
INDEX_DIGITS = 6  # of the number of a layer; more are ignored, so that no name can ask for a huge model


def _find(tensors: Mapping[str, Tensor], pattern: str, dimensions: int = 2) -> Tensor | None:
    """Return the first non-empty tensor whose name matches the pattern, and that has at least this many dimensions."""
    for name, tensor in tensors.items():
        if len(tensor.sizes) >= dimensions and tensor.elements and re.search(pattern, name):
            return tensor
    return None


def count_parameters(tensors: Mapping[str, Tensor], tied: bool = False) -> int | None:
    """Count the parameters that a model loads. Return None if several quantized weights are packed in an element.

    `tied` says that the output matrix is the embedding, so that a stored copy of it is not counted again.
    """
    loaded = {
        name: tensor
        for name, tensor in tensors.items()
        if not _BUFFER.search(name) and not _SPECULATIVE_LAYER.search(name)
    }
    if any(_PACKED.search(name) or tensor.dtype in _PACKED_DTYPES for name, tensor in loaded.items()):
        return None
    total = sum(tensor.elements for tensor in loaded.values())
    output = _find(loaded, _OUTPUT)
    stores_tied_matrix_twice = tied and _find(loaded, _EMBEDDING)
    return total - output.elements if output and stores_tied_matrix_twice else total


def _has_only_attention_and_mlps(tensors: Mapping[str, Tensor], shape: Shape) -> bool:
    """Say whether layers of attention and MLPs with these dimensions are all that the checkpoint holds."""
    if any(_OTHER_LAYER.search(name) for name in tensors):
        return False
    cross_attention = (shape.layers - shape.encoder_layers) * shape.attention_parameters if shape.encoder_layers else 0
    explained = shape.layers * shape.layer_parameters + cross_attention
    return abs(explained - shape.body_parameters) < UNEXPLAINED_SHARE * shape.parameters


class _Stack(NamedTuple):
    """A numbered list of layers in a checkpoint, such as model.layers."""

    prefix: str
    layers: int
    encoder_layers: int  # of the encoder that goes with it, if it is a decoder
    last_layer: dict[str, Tensor]  # by their names within the layer

    @property
    def is_causal(self) -> bool:
        """Say whether these layers are a decoder's, by their name. DistilBERT calls its encoder transformer.layer."""
        return "encoder" not in self.prefix and not self.prefix.endswith("transformer.layer")


def _largest_stack(tensors: Mapping[str, Tensor]) -> _Stack:
    """Return the list of layers that has the most parameters. It is empty if no tensor is in a layer."""
    in_layers = [(match, tensor) for name, tensor in tensors.items() if (match := _LAYER.fullmatch(name))]
    parameters: Counter[str] = Counter()
    layers: Counter[str] = Counter()
    for match, tensor in in_layers:
        parameters[match["stack"]] += tensor.elements
        layers[match["stack"]] = max(layers[match["stack"]], int(match["index"][:INDEX_DIGITS]) + 1)
    prefix = max(parameters, key=parameters.__getitem__, default="")
    last = (prefix, str(layers[prefix] - 1))
    last_layer = {match["name"]: tensor for match, tensor in in_layers if (match["stack"], match["index"]) == last}
    encoder_layers = layers[prefix.replace("decoder", "encoder")] if "decoder" in prefix else 0
    return _Stack(prefix, layers[prefix], encoder_layers, last_layer)


def _with_attention(shape: Shape, attention: Mapping[str, Tensor]) -> Shape:
    """Return `shape` with the number and size of its heads, as inferred from one layer's attention tensors."""
    query = _find(attention, r"\b(q_proj|query|wq|q|q_lin)\.weight")
    key, fused = _find(attention, r"\b(k_proj|key|wk|k|k_lin)\.weight"), _find(attention, _FUSED)
    query_width = key_width = query.elements // shape.hidden if query else shape.hidden
    if key:
        key_width = key.elements // shape.hidden
    elif fused:
        key_width = (fused.elements // shape.hidden - query_width) // 2
    # Only a norm that is applied to each head shows the size of a head. Otherwise the usual size is assumed.
    head_norm = _find(attention, r"q_norm\.weight", dimensions=1)
    if head_norm and head_norm.elements < query_width:
        head_size = head_norm.elements
    else:
        head_size = min(128 if shape.hidden >= WIDE_HEADS_FROM else 64, max(key_width, 1))
    return shape._replace(
        heads=max(query_width // head_size, 1),
        kv_heads=max(key_width // head_size, 1),
        head_size=head_size,
        head_norm=bool(head_norm),
        fused_qkv=bool(fused),
    )


def _with_mlp(shape: Shape, mlp_tensors: Mapping[str, Tensor], down_matrix: Tensor) -> Shape:
    """Return `shape` with the MLP's width and experts, as inferred from one layer's MLP tensors.

    `down_matrix` is the MLP's last projection. The activation and the experts for each token are the usual ones.
    """
    # Experts are either numbered modules, or stacked along the first of three dimensions.
    numbered_experts = {match[1] for name in mlp_tensors if (match := re.search(r"experts\.(\d+)\.", name))}
    stacked_experts = down_matrix.sizes[0] if len(down_matrix.sizes) == 3 else 1
    experts = len(numbered_experts) or stacked_experts
    width = max(down_matrix.elements // stacked_experts // shape.hidden, 1)
    matrices = sum(tensor.elements for tensor in mlp_tensors.values()) / (experts * width * shape.hidden)
    gated = matrices > GATED_ABOVE  # a plain MLP has 2 matrices, and a gated one 3
    return shape._replace(
        mlp=width,
        gated=gated,
        activation="silu" if gated else "gelu",
        experts=experts,
        active_experts=min(experts, 2 if experts <= FEW_EXPERTS else 8),
        quantized=METHODS["fp8"] if down_matrix.dtype.startswith("F8") else None,
    )


def _outer_shape(tensors: Mapping[str, Tensor], name: str, parameters: int, stack: _Stack, embedding: Tensor) -> Shape:
    """Infer a model's depth, width, vocabulary, norms and head from its tensors. `stack` is its list of layers.

    The dimensions of attention and of the MLP are placeholders, for the caller to fill in.
    """
    positions = _find(tensors, _POSITIONS)
    predicts_tokens = stack.is_causal or _find(tensors, _MASKED_HEAD, dimensions=1)
    has_norm_bias = any(re.search(r"(norm|ln_\d)\.(bias|beta)", key, re.IGNORECASE) for key in stack.last_layer)
    return Shape(
        name,
        parameters,
        layers=stack.layers + stack.encoder_layers,
        hidden=embedding.sizes[-1],
        heads=1,
        kv_heads=1,
        head_size=1,
        mlp=1,
        vocabulary=embedding.sizes[0],
        tied=not _find(tensors, _OUTPUT),
        causal=stack.is_causal,
        context=positions.sizes[0] if positions else None,
        labels=None if predicts_tokens else 0,
        encoder_layers=stack.encoder_layers,
        rms_norm=not has_norm_bias,
        rotary=not positions,
    )


def shape_from_tensors(tensors: Mapping[str, Tensor], name: str) -> Shape:
    """Infer the dimensions of a language model from the names and sizes of its checkpoint's tensors.

    Raise GputopError if its weights are packed by quantization, or if it is not a language model.
    """
    if (parameters := count_parameters(tensors)) is None:
        raise GputopError("bad-model", f"{name} is quantized, which hides its dimensions. Give its config.json.")
    stack = _largest_stack(tensors)
    attention = {key: tensor for key, tensor in stack.last_layer.items() if _ATTENTION.search(key)}
    mlp = {key: tensor for key, tensor in stack.last_layer.items() if key not in attention and "shared" not in key}
    embedding, down_matrix = _find(tensors, _EMBEDDING), _find(mlp, _DOWN)
    if not (embedding and down_matrix and attention):
        problem = f"{name} has {units.large(parameters)} parameters, but not the layers of a language model"
        hint = "Give its config.json, or file.py:function to have it traced."
        raise GputopError("bad-model", f"{problem}, so its activations are unknown. {hint}")
    shape = _outer_shape(tensors, name, parameters, stack, embedding)
    shape = _with_mlp(_with_attention(shape, attention), mlp, down_matrix)
    if _find(attention, "c_attn"):  # GPT-2's name for its fused QKV matrix, so assume GPT-2's activation
        shape = shape._replace(activation="gelu_new")
    if _has_only_attention_and_mlps(tensors, shape):
        return shape
    return shape._replace(
        unknown="The checkpoint holds more than layers of attention and MLPs, and has no config.json."
    )
