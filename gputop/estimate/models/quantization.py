"""Read from a config how the weights of a quantized checkpoint are stored."""

import re
from typing import Any

from gputop.estimate.memory.quantization import METHODS, Quantization, grouped_bytes

MXFP4_BYTES = 0.5 + 1 / 32  # a one-byte scale for 32 weights
NVFP4_BYTES = 0.5 + 1 / 16
DOUBLE_NF4_BYTES = 0.5 + 1 / 64 + 4 / 64 / 256  # the scales are quantized too
_GROUPED_METHODS = (None, "gptq", "awq", "auto-round", "compressed-tensors")
_EXCEPTION_KEYS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "ignored_layers", "dynamic")
# Most exceptions name the output, a norm, a router or a tower, which are counted in 16 bits anyway. These do not.
_LARGE_MODULE = re.compile(r"(\b([qkvo]|[a-z]v?_[ab]|gate|up|down)_proj|attn|mlp|experts?|layers\W+\d+)\W*$")
_TOWER = re.compile(r"vis(ion|ual)|audio")
LONGEST_NAME = 200  # characters of a module's name that are searched


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    settings = config.get("quantization_config")
    return settings if isinstance(settings, dict) else {}


def _grouped(settings: dict[str, Any]) -> Quantization | None:
    """Read GPTQ, AWQ and compressed-tensors, which each have their own names for the width and the group."""
    groups = settings.get("config_groups")
    if isinstance(groups, dict):
        schemes = [group.get("weights") for group in groups.values() if isinstance(group, dict)]
        if not schemes or not isinstance(schemes[0], dict) or any(scheme != schemes[0] for scheme in schemes):
            return None
        settings = schemes[0]
    bits = settings.get("bits") or settings.get("w_bit") or settings.get("num_bits")
    group_size = settings.get("group_size", settings.get("q_group_size", 128))
    if bits not in (2, 3, 4, 5, 6, 8):
        return None
    if settings.get("type") == "float":
        return METHODS["fp8"] if bits == 8 else Quantization("int4", NVFP4_BYTES, NVFP4_BYTES)
    weight_bytes = grouped_bytes(bits, group_size) if type(group_size) is int and group_size > 0 else bits / 8
    return Quantization("int4" if bits <= 4 else "int8", weight_bytes, weight_bytes)


def _exceptions(settings: dict[str, Any]) -> list[str]:
    """Return the names of the modules that are left unquantized."""
    lists = (settings.get(key) for key in _EXCEPTION_KEYS)
    return [str(name)[-LONGEST_NAME:] for each in lists if isinstance(each, list | dict) for name in each]


def _bitsandbytes(config: dict[str, Any], settings: dict[str, Any]) -> Quantization:
    found = METHODS["nf4" if settings.get("load_in_4bit") else "int8"]
    found = found._replace(covers_towers=not any(map(_TOWER.search, _exceptions(settings))))
    if found.precision == "nf4" and settings.get("bnb_4bit_use_double_quant"):
        found = found._replace(linear_bytes=DOUBLE_NF4_BYTES)
    # Before version 5, transformers gave each expert linear layers of its own. It still does for such a Llama 4.
    is_llama4 = str(config.get("model_type")).startswith("llama4")
    has_linear_experts = is_llama4 or str(config.get("transformers_version")).startswith("4.")
    return found._replace(expert_bytes=found.linear_bytes) if has_linear_experts else found


def stored_quantization(config: dict[str, Any]) -> Quantization | None:
    """Return how the weights are stored. Return None if they are not quantized, or by a method that is not known."""
    settings = _settings(config)
    method = settings.get("quant_method")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return _bitsandbytes(config, settings)
    if method == "mxfp4":
        return Quantization("int4", None, MXFP4_BYTES)
    if method in ("fp8", "fbgemm_fp8"):
        return METHODS["fp8"]
    return _grouped(settings) if method in _GROUPED_METHODS else None


def unknown_method(config: dict[str, Any]) -> str | None:
    """Return a sentence if the config names a method of quantization whose size is not known."""
    settings = _settings(config)
    has_other_experts = "fp4" in str(config.get("expert_dtype") or settings.get("expert_dtype"))
    if settings and (has_other_experts or not stored_quantization(config)):
        return (
            f"The checkpoint is quantized with {settings.get('quant_method')!s:.40}, in a form whose size is unknown."
        )
    return None


def large_exception(config: dict[str, Any]) -> str | None:
    """Return the name of a large module that the checkpoint leaves unquantized, if there is one."""
    settings = _settings(config)
    if settings.get("quant_method") == "mxfp4":  # it is for the experts alone in any case
        return None
    in_layers = (name for name in _exceptions(settings) if not _TOWER.search(name) and "mtp" not in name)
    return next(filter(_LARGE_MODULE.search, in_layers), None)
