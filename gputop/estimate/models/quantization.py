"""Read from a config how the weights of a quantized checkpoint are stored."""

import re
from typing import Any

from gputop.estimate.memory.quantization import METHODS, Quantization, grouped_bytes

MXFP4_BYTES = 0.5 + 1 / 32  # a one-byte scale for 32 weights
NVFP4_BYTES = 0.5 + 1 / 16
DOUBLE_NF4_BYTES = 0.5 + 1 / 64 + 4 / 64 / 256  # the scales are quantized too
_GROUPED_METHODS = (None, "gptq", "awq", "auto-round", "compressed-tensors")
_UNQUANTIZED_MODULE_KEYS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "ignored_layers", "dynamic")
# Most unquantized modules are the output, a norm, a router or a tower, which are counted in 16 bits anyway.
# This matches the others.
_LARGE_MODULE = re.compile(r"(\b([qkvo]|[a-z]v?_[ab]|gate|up|down)_proj|attn|mlp|experts?|layers\W+\d+)\W*$")
_TOWER = re.compile(r"vis(ion|ual)|audio")
LONGEST_NAME = 200  # characters of a module's name that are searched


def _quantization_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config's quantization_config, or an empty one if it is missing or invalid."""
    settings = config.get("quantization_config")
    return settings if isinstance(settings, dict) else {}


def _common_weight_scheme(groups: dict[str, Any]) -> dict[str, Any]:
    """Return the `weights` settings that all `config_groups` of compressed-tensors share, or {} if they differ."""
    schemes = [group.get("weights") for group in groups.values() if isinstance(group, dict)]
    if schemes and isinstance(schemes[0], dict) and all(scheme == schemes[0] for scheme in schemes):
        return schemes[0]
    return {}


def _grouped_quantization(settings: dict[str, Any]) -> Quantization | None:
    """Read the settings of GPTQ, AWQ or compressed-tensors, which give each group of weights a scale.

    Return None if the number of bits is unknown, or differs from one module to another.
    """
    if isinstance(groups := settings.get("config_groups"), dict):
        settings = _common_weight_scheme(groups)
    bits = settings.get("bits") or settings.get("w_bit") or settings.get("num_bits")
    group_size = settings.get("group_size", settings.get("q_group_size", 128))
    if bits not in (2, 3, 4, 5, 6, 8):
        return None
    if settings.get("type") == "float":
        return METHODS["fp8"] if bits == 8 else Quantization("int4", NVFP4_BYTES, NVFP4_BYTES)
    weight_bytes = grouped_bytes(bits, group_size) if type(group_size) is int and group_size > 0 else bits / 8
    return Quantization("int4" if bits <= 4 else "int8", weight_bytes, weight_bytes)


def _unquantized_modules(settings: dict[str, Any]) -> list[str]:
    """Return the names of the modules that are left unquantized."""
    lists = (settings.get(key) for key in _UNQUANTIZED_MODULE_KEYS)
    return [str(name)[-LONGEST_NAME:] for names in lists if isinstance(names, list | dict) for name in names]


def _bitsandbytes_quantization(config: dict[str, Any], settings: dict[str, Any]) -> Quantization:
    """Read the settings of a checkpoint that bitsandbytes quantized to 4 or 8 bits."""
    method = METHODS["nf4" if settings.get("load_in_4bit") else "int8"]
    method = method._replace(covers_towers=not any(map(_TOWER.search, _unquantized_modules(settings))))
    if method.precision == "nf4" and settings.get("bnb_4bit_use_double_quant"):
        method = method._replace(linear_bytes=DOUBLE_NF4_BYTES)
    # Before version 5, transformers gave each expert linear layers of its own. It still does for such a Llama 4.
    is_llama4 = str(config.get("model_type")).startswith("llama4")
    has_linear_experts = is_llama4 or str(config.get("transformers_version")).startswith("4.")
    return method._replace(expert_bytes=method.linear_bytes) if has_linear_experts else method


def stored_quantization(config: dict[str, Any]) -> Quantization | None:
    """Return how the weights are stored. Return None if they are not quantized, or by a method that is not known."""
    settings = _quantization_config(config)
    method = settings.get("quant_method")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return _bitsandbytes_quantization(config, settings)
    if method == "mxfp4":
        return Quantization("int4", None, MXFP4_BYTES)
    if method in ("fp8", "fbgemm_fp8"):
        return METHODS["fp8"]
    return _grouped_quantization(settings) if method in _GROUPED_METHODS else None


def unknown_method_reason(config: dict[str, Any]) -> str | None:
    """Return a sentence if the config names a method of quantization whose size is not known."""
    settings = _quantization_config(config)
    has_fp4_experts = "fp4" in str(config.get("expert_dtype") or settings.get("expert_dtype"))
    if settings and (has_fp4_experts or not stored_quantization(config)):
        return (
            f"The checkpoint is quantized with {settings.get('quant_method')!s:.40}, in a form whose size is unknown."
        )
    return None


def large_unquantized_module(config: dict[str, Any]) -> str | None:
    """Return the name of an attention or MLP module that a quantized checkpoint leaves unquantized, or None.

    Image and audio encoders are ignored, and so are multi-token prediction ("mtp") layers, which transformers does not
    load.
    """
    settings = _quantization_config(config)
    if settings.get("quant_method") == "mxfp4":  # it only ever quantizes the experts, which the estimate allows for
        return None
    in_layers = (name for name in _unquantized_modules(settings) if not _TOWER.search(name) and "mtp" not in name)
    return next(filter(_LARGE_MODULE.search, in_layers), None)
