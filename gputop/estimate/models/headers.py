"""Count a model's parameters from the headers of its checkpoint, in a folder or on the Hugging Face Hub."""

from pathlib import Path

from gputop.errors import GputopError
from gputop.estimate.models.files import read_json
from gputop.estimate.models.hub import fetch_tensors
from gputop.estimate.models.safetensors import Tensor, read_tensors, shards_beside, shards_in
from gputop.estimate.models.tensors import count_parameters

INDEX = "model.safetensors.index.json"


def _tensors_in(folder: Path) -> dict[str, Tensor]:
    """Return no tensors if the folder has no whole checkpoint, as after a download of the config alone."""
    try:
        if (index := folder / INDEX).is_file():
            return read_tensors(shards_in(read_json(index), index))
        first = min(folder.glob("model*.safetensors"), default=None)
        return read_tensors(shards_beside(first)) if first else {}
    except GputopError:
        return {}


def parameters_in_headers(location: Path | str, tied: bool) -> int | None:
    """Return the count for a folder or a model id. Return None without a checkpoint, or if its weights are packed."""
    tensors = _tensors_in(location) if isinstance(location, Path) else fetch_tensors(location)
    return count_parameters(tensors, tied) or None
