"""Read the keys of a Hugging Face config as transformers does, and notice the keys that were never read."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from gputop.errors import GputopError
from gputop.estimate.models.families import FAMILIES

DEFAULTS_FILE = Path(__file__).with_name("defaults.json")  # written by scripts/make_model_defaults.py
LARGEST_DIMENSION = 2**40  # of a dimension: beyond any model, and still safe to multiply
LARGEST_FACTOR = 1024  # of a multiplier such as mlp_ratio, for the same reasons
# The keys under which model types give one dimension. The first that has a value counts.
SPELLINGS = {
    "hidden": "n_embed hidden_size n_embd d_model dim",
    "layers": "num_hidden_layers n_layer n_layers num_layers decoder_layers depth",
    "heads": "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads",
    "kv_heads": "num_key_value_heads num_kv_heads n_head_kv multi_query_group_num n_kv_heads",
    "head_size": "head_dim d_kv kv_channels",
    "mlp": "block_ff_dim intermediate_size n_inner ffn_dim d_ff hidden_dim ffn_hidden_size decoder_ffn_dim",
    "vocabulary": "vocab_size padded_vocab_size",
    "context": "max_position_embeddings n_positions max_seq_len seq_length max_target_positions",
    "experts": "num_local_experts num_experts n_routed_experts",
    "active_experts": "num_experts_per_tok top_k_experts",
    "activation": "hidden_activation hidden_act activation_function activation",
    "dropout": "hidden_dropout_prob resid_pdrop hidden_dropout dropout dropout_rate resid_dropout residual_dropout",
    "attention_dropout": "attention_probs_dropout_prob attn_pdrop attention_dropout dropout_rate",
    "tied": "tie_embedding tie_word_embeddings",
}
# transformers reads these for a model of any type.
_KEYS_OF_EVERY_TYPE = (
    "architectures",
    "id2label",
    "num_labels",
    "tie_word_embeddings",
    "layer_types",
    "sliding_window",
)
# Keys that change neither the size of a matrix nor that of the cache: they scale, route, drop or label values.
HARMLESS = re.compile(
    r"token_(id|index)|_tokens|_eps|initializer|init_|rope(?!_head_dim)|rotary|drop|bias|norm|_act(ivation)?$|^use_cache"
    r"|scal|multiplier$|softcap|softmax|swiglu_[al]|clip|rout(er|ing)|jitter|topk_|^n_group$|^summary_|^mask_"
    r"|classifier|pooler|pretraining_tp|mtp|nextn|^original_|bidirectional|parallel_residual|alibi|^n_ctx$"
    r"|relative_attention_|^attn_(config|temp)|upcast|^apply_|slow_but|median_filter|ngram_size|^_out_|stage_names"
    r"|^attention_types$|window_size|^local_attention$|sparse_pred|deterministic|position_embedding_type|vocab_list"
    r"|dtype$|encoder_stride|pos_embds|reshape_hidden|use_mask_token"
)
# A key that a model type does not declare is ignored by transformers. If its name speaks of another structure, though,
# the config was written for other code, and the model is not what its type says.
_STRUCTURAL = re.compile(
    r"expert(?!s_per_tok|s_impl)|^moe_inter|mamba|ssm|^linear_|lora_rank|cross_att|^mm_|^(vision|visual|audio)"
    r"|per_layer|hybrid|index(er|_topk)|engram|kv_shar|^block_configs|^head_dim$"
)


class UnknownArchitectureError(GputopError):
    """The formula cannot count this model. The message says why, as a sentence."""

    def __init__(self, reason: str) -> None:
        super().__init__("unknown-architecture", reason)


@cache
def known_types() -> dict[str, dict[str, Any]]:
    """Return, for each model type, the prefix of its classes, its keys' defaults and aliases, and derived keys."""
    return dict(json.loads(DEFAULTS_FILE.read_bytes()))


