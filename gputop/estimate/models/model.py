"""MODEL, in any of its forms."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from gputop.errors import GputopError
from gputop.estimate.models.config import shape_of, text_part
from gputop.estimate.models.families import FAMILIES
from gputop.estimate.models.files import read_json
from gputop.estimate.models.headers import parameters_in_headers
from gputop.estimate.models.hub import fetch
from gputop.estimate.models.keys import UnknownArchitectureError
from gputop.estimate.models.safetensors import read_tensors, shards_beside, shards_in
from gputop.estimate.models.shape import Shape
from gputop.estimate.models.sizes import sized
from gputop.estimate.models.tensors import count_parameters, shape_from

CONFIG, ADAPTER = "config.json", "adapter_config.json"
_FUNCTION = re.compile(r"(.+\.py):([^/\\]*)")
_PAGE = re.compile(r"(?:https?://)?(?:huggingface\.co|hf\.co)/([^/]+(?:/[^/?#]+)?).*")
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".pkl")
_FILE_SUFFIXES = (".json", ".safetensors", ".py", *_OTHER_WEIGHTS)
_OF_THE_CHECKPOINT = ("quantization_config", "transformers_version", "dtype", "torch_dtype")
_LARGE_TRAINED = re.compile("embed|lm_head|wte|expert")
SAME_MODEL = 0.05  # a config beside weights describes them if the two counts of parameters differ by less


class Adapter(NamedTuple):
    rank: int
    targets: tuple[str, ...]  # as PEFT names them
    also_trains: tuple[str, ...] = ()  # embeddings, the output or stacked experts, which it trains beside its targets


class Model(NamedTuple):
    name: str
    shape: Shape | None = None  # None where only a trace can tell: a function, or a config that is no transformer's
    config: dict[str, Any] | None = None  # Hugging Face's, as read
    function: str | None = None  # file.py:function
    notes: tuple[str, ...] = ()
    adapter: Adapter | None = None  # MODEL was a LoRA adapter, and the rest describes its base
    location: Path | str | None = None  # the folder or the Hub id that its config came from
    counted: int | None = None  # the true count of parameters, from the checkpoint's headers or from transformers

    @property
    def unknown(self) -> str | None:
        """Return why the formula cannot count this model, or None if it can."""
        if self.shape:
            return self.shape.unknown
        return f"The formula does not know the model type {(self.config or {}).get('model_type')!s:.40}."

    @property
    def parameters(self) -> int | None:
        return self.shape.parameters if self.shape and not self.unknown else self.counted

    @property
    def is_transformer_or_language_model(self) -> bool:
        return bool(self.shape or "vocab_size" in text_part(self.config or {}))


def open_model(text: str, may_be_adapter: bool = True) -> Model:
    if match := _FUNCTION.fullmatch(text):
        return _function(text, Path(match[1]).expanduser(), match[2])
    path = _located(text)
    if path is None and (shape := sized(text)):
        return Model(text, shape, notes=(f"The dimensions are typical of {text}. A config.json gives its own.",))
    # A config under another name, such as llama.json, need not belong to the weights beside it.
    location: Path | str | None = path.parent if path and path.name == CONFIG else None
    if path is None:
        location = text = page[1] if (page := _PAGE.fullmatch(text)) else text
        if not (path := fetch(text, CONFIG) or fetch(text, ADAPTER)):
            raise GputopError("unknown-model", f"{text} has no {CONFIG} on the Hub. Give a size such as 7b instead.")
    if path.suffix == ".safetensors":
        return _weights(text, shards_beside(path))
    content = read_json(path)
    if "weight_map" in content:
        return _weights(text, shards_in(content, path))
    if "base_model_name_or_path" in content and may_be_adapter:
        return _adapted(text, content)
    return described_by(content, text)._replace(location=location)


def described_by(config: dict[str, Any], name: str, counted: int | None = None) -> Model:
    """Return the model of a config. `counted` is the true count of its parameters, if there is one."""
    model_type = config.get("model_type")
    try:
        shape = shape_of(config, name, counted)
    except GputopError as error:
        # Only the keys of a known type can be wrong. Those of another type may just mean something else.
        if not isinstance(model_type, str) or (
            model_type in FAMILIES and not isinstance(error, UnknownArchitectureError)
        ):
            raise
        shape = None
    return Model(name, shape, config, counted=counted)


def _recounted(model: Model, config: dict[str, Any], counted: int) -> Model:
    found = described_by(config, model.name, counted)
    return model._replace(shape=found.shape, config=config, counted=counted)


def as_built(model: Model, config: dict[str, Any], parameters: int) -> Model:
    """Return the model with the config that transformers filled in, and the parameters of the class that it built."""
    as_stored = {key: value for key, value in (model.config or {}).items() if key in _OF_THE_CHECKPOINT}
    return _recounted(model, config | as_stored, parameters)


def with_headers(model: Model) -> Model:
    """Return the model with the count of parameters in its checkpoint's headers, if they can be read."""
    config = model.config
    if not (config and model.location) or model.counted:
        return model
    counted = parameters_in_headers(model.location, tied=config.get("tie_word_embeddings") is True)
    found = _recounted(model, config, counted) if counted else model
    note = "Its type is not known, but a Llama-like decoder with its dimensions has the parameters of its checkpoint."
    return found if found.unknown else found._replace(notes=(*found.notes, note))


