"""Open the MODEL argument: a Hub id, a folder, a config, a checkpoint, an adapter, a size or a function."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from gputop.errors import GputopError, usage_error
from gputop.estimate.models.config import architecture_of, shape_of, text_part
from gputop.estimate.models.families import FAMILIES
from gputop.estimate.models.files import read_json
from gputop.estimate.models.headers import parameters_in_headers
from gputop.estimate.models.hub import fetch
from gputop.estimate.models.keys import UnknownArchitectureError
from gputop.estimate.models.safetensors import read_tensors, shards_beside, shards_in
from gputop.estimate.models.shape import Shape
from gputop.estimate.models.sizes import shape_of_size
from gputop.estimate.models.tensors import count_parameters, shape_from_tensors

CONFIG, ADAPTER = "config.json", "adapter_config.json"
_FILE_AND_FUNCTION = re.compile(r"(?P<file>.+\.py):(?P<function>[^/\\]*)")
_HUB_URL = re.compile(r"(?:https?://)?(?:huggingface\.co|hf\.co)/(?P<id>[^/]+(?:/[^/?#]+)?).*")
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".pkl")
_FILE_SUFFIXES = (".json", ".safetensors", ".py", *_OTHER_WEIGHTS)
_CHECKPOINT_KEYS = ("quantization_config", "transformers_version", "dtype", "torch_dtype")
_LARGE_MODULE = re.compile("embed|lm_head|wte|expert")
COUNT_TOLERANCE = 0.05  # a config describes the checkpoint beside it if their parameters differ by a smaller share
LARGEST_RANK = 2**20  # of a LoRA adapter: beyond any real one


class Adapter(NamedTuple):
    """The settings of a LoRA adapter, from its adapter_config.json."""

    rank: int
    targets: tuple[str, ...]  # as PEFT names them
    also_trains: tuple[str, ...] = ()  # embeddings, the output or stacked experts, which it trains beside its targets


class Model(NamedTuple):
    """Everything that is known about the MODEL argument, once it has been opened."""

    name: str
    shape: Shape | None = None  # None where only a trace can tell: a function, or a config that is no transformer's
    config: dict[str, Any] | None = None  # Hugging Face's, as read
    function: str | None = None  # file.py:function
    notes: tuple[str, ...] = ()
    adapter: Adapter | None = None  # MODEL was a LoRA adapter, and the rest describes its base
    location: Path | str | None = None  # the folder or the Hub id that its config came from
    true_parameters: int | None = None  # as counted in the checkpoint's headers, or by transformers

    @property
    def unknown(self) -> str | None:
        """Return why gputop's memory formula cannot be used for this model's architecture, or None if it can."""
        if self.shape:
            return self.shape.unknown
        return f"The formula does not know the model type {(self.config or {}).get('model_type')!s:.40}."

    @property
    def parameters(self) -> int | None:
        """Return the count of parameters: from the dimensions if those are exact, else the true count if known."""
        return self.shape.parameters if self.shape and not self.unknown else self.true_parameters

    @property
    def is_transformer_or_language_model(self) -> bool:
        return bool(self.shape or "vocab_size" in text_part(self.config or {}))


def open_model(text: str, may_be_adapter: bool = True) -> Model:
    """Return the model that the MODEL argument names. A local file wins over a size, and a size over a Hub id."""
    if match := _FILE_AND_FUNCTION.fullmatch(text):
        return _function_model(text, Path(match["file"]).expanduser(), match["function"])
    if path := _local_file(text):
        # A config under another name, such as llama.json, need not belong to the weights beside it.
        return _model_in_file(text, path, path.parent if path.name == CONFIG else None, may_be_adapter)
    if shape := shape_of_size(text):
        return Model(text, shape, notes=(f"The dimensions are typical of {text}. For exact ones, give a config.json.",))
    url = _HUB_URL.fullmatch(text)
    model_id = url["id"] if url else text
    path = fetch(model_id, CONFIG) or fetch(model_id, ADAPTER)
    if path is None:
        raise GputopError("unknown-model", f"{model_id} has no {CONFIG} on the Hub. Give a size such as 7b instead.")
    return _model_in_file(model_id, path, model_id, may_be_adapter)


def _model_in_file(name: str, path: Path, location: Path | str | None, may_be_adapter: bool) -> Model:
    """Read a checkpoint, its index, an adapter's config or a model's config. `location` is where its weights are."""
    if path.suffix == ".safetensors":
        return _checkpoint_model(name, shards_beside(path))
    content = read_json(path)
    if "weight_map" in content:
        return _checkpoint_model(name, shards_in(content, path))
    if "base_model_name_or_path" in content and may_be_adapter:
        return _adapter_model(name, content)
    return model_from_config(content, name)._replace(location=location)


def model_from_config(config: dict[str, Any], name: str, true_parameters: int | None = None) -> Model:
    """Return the model that a Hugging Face config describes.

    Its `shape` is None if no dimensions can be read or guessed. An invalid config of a known type raises GputopError.
    """
    model_type = config.get("model_type")
    try:
        shape = shape_of(config, name, true_parameters)
    except GputopError as error:
        if not isinstance(model_type, str):
            raise
        # Only the keys of a known type can be wrong. Those of another type may just mean something else.
        if model_type in FAMILIES and not isinstance(error, UnknownArchitectureError):
            raise
        shape = None
    return Model(name, shape, config, true_parameters=true_parameters)


def _recounted(model: Model, config: dict[str, Any], true_parameters: int) -> Model:
    """Return the model with its dimensions read again from `config`, given its true count of parameters.

    The count can identify a model of an unknown type as a Llama-like decoder.
    """
    shape = model_from_config(config, model.name, true_parameters).shape
    return model._replace(shape=shape, config=config, true_parameters=true_parameters)


def recounted_as_built(model: Model, config: dict[str, Any], parameters: int) -> Model:
    """Return the model with its dimensions read again, after transformers has instantiated it.

    `config` is the config with transformers' defaults filled in, and `parameters` the count in the instantiated model.
    The keys that say how the checkpoint is stored are kept from the original config.
    """
    checkpoint_keys = {key: value for key, value in (model.config or {}).items() if key in _CHECKPOINT_KEYS}
    return _recounted(model, config | checkpoint_keys, parameters)


def recounted_from_headers(model: Model) -> Model:
    """Count the parameters of a model of an unknown type in its safetensors headers, if they can be read.

    If the count identifies it as a Llama-like decoder, the returned model has those dimensions and a note that says so.
    """
    config = model.config
    if not (config and model.location) or model.true_parameters:
        return model
    if parameters := parameters_in_headers(model.location, tied=config.get("tie_word_embeddings") is True):
        model = _recounted(model, config, parameters)
    if model.unknown:
        return model
    note = "Its type is unknown. It is counted as a Llama-like decoder, which matches its dimensions and parameters."
    return model._replace(notes=(*model.notes, note))


def as_classifier(model: Model, labels: int) -> Model:
    """Return the model with a classification head in place of the head that it was pretrained with."""
    if not model.config:
        if not (shape := model.shape):
            raise usage_error(f"--labels cannot change what {model.name} returns.")
        parameters = shape.body_parameters + shape.embedding_parameters + labels * shape.hidden
        return model._replace(shape=shape._replace(parameters=parameters, labels=labels, causal=False))
    class_prefix = re.split("For|LMHead|Model", architecture_of(model.config))[0]
    input_kind = "Sequence" if model.shape and not model.shape.patch else "Image"
    config = {key: value for key, value in model.config.items() if key not in ("id2label", "label2id")}
    config |= {"architectures": [f"{class_prefix}For{input_kind}Classification"], "num_labels": labels}
    shape = model_from_config(config, model.name).shape
    return model._replace(shape=shape, config=config, location=None, true_parameters=None)


def _local_file(text: str) -> Path | None:
    """Return the local file to read for MODEL, or None if `text` may be a size or a Hub id instead."""
    if not text:
        return None
    try:
        path = Path(text).expanduser()
        exists, is_folder = path.exists(), path.is_dir()
    except (OSError, RuntimeError, ValueError) as error:
        raise GputopError("bad-model", f"{text:.200} cannot be opened: {getattr(error, 'strerror', error)}.") from None
    if is_folder:
        return _file_in_folder(text, path)
    if exists:
        return _readable_file(text, path)
    has_file_suffix = path.suffix in _FILE_SUFFIXES and not _HUB_URL.fullmatch(text)
    if has_file_suffix or text.startswith((".", "/", "~")):
        raise GputopError("unknown-model", f"There is no file or folder {text}.")
    return None


def _file_in_folder(text: str, folder: Path) -> Path | None:
    """Return the file that best describes the model in a folder. `text` is the MODEL argument as it was typed.

    If the folder has no such file but `text` is also a size, such as 7b, return None so that it is read as a size.
    """
    for pattern in (CONFIG, ADAPTER, "*.safetensors.index.json", "*.safetensors"):
        if matches := sorted(folder.glob(pattern)):
            return matches[0]
    if shape_of_size(text):
        return None
    raise GputopError("bad-model", f"{text} holds no {CONFIG}, {ADAPTER} or safetensors file.")


def _readable_file(text: str, path: Path) -> Path:
    """Return the file, or for an adapter's weights its config. Raise GputopError for a format that is not read."""
    if path.suffix == ".py":
        raise usage_error(f"Name the function that returns the module, as in {text}:build.")
    if path.suffix in _OTHER_WEIGHTS:
        hint = f"Give the model's {CONFIG}, its Hugging Face id or a size such as 7b."
        raise GputopError("bad-model", f"{path.name} cannot be read: only safetensors weights can. {hint}")
    adapter_config = path.with_name(ADAPTER)
    return adapter_config if path.name == "adapter_model.safetensors" and adapter_config.exists() else path


