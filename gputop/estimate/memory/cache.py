"""The KV cache of a batch that is being generated, with the fixed states of recurrent layers."""

from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import FP32, compute_bytes
from gputop.estimate.models.shape import Shape


def token_bytes(shape: Shape, recipe: Recipe, windowed: bool = False) -> float:
    """Return what one layer caches for one token, on one GPU."""
    usual = shape.kv_heads, shape.head_size
    kv_heads, head_size = usual if windowed else shape.full_attention_keys or usual
    return compute_bytes(recipe) * (shape.latent or 2 * max(kv_heads / recipe.tensor, 1) * head_size)


def _cache_bytes(shape: Shape, recipe: Recipe, tokens: int, tokens_in_window: int) -> float:
    if not shape.causal:
        return 0
    full_layers = shape.layers - shape.encoder_layers - shape.windowed_layers - shape.uncached_layers
    total = full_layers * tokens * token_bytes(shape, recipe)
    total += shape.windowed_layers * tokens_in_window * token_bytes(shape, recipe, windowed=True)
    if recurrent := shape.recurrent:
        state = FP32 * recurrent.state_elements + compute_bytes(recipe) * recurrent.input_elements
        total += recurrent.layers * state / recipe.tensor
    return recipe.batch * total


def cached_tokens(shape: Shape, recipe: Recipe) -> int:
    """Return the tokens of a sequence once it is generated. A decoder also caches all that its encoder saw."""
    return (shape.encoder_tokens or recipe.seq_len) + recipe.new_tokens


def prompt_cache_bytes(shape: Shape, recipe: Recipe) -> float:
    """Return the cache when the prompt has been read in one pass. transformers applies windows only after that."""
    if shape.encoder_layers:  # an encoder reads the prompt, and caches nothing
        return 0
    return _cache_bytes(shape, recipe, recipe.seq_len, recipe.seq_len)


def kept_cache_bytes(shape: Shape, recipe: Recipe) -> float:
    """Return the cache at the last token, when each layer with a window has dropped what lies outside it."""
    tokens = cached_tokens(shape, recipe)
    return _cache_bytes(shape, recipe, tokens, min(tokens, shape.window or tokens))