def as_classifier(model: Model, labels: int) -> Model:
    """A config names the head that it was pretrained with, and fine-tuning often puts another in its place."""
    if not model.config:
        if not (shape := model.shape):
            raise GputopError("usage", f"--labels cannot change what {model.name} returns.")
        parameters = shape.body_parameters + shape.embedding_parameters + labels * shape.hidden
        return model._replace(shape=shape._replace(parameters=parameters, labels=labels, causal=False))
    names = model.config.get("architectures")
    family = re.split("For|LMHead|Model", str(names[0]))[0] if isinstance(names, list) and names else ""
    head = f"{family}For{'Sequence' if model.shape and not model.shape.patch else 'Image'}Classification"
    config = {key: value for key, value in model.config.items() if key not in ("id2label", "label2id")}
    changed = described_by(config | {"architectures": [head], "num_labels": labels}, model.name)
    return model._replace(shape=changed.shape, config=changed.config, location=None, counted=None)


def _located(text: str) -> Path | None:
    """The file to read; None if `text` names nothing on this machine, and need not."""
    try:
        path = Path(text).expanduser()
        exists, is_folder = bool(text) and path.exists(), bool(text) and path.is_dir()
    except (OSError, RuntimeError, ValueError) as error:
        raise GputopError("bad-model", f"{text:.200} cannot be opened: {getattr(error, 'strerror', error)}.") from None
    if is_folder:
        for pattern in (CONFIG, ADAPTER, "*.safetensors.index.json", "*.safetensors"):
            if found := sorted(path.glob(pattern)):
                return found[0]
        if sized(text):
            return None
        raise GputopError("bad-model", f"{text} holds no {CONFIG}, {ADAPTER} or safetensors file.")
    if not exists:
        if text.startswith((".", "/", "~")) or (path.suffix in _FILE_SUFFIXES and not _PAGE.fullmatch(text)):
            raise GputopError("unknown-model", f"There is no file or folder {text}.")
        return None
    if path.suffix == ".py":
        raise GputopError("usage", f"Name the function that returns the module, as in {text}:build.")
    if path.suffix in _OTHER_WEIGHTS:
        hint = f"Give the model's {CONFIG}, its Hugging Face id or a size such as 7b."
        raise GputopError("bad-model", f"Of weights, only safetensors files are read, and not {path.name}. {hint}")
    beside = path.with_name(ADAPTER)
    return beside if path.name == "adapter_model.safetensors" and beside.exists() else path


def _function(text: str, path: Path, name: str) -> Model:
    if not path.is_file():
        raise GputopError("unknown-model", f"There is no file {path}.")
    if not name.isidentifier():
        raise GputopError("usage", f"Name the function that returns the module, as in {path}:build.")
    return Model(text, function=f"{path}:{name}")


def _weights(name: str, shards: list[Path]) -> Model:
    tensors = read_tensors(shards)
    parameters, config = count_parameters(tensors), shards[0].with_name(CONFIG)
    if config.is_file():
        settings = read_json(config)
        model = described_by(settings, name)
        if model.unknown:
            return described_by(settings, name, count_parameters(tensors, settings.get("tie_word_embeddings") is True))
        if not model.shape or parameters is None:
            return model
        if abs(parameters - model.shape.parameters) < SAME_MODEL * parameters + model.shape.output_parameters:
            return model
    note = f"With no {CONFIG} of its own, the size of a head and the activation are assumed, and no dropout."
    shape = shape_from(tensors, name)
    return Model(name, shape, notes=() if shape.unknown else (note,), counted=parameters)


def _adapted(name: str, settings: dict[str, Any]) -> Model:
    base, rank, targets = (settings.get(key) for key in ("base_model_name_or_path", "r", "target_modules"))
    if not isinstance(base, str) or not base or _FUNCTION.fullmatch(base):  # a downloaded file never has code run
        raise GputopError("bad-model", f"{name} is an adapter that names no base model. Give the base as MODEL.")
    if type(rank) is not int or not 0 < rank < 2**20:
        raise GputopError("bad-model", f"{name} is no LoRA adapter: it has no rank. Give its base, {base}, as MODEL.")
    try:
        model = open_model(base, may_be_adapter=False)
    except GputopError as error:
        raise type(error)(error.code, f"{name} is an adapter for {base}. {error}") from None
    names = [targets] if isinstance(targets, str) else targets if isinstance(targets, list) else []
    others = (settings.get(key) for key in ("modules_to_save", "target_parameters"))
    trained = (str(each) for listed in others if isinstance(listed, list) for each in listed)
    adapter = Adapter(rank, tuple(map(str, names)), tuple(filter(_LARGE_TRAINED.search, trained)))
    return model._replace(notes=(f"{name} is a LoRA adapter of rank {rank} for {base}.", *model.notes), adapter=adapter)