def _function_model(text: str, path: Path, name: str) -> Model:
    """Return the model for file.py:function, after checking the file and the name. Nothing is imported here."""
    if not path.is_file():
        raise GputopError("unknown-model", f"There is no file {path}.")
    if not name.isidentifier():
        raise usage_error(f"Name the function that returns the module, as in {path}:build.")
    return Model(text, function=f"{path}:{name}")


def _checkpoint_model(name: str, shards: list[Path]) -> Model:
    """Describe a checkpoint by the config.json beside it, or else by the names and sizes of its tensors.

    The config is passed over only if it gives a count of parameters that the tensors contradict.
    """
    tensors, config_path = read_tensors(shards), shards[0].with_name(CONFIG)
    parameters = count_parameters(tensors)
    if config_path.is_file():
        config = read_json(config_path)
        model = model_from_config(config, name)
        if model.unknown:  # the true count of parameters may identify its architecture
            tied = config.get("tie_word_embeddings") is True
            return model_from_config(config, name, count_parameters(tensors, tied))
        if not model.shape or parameters is None:
            return model
        # The checkpoint may lack the output matrix, or hold a tied one twice.
        if abs(parameters - model.shape.parameters) < COUNT_TOLERANCE * parameters + model.shape.output_parameters:
            return model
    note = f"It has no {CONFIG}, so the size of a head and the activation are assumed, and dropout is taken to be off."
    shape = shape_from_tensors(tensors, name)
    return Model(name, shape, notes=() if shape.unknown else (note,), true_parameters=parameters)


