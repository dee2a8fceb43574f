"""Configs of the installed transformers, and the true count of parameters of the model that each describes."""

import dataclasses
import json
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

from gputop.pytorch.trace.pretrained import HEADS, decoded, untie_output

Config = dict[str, Any]
# The widths and counts that differ between the sizes of one model.
SIZE_KEYS = (
    *("hidden_size", "n_embd", "d_model", "intermediate_size", "moe_intermediate_size", "ffn_dim", "vocab_size"),
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_experts", "num_local_experts", "n_routed_experts"),
)
SIZE_FACTORS = (0.5, 1.5, 2)
# The defaults of these types describe no model that can be built and run, so their cases begin with these keys.
REQUIRED_KEYS: dict[str, Config] = {
    **{each: {"head_dim": 128} for each in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "dbrx": {"attn_config": {"rope_theta": 10000.0}},
    "deepseek_v2": {"num_experts_per_tok": 6, "moe_intermediate_size": 1408},
    "dots1": {"n_routed_experts": 64, "n_shared_experts": 1, "num_experts_per_tok": 4},
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "lfm2_moe": {"num_hidden_layers": 12, "layer_types": ["conv", "conv", "full_attention"] * 4},
    "nemotron": {"num_key_value_heads": 8},
    "reformer": {"is_decoder": True},
    # Whether this is tied shows only in the checkpoint, unless the config says.
    "mistral3": {"tie_word_embeddings": False},
}
RESIZE_ATTEMPTS = 5  # a config class refuses some combinations of sizes
SHALLOW_LAYERS = 12  # enough for every pattern of layers, and quick to build


class Case(NamedTuple):
    """A config to test, with the true count of parameters of the model that transformers builds from it."""

    label: str
    config: Config  # as config.json would hold it
    parameters: int


def usual_architecture(model_type: str) -> str | None:
    """Return the class that a checkpoint of this type usually names, or None for a type that is only a part."""
    for head in HEADS:
        if names := getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES").get(model_type):
            return str(names if isinstance(names, str) else names[0])
    return None


def count_parameters(config: Config) -> int | None:
    """Build the class that the config names, without memory for its weights. Return None if transformers refuses."""
    try:
        loaded = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(decoded(config))
        model_class = getattr(transformers, config["architectures"][0])
        if type(getattr(loaded, "text_config", None)) is model_class.config_class:
            loaded = loaded.text_config
        with torch.device("meta"):
            model = model_class._from_config(loaded)
        if config.get("tie_word_embeddings") is False and config["model_type"].endswith("t5"):
            untie_output(model)
        return sum(parameter.numel() for parameter in model.parameters())
    except Exception:
        return None


def written_in_full(config: Config) -> Config:
    """Return the config with every key that transformers fills in."""
    loaded = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(decoded(config))
    return dict(json.loads(loaded.to_json_string(use_diff=False)))


def _declared_keys(model_type: str) -> list[str]:
    """Return the keys that a type's config class declares, without those that every config has."""
    shared = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    return [
        field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[model_type]) if field.name not in shared
    ]


def _parts(full: Config) -> Config:
    """Return the parts of a config that joins several models, each with its type and no other key."""
    parts = {key: value for key, value in full.items() if isinstance(value, dict) and value.get("model_type")}
    return {key: {"model_type": value["model_type"]} for key, value in parts.items()}


def _other_sizes(full: Config, generator: random.Random) -> Config:
    """Return the size keys of a config's language model, each multiplied by a random one of SIZE_FACTORS."""
    if isinstance(text := full.get("text_config"), dict):
        return _parts(full) | {"text_config": {"model_type": text["model_type"]} | _other_sizes(text, generator)}
    return {key: int(full[key] * generator.choice(SIZE_FACTORS)) for key in SIZE_KEYS if type(full.get(key)) is int}


def sized_cases(model_type: str, architecture: str) -> Iterator[Case]:
    """Yield the default config, one with other sizes, and one with other sizes that omits every other key."""
    named: Config = {"model_type": model_type, "architectures": [architecture]} | REQUIRED_KEYS.get(model_type, {})
    try:
        default = written_in_full(named)
    except Exception:
        return
    if parameters := count_parameters(default):
        yield Case("default", default, parameters)
    generator = random.Random(model_type)
    for label in ("other sizes", "keys omitted"):
        for _ in range(RESIZE_ATTEMPTS):
            config = named | _other_sizes(default, generator)
            if parameters := count_parameters(config):
                yield Case(label, config if label == "keys omitted" else written_in_full(config), parameters)
                break


def _other_values(value: Any) -> list[Any]:
    """Return other values to try for a config key that has this value."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [2 * value or 2, None]
    return [True, 2, [1, 2]] if value is None else []


def _one_key_changed(full: Config) -> Iterator[tuple[str, Config]]:
    """Yield each change with its name. A change holds one key, inside the part of the config that it belongs to."""
    for key in dict.fromkeys((*_declared_keys(full["model_type"]), "head_dim")):
        value = full.get(key)
        if isinstance(value, dict) and value.get("model_type"):
            for name, change in _one_key_changed(value):
                yield f"{key}.{name}", {key: {"model_type": value["model_type"]} | change}
        elif not key.endswith(("_id", "_eps", "_range")):
            yield from (
                (f"{key}={other}", {key: other}) for other in ([96] if key == "head_dim" else _other_values(value))
            )


def one_key_cases(default: Config) -> Iterator[Case]:
    """Yield a config for each key of a model type, in which that key alone has another value."""
    base = {key: default[key] for key in ("model_type", "architectures")}
    base |= REQUIRED_KEYS.get(default["model_type"], {}) | _parts(default)
    if "num_hidden_layers" in default.get("text_config", default):
        base.get("text_config", base)["num_hidden_layers"] = SHALLOW_LAYERS
    for name, change in _one_key_changed(default):
        config = base | {key: base[key] | value if isinstance(value, dict) else value for key, value in change.items()}
        if parameters := count_parameters(config):
            yield Case(name, config, parameters)