class Keys:
    """Reads one config, or one part of it, with the defaults of its model type, and records which keys were read.

    For a known type, only the keys that transformers reads for that type are visible. After reading, `refuse_unread`
    makes sure that no key which could change the size of the model was overlooked.
    """

    def __init__(self, config: dict[str, Any], model_type: str, name: str) -> None:
        """Resolve the config's aliases, and fill in the defaults of `model_type`. An unknown type has neither.

        `name` is the name of the model, for error messages.
        """
        self.name, self.type = name, model_type
        type_info = known_types().get(model_type, {})
        aliases = type_info.get("aliases", {})
        self._defaults: dict[str, Any] = type_info.get("defaults", {})
        self._stated = {key: value for key, value in config.items() if key not in aliases}
        self._stated |= {aliases[key]: value for key, value in config.items() if key in aliases}
        legacy = FAMILIES[model_type].legacy_keys if model_type in FAMILIES else ()
        # Hide the keys that transformers would ignore for this type. For an unknown type, every key is readable.
        readable = (
            {*self._defaults, *_KEYS_OF_EVERY_TYPE, *legacy, "per_layer_config"} if type_info else set(self._stated)
        )
        self._values = {key: value for key, value in (self._defaults | self._stated).items() if key in readable}
        self._read: set[str] = set(type_info.get("derived", ()))  # keys that transformers computes from others

    def _key_with_value(self, dimension: str) -> str | None:
        """Return the first config key for a dimension that has a value, and mark all of its keys as read.

        Model types spell one dimension differently, as in hidden_size and d_model. `dimension` is a name in SPELLINGS,
        or else the keys themselves, joined by spaces.
        """
        present = [key for key in SPELLINGS.get(dimension, dimension).split() if key in self._values]
        self._read.update(present)
        return next((key for key in present if self._values[key] is not None), None)

    def get(self, dimension: str, default: Any = None) -> Any:
        """Return the value of a dimension, or `default` if it has none.

        `dimension` is a name in SPELLINGS, or config keys joined by spaces, of which the first with a value counts.
        """
        return self._values[key] if (key := self._key_with_value(dimension)) else default

    def size(self, dimension: str, default: int = 0) -> int:
        """Return a dimension that must be a whole number, or `default` if it is missing or 0."""
        value = self.get(dimension, 0)
        if type(value) not in (int, float) or not 0 <= value < LARGEST_DIMENSION or value != int(value):
            raise self.error(f"{self._key_with_value(dimension)} must be a whole number, not {value!r:.40}")
        return int(value) or default

    def factor(self, dimension: str, default: float) -> float:
        """Return a value that must be a small positive number, or `default` if it is missing."""
        value = self.get(dimension, default)
        if type(value) not in (int, float) or not 0 < value <= LARGEST_FACTOR:
            raise self.error(f"{self._key_with_value(dimension)} must be a positive number, not {value!r:.40}")
        return float(value)

    def items(self, dimension: str) -> list[Any] | None:
        """Return a value that must be a list, or None if it is missing."""
        value = self.get(dimension)
        if value is not None and not isinstance(value, list):
            raise self.error(f"{self._key_with_value(dimension)} must be a list, not {value!r:.40}")
        return value

    def skip(self, keys: str) -> None:
        """Mark these space-separated config keys as read, so that `refuse_unread` accepts them: they change no size."""
        self._read.update(keys.split())

    def error(self, problem: str) -> GputopError:
        """Return the error for an invalid config, with the name of the model."""
        return GputopError("bad-model", f"{self.name}: {problem}.")

    def refuse_unread(self) -> None:
        """Raise UnknownArchitectureError if a config key that was never read may change the size of the model.

        That is a key whose value is not its type's default, or a key without a default whose name suggests another
        architecture.
        """
        for key, value in self._stated.items():
            if key in self._read or HARMLESS.search(key):
                continue
            if key in self._defaults:
                is_unusual = value != self._defaults[key]
            else:
                is_unusual = bool(value and _STRUCTURAL.search(key))
            if is_unusual:
                raise UnknownArchitectureError(
                    f"The config sets {key:.60}, which may change the model's size, and the formula cannot read it."
                )
