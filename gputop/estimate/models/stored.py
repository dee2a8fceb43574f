"""Convert a model's dimensions between a `Shape` and the record that samples carry."""

import re
from typing import Any

from gputop.estimate.models.shape import Shape
from gputop.samples.model import ModelDimensions

_SHARED_FIELDS = [name for name in ModelDimensions._fields if name in Shape._fields]
_SIZES = ("parameters", "layers", "hidden", "heads", "kv_heads", "head_size", "mlp", "vocabulary")
MAX_LAYERS = 4096  # far beyond any real model. Some estimates take time for each layer


def _shared_fields(record: Shape | ModelDimensions) -> dict[str, Any]:
    return {name: getattr(record, name) for name in _SHARED_FIELDS}


def to_record(shape: Shape) -> ModelDimensions:
    """Return the record of a shape. It is incomplete if the shape has more to it, such as experts or an encoder."""
    fields = _shared_fields(shape)
    if shape.unknown:  # the dimensions are a guess
        return ModelDimensions()
    has_one_kind_of_keys = shape.full_attention_keys in (None, (shape.kv_heads, shape.head_size))
    is_complete = has_one_kind_of_keys and Shape(shape.name, **fields) == shape._replace(full_attention_keys=None)
    # The name of the activation is any text from the config, so only a plain word of it is kept.
    fields["activation"] = shape.activation if re.fullmatch(r"[a-z0-9_]{1,20}", shape.activation) else "silu"
    return ModelDimensions(is_complete, **fields)


def to_shape(name: str, record: ModelDimensions) -> Shape | None:
    """Return the shape that a record describes, or None if the record is incomplete or is no possible model."""
    fields = _shared_fields(record)
    is_possible = all((fields[size] or 0) > 0 for size in _SIZES) and record.layers <= MAX_LAYERS
    return Shape(name, **fields) if record.is_complete and is_possible else None
