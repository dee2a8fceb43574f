"""Turn a size such as 7b into a Shape, with the dimensions that models of that size tend to have."""

import math
import re

from gputop.errors import GputopError
from gputop.estimate.models.shape import Shape

_SIZE = re.compile(r"(?:(?P<experts>\d{1,4})[x×])?(?P<number>\d{1,6}(?:\.\d+)?)\s?(?P<unit>[mbt])", re.IGNORECASE)
_UNITS = {"m": 1e6, "b": 1e9, "t": 1e12}
SMALLEST, LARGEST = 1e6, 1e14
# By count of parameters: the layers, hidden width, heads, key-value heads and vocabulary of a well-known model.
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
TIED_BELOW = 4e9  # parameters: smaller models usually tie their output to their embedding
MIXTURE_KV_HEADS, MIXTURE_ACTIVE_EXPERTS = 8, 2  # as in Mixtral
MLP_STEP = 64  # the width of an MLP is a multiple of this


def shape_of_size(text: str) -> Shape | None:
    """Return a typical model of a size such as "7b", or None if `text` is not a size.

    In "8x7b", as in Mixtral's name, each of the 8 experts would make a 7b model by itself.
    """
    if not (match := _SIZE.fullmatch(text.strip())):
        return None
    parameters = float(match["number"]) * _UNITS[match["unit"].lower()]
    if not SMALLEST <= parameters <= LARGEST:
        raise GputopError("bad-model", f"{text} is not a likely size for a model: give 1m to 100t parameters.")
    return _typical_shape(text, parameters, experts=max(int(match["experts"] or 1), 1))


def _typical_shape(name: str, parameters: float, experts: int) -> Shape:
    """Return plausible dimensions for a model that has about `parameters` parameters when it has one expert.

    Start from the well-known model that is nearest in size, scale its number of layers, and give the MLP the width that
    takes up the remaining parameters.
    """
    nearest = min(_TYPICAL, key=lambda size: abs(math.log(size / parameters)))
    layers, hidden, heads, kv_heads, vocabulary = _TYPICAL[nearest]
    if experts > 1 and heads % MIXTURE_KV_HEADS == 0:
        kv_heads = MIXTURE_KV_HEADS
    layers = max(round(layers * parameters / nearest), 1)
    vocabulary = min(vocabulary, int(parameters / 2 / hidden))  # the embedding takes at most half of a tiny model
    tied = parameters < TIED_BELOW
    outside_layers = vocabulary * hidden * (1 if tied else 2)
    head_size = hidden // heads
    # The count of parameters, 0, and the MLP's width are placeholders until they are computed below.
    shape = Shape(name, 0, layers, hidden, heads, kv_heads, head_size, mlp=1, vocabulary=vocabulary, tied=tied)
    mlp_parameters = (parameters - outside_layers) / layers - shape.attention_parameters
    mlp = max(round(mlp_parameters / (shape.mlp_matrices * hidden) / MLP_STEP), 1) * MLP_STEP
    shape = shape._replace(mlp=mlp, experts=experts, active_experts=min(experts, MIXTURE_ACTIVE_EXPERTS))
    return shape._replace(parameters=layers * shape.layer_parameters + outside_layers, assumed=True)