def _adapter_model(name: str, settings: dict[str, Any]) -> Model:
    """Open the base model of a LoRA adapter, and attach the adapter's `settings`, which are its adapter_config.json."""
    base, rank = settings.get("base_model_name_or_path"), settings.get("r")
    # file.py:function is refused as a base, so that a downloaded file can never make gputop run code.
    if not isinstance(base, str) or not base or _FILE_AND_FUNCTION.fullmatch(base):
        raise GputopError("bad-model", f"{name} is an adapter that names no base model. Give the base as MODEL.")
    if type(rank) is not int or not 0 < rank < LARGEST_RANK:
        raise GputopError("bad-model", f"{name} is no LoRA adapter: it has no rank. Give its base, {base}, as MODEL.")
    try:
        model = open_model(base, may_be_adapter=False)
    except GputopError as error:
        raise type(error)(error.code, f"{name} is an adapter for {base}. {error}") from None
    targets = settings.get("target_modules")  # a list of names, or one pattern
    also_trained = _names_in(settings.get("modules_to_save")) + _names_in(settings.get("target_parameters"))
    large_trained = tuple(module for module in also_trained if _LARGE_MODULE.search(module))
    adapter = Adapter(rank, (targets,) if isinstance(targets, str) else _names_in(targets), large_trained)
    return model._replace(notes=(f"{name} is a LoRA adapter of rank {rank} for {base}.", *model.notes), adapter=adapter)


def _names_in(value: Any) -> tuple[str, ...]:
    """Return the items of a JSON list as strings, or nothing if the value is not a list."""
    return tuple(map(str, value)) if isinstance(value, list) else ()
