"""A size such as 7b as a Shape, with the dimensions that models of that size tend to have."""

import math
import re

from gputop.errors import GputopError
from gputop.estimate.models.shape import Shape

_SIZE = re.compile(r"(?:(\d{1,4})[x×])?(\d{1,6}(?:\.\d+)?)\s?([mbt])", re.IGNORECASE)
_UNITS = {"m": 1e6, "b": 1e9, "t": 1e12}
SMALLEST, LARGEST = 1e6, 1e14
# Parameters: layers, hidden, heads, key-value heads and vocabulary, of a well-known model of that size.
_TYPICAL = {
    15e6: (6, 288, 6, 6, 32000),
    125e6: (12, 768, 12, 12, 50257),
    350e6: (24, 1024, 16, 16, 50257),
    1.3e9: (24, 2048, 16, 16, 50257),
    3e9: (28, 3072, 24, 8, 128256),
    7e9: (32, 4096, 32, 32, 32000),
    8e9: (32, 4096, 32, 8, 128256),
    13e9: (40, 5120, 40, 40, 32000),
    14e9: (48, 5120, 40, 8, 152064),
    22e9: (56, 6144, 48, 8, 32768),
    32e9: (64, 5120, 40, 8, 152064),
    70e9: (80, 8192, 64, 8, 128256),
    175e9: (96, 12288, 96, 8, 128256),
    405e9: (126, 16384, 128, 8, 128256),
}
TIED_BELOW = 4e9
MIXTURE_KV_HEADS = 8
MLP_STEP = 64


def sized(text: str) -> Shape | None:
    """None if `text` is no size. In 8x7b, as in Mixtral's name, each expert would make a 7b model by itself."""
    if not (match := _SIZE.fullmatch(text.strip())):
        return None
    experts, wanted = max(int(match[1] or 1), 1), float(match[2]) * _UNITS[match[3].lower()]
    if not SMALLEST <= wanted <= LARGEST:
        raise GputopError("bad-model", f"{text} is no likely size of a model: give 1m to 100t parameters.")
    nearest = min(_TYPICAL, key=lambda size: abs(math.log(size / wanted)))
    layers, hidden, heads, kv_heads, vocabulary = _TYPICAL[nearest]
    if experts > 1 and heads % MIXTURE_KV_HEADS == 0:
        kv_heads = MIXTURE_KV_HEADS
    tied = wanted < TIED_BELOW
    vocabulary = min(vocabulary, int(wanted / 2 / hidden))
    body = wanted - vocabulary * hidden * (2 - tied)
    layers = max(round(layers * wanted / nearest), 1)
    shape = Shape(text, 0, layers, hidden, heads, kv_heads, hidden // heads, 1, vocabulary, tied=tied, assumed=True)
    mlp = max(round((body / layers - shape.attention_parameters) / (3 * hidden) / MLP_STEP), 1) * MLP_STEP
    shape = shape._replace(mlp=mlp, experts=experts, active_experts=min(experts, 2))
    return shape._replace(parameters=layers * shape.layer_parameters + vocabulary * hidden * (2 - tied))
