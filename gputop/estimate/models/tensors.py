"""A Shape from the names and sizes of a checkpoint's tensors, where no config comes with it."""

import re
from collections import Counter
from collections.abc import Mapping

from gputop import units
from gputop.errors import GputopError
from gputop.estimate.memory.quantization import METHODS
from gputop.estimate.models.safetensors import Tensor
from gputop.estimate.models.shape import Shape

_LAYER = re.compile(r"(.*?\b(?:layers?|h|blocks?))\.(\d+)\.(.+)")
_BUFFER = re.compile(r"(\.attn\.bias|\.attention\.bias|masked_bias|inv_freq|position_ids|scale_inv|_scale)$")
_PACKED = re.compile(r"qweight|absmax|weight_packed|_blocks$|\.SCB$")
_EMBEDDING = r"(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|shared|^embeddings?)\.weight"
_POSITIONS = r"(wpe|position_embeddings|embed_positions)\.weight"
_MASKED_HEAD = r"cls\.predictions|lm_head|vocab_transform"
_OUTPUT = r"(lm_head|embed_out|^output)\.weight"
_ATTENTION = re.compile("att(n|ention)", re.IGNORECASE)
_FUSED = r"(qkv|qkv_proj|c_attn|query_key_value|W_pack|in_proj)[._]weight"
_DOWN = r"(down_proj|w2|fc2|c_proj|dense_4h_to_h|output\.dense|wo|lin2|linear2|fc_out)(\.weight)?$"
_DRAFT = re.compile(r"(^|\.)mtp\.")  # layers for speculative decoding, which transformers does not load
_PACKED_DTYPES = ("U8", "U32", "I32")
# Convolutions, recurrent layers, latent attention and towers hold other activations than their size suggests.
_OTHER_LAYER = re.compile(r"conv|mamba|ssm|linear_attn|kv_a_proj|indexer|vision|visual|audio")
UNEXPLAINED_SHARE = 0.03  # of the parameters: for norms, biases, positions and a classifier's head
WIDE_HEADS_FROM = 3072  # models at least this wide have heads of 128, and narrower ones of 64


def _find(tensors: Mapping[str, Tensor], pattern: str, dimensions: int = 2) -> Tensor | None:
    found = (each for name, each in tensors.items() if len(each.sizes) >= dimensions and re.search(pattern, name))
    return next((each for each in found if each.elements), None)


def count_parameters(tensors: Mapping[str, Tensor], tied: bool = False) -> int | None:
    """Count the parameters that a model loads. Return None where several weights are packed in an element."""
    loaded = {name: tensor for name, tensor in tensors.items() if not _BUFFER.search(name) and not _DRAFT.search(name)}
    if any(_PACKED.search(name) or tensor.dtype in _PACKED_DTYPES for name, tensor in loaded.items()):
        return None
    output = _find(loaded, _OUTPUT) if tied and _find(loaded, _EMBEDDING) else None  # some files hold it twice
    return sum(tensor.elements for tensor in loaded.values()) - (output.elements if output else 0)


def _is_plain(tensors: Mapping[str, Tensor], shape: Shape) -> bool:
    """Say whether layers of attention and MLPs with these dimensions are all that the checkpoint holds."""
    if any(_OTHER_LAYER.search(name) for name in tensors):
        return False
    cross_attention = (shape.layers - shape.encoder_layers) * shape.attention_parameters if shape.encoder_layers else 0
    explained = shape.layers * shape.layer_parameters + cross_attention
    return abs(explained - shape.body_parameters) < UNEXPLAINED_SHARE * shape.parameters


def shape_from(tensors: Mapping[str, Tensor], name: str) -> Shape:
    if (parameters := count_parameters(tensors)) is None:
        raise GputopError("bad-model", f"{name} is quantized, which hides its dimensions. Give its config.json.")
    placed = [(match, tensor) for key, tensor in tensors.items() if (match := _LAYER.fullmatch(key))]
    weight: Counter[str] = Counter()
    depth: dict[str, int] = {}
    for match, tensor in placed:
        weight[match[1]] += tensor.elements
        depth[match[1]] = max(depth.get(match[1], 0), int(match[2][:6]) + 1)
    stack = max(weight, key=weight.__getitem__, default="")
    layer = {match[3]: each for match, each in placed if match[1] == stack and match[2] == str(depth[stack] - 1)}
    attention = {key: each for key, each in layer.items() if _ATTENTION.search(key)}
    mlps = {key: each for key, each in layer.items() if key not in attention and "shared" not in key}
    embedding, down = _find(tensors, _EMBEDDING), _find(mlps, _DOWN)
    if not (embedding and down and attention):
        has = f"{units.large(parameters)} parameters, but not the layers of a language model"
        hint = "Give its config.json, or file.py:function to have it traced."
        raise GputopError("bad-model", f"{name} has {has}, so its activations are unknown. {hint}")

    vocabulary, hidden = embedding.sizes[0], embedding.sizes[-1]
    query = _find(attention, r"\b(q_proj|query|wq|q|q_lin)\.weight")
    key, fused = _find(attention, r"\b(k_proj|key|wk|k|k_lin)\.weight"), _find(attention, _FUSED)
    queries = query.elements // hidden if query else hidden
    keys = key.elements // hidden if key else (fused.elements // hidden - queries) // 2 if fused else queries
    head_norm = _find(attention, r"q_norm\.weight", 1)
    head_size = min(128 if hidden >= WIDE_HEADS_FROM else 64, max(keys, 1))
    head_size = head_norm.elements if head_norm and head_norm.elements < queries else head_size
    numbered = {match[1] for key in mlps if (match := re.search(r"experts\.(\d+)\.", key))}
    stacked = down.sizes[0] if len(down.sizes) == 3 else 1
    experts, mlp = len(numbered) or stacked, max(down.elements // stacked // hidden, 1)
    matrices = sum(each.elements for each in mlps.values()) / (experts * mlp * hidden)
    encoder = depth.get(stack.replace("decoder", "encoder"), 0) if "decoder" in stack else 0
    layer_norm = any(re.search(r"(norm|ln_\d)\.(bias|beta)", key, re.IGNORECASE) for key in layer)
    causal = "encoder" not in stack and not stack.endswith("transformer.layer")  # DistilBERT's
    positions = _find(tensors, _POSITIONS)
    shape = Shape(
        name,
        parameters,
        depth[stack] + encoder,
        hidden,
        heads=max(queries // head_size, 1),
        kv_heads=max(keys // head_size, 1),
        head_size=head_size,
        mlp=mlp,
        vocabulary=vocabulary,
        gated=matrices > 2.5,
        tied=not _find(tensors, _OUTPUT),
        causal=causal,
        experts=experts,
        active_experts=min(experts, 2 if experts <= 16 else 8),
        context=positions.sizes[0] if positions else None,
        labels=None if causal or _find(tensors, _MASKED_HEAD, 1) else 0,
        encoder_layers=encoder,
        quantized=METHODS["fp8"] if down.dtype.startswith("F8") else None,
        activation="gelu_new" if _find(attention, "c_attn") else "silu" if matrices > 2.5 else "gelu",
        rms_norm=not layer_norm,
        head_norm=bool(head_norm),
        fused_qkv=bool(fused),
        rotary=not positions,
    )
    if _is_plain(tensors, shape):
        return shape
    return shape._replace(
        unknown="The checkpoint holds more than layers of attention and MLPs, and has no config.json."
    )
