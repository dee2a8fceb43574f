"""Record what the installed transformers takes for each key that a config omits: python -m scripts.make_model_defaults

The formula reads a config without transformers, so it needs these defaults for every model type that it knows.
"""

import dataclasses
import importlib
import inspect
import json
import re
from typing import Any

import transformers

from gputop.estimate.models.families import AUDIO_TYPE, FAMILIES, WRAPPERS
from gputop.estimate.models.keys import DEFAULTS_FILE, HARMLESS, SPELLINGS

# These keys look harmless by their names, and the formula reads them all the same.
READ_ANYWAY = re.compile(r"^(attention_|mlp_|use_|enable_)?bias$|final_logit|ffn_dim_mult|^no_rope|embedding_type")


def _default(field: Any) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if field.default is dataclasses.MISSING else field.default


def _entry(model_type: str) -> dict[str, Any]:
    config_class = transformers.CONFIG_MAPPING[model_type]
    shared = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    aliases = dict(config_class.attribute_map)
    fields = (field for field in dataclasses.fields(config_class) if field.name not in shared)
    declared = {aliases.get(field.name, field.name): _default(field) for field in fields}
    # A config class computes these from its other keys, whatever the file says.
    derived = set(config_class().to_dict()) - set(declared) - set(transformers.PreTrainedConfig().to_dict())
    code = inspect.getsource(importlib.import_module(config_class.__module__.replace("configuration_", "modeling_")))
    is_decoder = model_type in FAMILIES and FAMILIES[model_type].causal
    if is_decoder and 'self.head_dim = getattr(config, "head_dim"' in code and "head_dim" not in aliases:
        declared.setdefault("head_dim", None)
    spelled = " ".join(SPELLINGS.values()).split()
    defaults = {
        key: value
        for key, value in declared.items()
        if key in spelled or READ_ANYWAY.search(key) or not HARMLESS.search(key)
    }
    return {
        "class_prefix": re.sub(r"(Text)?Config$", "", config_class.__name__),
        "defaults": defaults,
        "aliases": {alias: key for alias, key in aliases.items() if key in defaults},
        "derived": sorted(key for key in derived if not HARMLESS.search(key)),
    }


def main() -> None:
    towers = {wrapper.vision_type for wrapper in WRAPPERS.values()}
    types = sorted({*FAMILIES, *WRAPPERS, *towers, AUDIO_TYPE})
    lines = [f"{json.dumps(model_type)}: {json.dumps(_entry(model_type))}" for model_type in types]
    DEFAULTS_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    print(f"Wrote the defaults of {len(types)} model types from transformers {transformers.__version__}.")


if __name__ == "__main__":
    main()
