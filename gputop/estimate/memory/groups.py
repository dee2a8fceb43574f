"""Sort a model's layers into groups that hold the same activations, and count those for one sample."""

from typing import NamedTuple

from gputop.estimate.memory import activations
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import stream_bytes
from gputop.estimate.models.shape import Shape


class Group(NamedTuple):
    layers: int
    tokens: int  # that each of these layers sees of a sample
    kept_bytes: float  # by one layer, for the backward pass
    working_bytes: float  # on top of that, while one layer runs backward or, in inference, forward

    def checkpointed_bytes(self, shape: Shape, recipe: Recipe) -> float:
        """Return what one layer keeps, which with checkpointing is only its input."""
        return self.tokens * stream_bytes(recipe) * shape.hidden if recipe.checkpointing else self.kept_bytes


def output_tokens(shape: Shape, recipe: Recipe) -> int:
    """Return the tokens of a sample that get logits. Behind an encoder, they are those of the target."""
    if not shape.encoder_layers:
        return recipe.seq_len
    return min(recipe.target_length, shape.context or recipe.target_length)


def _group(shape: Shape, recipe: Recipe, layers: int, tokens: int, kind: activations.Kind = "full") -> Group:
    at_length = recipe if tokens == recipe.seq_len else recipe._replace(seq_len=tokens)
    if recipe.mode == "infer":
        return Group(layers, tokens, 0, tokens * activations.held_in_inference(shape, at_length, kind))
    kept, working = activations.kept_by_layer(shape, at_length, kind), activations.backward_in_layer(shape, at_length)
    return Group(layers, tokens, tokens * kept, tokens * working)


def layer_groups(shape: Shape, recipe: Recipe) -> list[Group]:
    """Return the groups of the model's own layers, without those of a tower."""
    if shape.encoder_layers:
        source, target = shape.encoder_tokens or recipe.seq_len, output_tokens(shape, recipe)
        decoder = _group(shape, recipe, shape.layers - shape.encoder_layers, target)
        crossing = activations.kept_by_cross_attention(shape, recipe, source, target)
        encoder = _group(shape._replace(causal=False), recipe, shape.encoder_layers, source)
        return [encoder, decoder._replace(kept_bytes=decoder.kept_bytes + crossing)]
    linear = shape.recurrent.layers if shape.recurrent and shape.recurrent.width else 0
    masked = shape.masked_layers if recipe.attention == "sdpa" and recipe.seq_len >= (shape.window or 0) else 0
    counts: dict[activations.Kind, int] = {"full": shape.layers - linear - masked, "linear": linear, "masked": masked}
    return [_group(shape, recipe, layers, recipe.seq_len, kind) for kind, layers in counts.items() if layers > 0]


def tower_group(shape: Shape, recipe: Recipe) -> Group | None:
    """Return the tower's layers with the bytes of all a sample's images, or None if the sample has none."""
    tower = shape.tower
    if not (tower and recipe.images):
        return None
    patches = ((recipe.image_size or tower.image_size or 0) // tower.patch) ** 2 if tower.patch else 0
    one = _group(tower, recipe._replace(tensor=1), tower.layers, patches or tower.encoder_tokens or 1)
    images = recipe.images
    return Group(one.layers, images * one.tokens, images * one.kept_bytes, images * one.working_bytes)


def tower_bytes(shape: Shape, recipe: Recipe) -> float:
    """Return the activations that the images of one batch add to the peak."""
    if not (shape.tower and (group := tower_group(shape, recipe))):
        return 0
    if recipe.mode == "infer":
        return recipe.batch * group.working_bytes
    recomputed = group.kept_bytes if recipe.checkpointing else 0
    return recipe.batch * (group.layers * group.checkpointed_bytes(shape.tower, recipe) + recomputed)
