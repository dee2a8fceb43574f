"""Find the config.json of a job's model, in a folder or in the job's own Hugging Face cache. Nothing is downloaded."""

import re
from collections.abc import Mapping

from gputop.collectors.jobs.files import read_start
from gputop.errors import GputopError
from gputop.estimate.models.config import shape_of
from gputop.estimate.models.files import parse_json_object
from gputop.estimate.models.stored import to_record
from gputop.samples.model import ModelDimensions

MAX_CONFIG_BYTES = 2**20  # a classifier's config lists its labels, and is still smaller
_HUB_ID = re.compile(r"[\w.-]+(?:/[\w.-]+)?")
_COMMIT = re.compile(rb"[0-9a-f]{40}")
# The environment variables that place the cache, each with the path below it. The first that is set decides.
_CACHE_FOLDERS = {
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "/hub",
    "XDG_CACHE_HOME": "/huggingface/hub",
    "HOME": "/.cache/huggingface/hub",
}


def read_model_config(pid: int, environment: Mapping[str, str], model: str) -> bytes | None:
    """Return the config.json of the model that the process `pid` names, or None if it is not found."""
    return read_start(pid, f"{model}/config.json", MAX_CONFIG_BYTES) or _read_from_cache(pid, environment, model)


def read_model_dimensions(pid: int, environment: Mapping[str, str], model: str) -> ModelDimensions | None:
    """Return the dimensions of the model that the process `pid` names, or None if no config of it is found."""
    data = read_model_config(pid, environment, model)
    if not data:
        return None
    try:
        return to_record(shape_of(parse_json_object(data, model), model))
    except GputopError:  # it is no transformer that gputop knows
        return ModelDimensions()


def _read_from_cache(pid: int, environment: Mapping[str, str], model: str) -> bytes | None:
    """Return the cached config.json of the main branch of a model on the Hugging Face Hub."""
    folders = (environment[name] + below for name, below in _CACHE_FOLDERS.items() if environment.get(name))
    cache = next(folders, None)
    if cache is None or not _HUB_ID.fullmatch(model):
        return None
    folder = f"{cache}/models--{model.replace('/', '--')}"
    commit = _COMMIT.match(read_start(pid, f"{folder}/refs/main", MAX_CONFIG_BYTES))
    return read_start(pid, f"{folder}/snapshots/{commit[0].decode()}/config.json", MAX_CONFIG_BYTES) if commit else None
