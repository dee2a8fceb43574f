"""Count a model's parameters from the headers of its checkpoint, in a folder or on the Hugging Face Hub."""

from pathlib import Path

from gputop.errors import GputopError
from gputop.estimate.models.files import read_json
from gputop.estimate.models.hub import fetch_tensors
from gputop.estimate.models.safetensors import Tensor, read_tensors, shards_beside, shards_in
from gputop.estimate.models.tensors import count_parameters

INDEX = "model.safetensors.index.json"


def _tensors_in(folder: Path) -> dict[str, Tensor]:
    """Return the tensors of the checkpoint in a folder, or none if it is missing or incomplete."""
    try:
        index = folder / INDEX
        if index.is_file():
            return read_tensors(shards_in(read_json(index), index))
        first_shard = min(folder.glob("model*.safetensors"), default=None)
        return read_tensors(shards_beside(first_shard)) if first_shard else {}
    except GputopError:
        return {}


def parameters_in_headers(location: Path | str, tied: bool) -> int | None:
    """Count the parameters of the checkpoint in a folder or on the Hub. `tied` says that its output is its embedding.

    Return None if there is no checkpoint, or if it packs several quantized weights into an element.
    """
    tensors = _tensors_in(location) if isinstance(location, Path) else fetch_tensors(location)
    return count_parameters(tensors, tied) or None
