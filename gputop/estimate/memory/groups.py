"""Sort a model's layers into groups that have the same activations, and count those for one sample."""

from typing import NamedTuple

from gputop.estimate.memory import activations
from gputop.estimate.memory.activations import AttentionKind
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import residual_element_bytes
from gputop.estimate.models.shape import Shape


class LayerGroup(NamedTuple):
    """Layers of one kind, with the activations that each of them has for one sample."""

    layers: int
    tokens: int  # of a sample, that each layer sees
    saved_bytes: float  # for the backward pass
    working_bytes: float  # on top of that, while the layer runs backward or, in inference, forward

    def bytes_kept_until_backward(self, shape: Shape, recipe: Recipe) -> float:
        """Return what one layer keeps after its forward pass. With checkpointing, that is only its input."""
        return self.tokens * residual_element_bytes(recipe) * shape.hidden if recipe.checkpointing else self.saved_bytes


def output_tokens(shape: Shape, recipe: Recipe) -> int:
    """Return how many tokens of a sample get logits. In an encoder-decoder model, those of the target do."""
    if not shape.encoder_layers:
        return recipe.seq_len
    return min(recipe.target_length, shape.context or recipe.target_length)


def _group(shape: Shape, recipe: Recipe, layers: int, tokens: int, kind: AttentionKind = "full") -> LayerGroup:
    """Return a group of layers that each see `tokens` tokens of a sample."""
    if tokens != recipe.seq_len:
        recipe = recipe._replace(seq_len=tokens)
    if recipe.mode == "infer":
        return LayerGroup(layers, tokens, 0, tokens * activations.inference_working_bytes(shape, recipe, kind))
    saved_bytes = tokens * activations.saved_by_layer(shape, recipe, kind)
    return LayerGroup(layers, tokens, saved_bytes, tokens * activations.backward_working_bytes(shape, recipe))


def layer_groups(shape: Shape, recipe: Recipe) -> list[LayerGroup]:
    """Group the model's layers by their kind of attention, with the activations of a layer of each kind.

    The layers of a multimodal model's image or audio encoder are left out.
    """
    if shape.encoder_layers:
        return _encoder_and_decoder_groups(shape, recipe)
    linear = shape.recurrent.layers if shape.recurrent and shape.recurrent.width else 0
    needs_window_mask = recipe.attention == "sdpa" and recipe.seq_len >= (shape.window or 0)
    masked = shape.masked_layers if needs_window_mask else 0
    counts: dict[AttentionKind, int] = {"full": shape.layers - linear - masked, "linear": linear, "masked": masked}
    return [_group(shape, recipe, layers, recipe.seq_len, kind) for kind, layers in counts.items() if layers > 0]


def _encoder_and_decoder_groups(shape: Shape, recipe: Recipe) -> list[LayerGroup]:
    """Return a group for the encoder, and one for the decoder, whose layers also have cross-attention."""
    source_tokens, target_tokens = shape.encoder_tokens or recipe.seq_len, output_tokens(shape, recipe)
    encoder = _group(shape._replace(causal=False), recipe, shape.encoder_layers, source_tokens)
    decoder = _group(shape, recipe, shape.layers - shape.encoder_layers, target_tokens)
    cross_attention_bytes = activations.saved_by_cross_attention(shape, recipe, source_tokens, target_tokens)
    return [encoder, decoder._replace(saved_bytes=decoder.saved_bytes + cross_attention_bytes)]


def tower_group(shape: Shape, recipe: Recipe) -> LayerGroup | None:
    """Return the layers of a multimodal model's image or audio encoder (its "tower"), as one group.

    Tokens and bytes are summed over a sample's images. Return None if there is no such encoder, or no images.
    """
    tower, images = shape.tower, recipe.images
    if not (tower and images):
        return None
    patches = ((recipe.image_size or tower.image_size or 0) // tower.patch) ** 2 if tower.patch else 0
    per_image = _group(tower, recipe._replace(tensor=1), tower.layers, patches or tower.encoder_tokens or 1)
    return LayerGroup(
        tower.layers, images * per_image.tokens, images * per_image.saved_bytes, images * per_image.working_bytes
    )


def tower_bytes(shape: Shape, recipe: Recipe) -> float:
    """Return the bytes of activations that a multimodal model's image or audio encoder adds for one batch."""
    group = tower_group(shape, recipe)
    if shape.tower is None or group is None:
        return 0
    if recipe.mode == "infer":
        return recipe.batch * group.working_bytes
    recomputed_bytes = group.saved_bytes if recipe.checkpointing else 0
    return recipe.batch * (group.layers * group.bytes_kept_until_backward(shape.tower, recipe) + recomputed_bytes)
