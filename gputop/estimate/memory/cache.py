"""Count the KV cache of a batch that is being generated, with the fixed-size states of recurrent layers."""

from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import FP32, matmul_element_bytes
from gputop.estimate.models.shape import Shape


def token_bytes(shape: Shape, recipe: Recipe, windowed: bool = False) -> float:
    """Return the bytes that one layer caches for one token, on one GPU. `windowed` layers have a sliding window."""
    if shape.latent:  # latent attention caches one compressed vector in place of keys and values
        return matmul_element_bytes(recipe) * shape.latent
    kv_heads, head_size = shape.kv_heads, shape.head_size
    if shape.full_attention_keys and not windowed:
        kv_heads, head_size = shape.full_attention_keys
    kv_heads_per_gpu = max(kv_heads / recipe.tensor, 1)
    return matmul_element_bytes(recipe) * (2 * kv_heads_per_gpu * head_size)  # a key and a value for each head


def _cache_bytes(shape: Shape, recipe: Recipe, tokens: int, tokens_in_window: int) -> float:
    """Return the bytes of a batch's KV cache on one GPU, with the fixed-size states of any recurrent layers.

    A full-attention layer holds `tokens` of each sequence, and a layer with a sliding window `tokens_in_window`.
    """
    if not shape.causal:
        return 0
    full_layers = shape.layers - shape.encoder_layers - shape.windowed_layers - shape.uncached_layers
    total = full_layers * tokens * token_bytes(shape, recipe)
    total += shape.windowed_layers * tokens_in_window * token_bytes(shape, recipe, windowed=True)
    if recurrent := shape.recurrent:
        state_bytes = FP32 * recurrent.state_elements + matmul_element_bytes(recipe) * recurrent.input_elements
        total += recurrent.layers * state_bytes / recipe.tensor
    return recipe.batch * total


def cached_tokens(shape: Shape, recipe: Recipe) -> int:
    """Return how many tokens of a sequence are cached once it is generated, including an encoder's tokens."""
    return (shape.encoder_tokens or recipe.seq_len) + recipe.new_tokens


def prompt_cache_bytes(shape: Shape, recipe: Recipe) -> float:
    """Return the bytes of the KV cache just after prefill.

    Layers with a sliding window hold the whole prompt too, as transformers trims them only afterwards.
    """
    if shape.encoder_layers:  # an encoder reads the prompt, and caches nothing
        return 0
    return _cache_bytes(shape, recipe, recipe.seq_len, recipe.seq_len)


def final_cache_bytes(shape: Shape, recipe: Recipe) -> float:
    """Return the bytes of the KV cache at the last generated token, when sliding windows have dropped old tokens."""
    tokens = cached_tokens(shape, recipe)
    return _cache_bytes(shape, recipe, tokens, min(tokens, shape.window or tokens))
