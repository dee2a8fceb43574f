"""The keys by which programs name each setting, and the words that they use for its values."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gputop.samples.settings import Value
from gputop.settings.entry import NULL, UNREADABLE, Entry

TRUE_WORDS = ("true", "yes", "on", "1", "t", "y")
FALSE_WORDS = ("false", "no", "off", "0", "f", "n")
MAX_NAME_CHARS = 200


def _switch(on: Value, off: Value | None = None) -> dict[str, Value | None]:
    """Return the vocabulary of a switch that means `on` when it is true, and `off` when it is false."""
    return {**dict.fromkeys(TRUE_WORDS, on), **dict.fromkeys(FALSE_WORDS, off)}


# What each word means. Of several words with one meaning, gputop writes the first. A meaning of None says nothing about
# the setting: `--bf16 false` leaves the precision to another option. Snapshots hold these names, so do not change them.
VOCABULARIES: dict[str, Mapping[str, Value | None]] = {
    "switch": _switch(True, False),
    "negated switch": _switch(False, True),
    "on switch": _switch(True),
    **{f"{on} switch": _switch(on) for on in ("bf16", "fp16", "fp8", "4bit", "8bit", "lora", "fsdp")},
    **{f"{on} switch": _switch(on) for on in ("eager", "sdpa", "flash", "xformers", "flex", "adamw_8bit")},
    "short dtype": {name: name for name in ("fp32", "tf32", "fp16", "bf16", "fp8")},
    "torch dtype": {"float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float8": "fp8"},
    "mixed precision": {"no": "fp32", "false": "fp32", "fp16": "fp16", "bf16": "bf16", "fp8": "fp8"},
    "Lightning precision": {
        **dict.fromkeys(("32-true", "32"), "fp32"),
        **dict.fromkeys(("16-mixed", "16-true", "16"), "fp16"),
        **dict.fromkeys(("bf16-mixed", "bf16-true", "bf16"), "bf16"),
        "transformer-engine": "fp8",
    },
    "Lightning default": {NULL: "fp32"},
    # `accelerate launch` says "no" unless told otherwise, and the script may still ask for mixed precision itself.
    "launcher precision": {"no": None, "false": None, "fp16": "fp16", "bf16": "bf16", "fp8": "fp8"},
    "auto bf16": {"auto": "bf16"},  # axolotl takes it on any GPU on which PyTorch supports it
    "auto": {"auto": None},
    "fp8 format": {"hybrid": "fp8", "e4m3": "fp8"},
    "offloaded": {"offload": True, "offload_disk": True, "unsloth": True},
    "recomputed": {"full": True, "selective": True},
    "Transformers attention": {
        **{"eager": "eager", "sdpa": "sdpa", "flex_attention": "flex", "xformers": "xformers"},
        **dict.fromkeys(("flash_attention_2", "flash_attention_3", "flash_attention_4"), "flash"),
        **dict.fromkeys(("kernels-community/flash-attn2", "kernels-community/flash-attn3"), "flash"),
    },
    "LLaMA-Factory attention": {"disabled": "eager", "sdpa": "sdpa", "fa2": "flash", "fa3": "flash", "auto": None},
    "Megatron attention": {"unfused": "eager", "flash": "flash", "fused": "fused", "auto": None},
    "bits": {"4": "4bit", "8": "8bit", NULL: "none"},
    "adapter": {"lora": "lora", "qlora": "qlora", "full": "full"},
    "objective": {
        **dict.fromkeys(("dpo", "ipo", "simpo", "orpo", "kto", "grpo", "gdpo", "ppo", "rm"), True),
        **dict.fromkeys(("sft", "pt"), False),
    },
    "no adapter": {NULL: "full"},
    "ZeRO stage": {"1": "zero1", "2": "zero2", "3": "zero3", "0": None},
    "FSDP strategy": dict.fromkeys(("full_shard", "shard_grad_op", "hybrid_shard", "fsdp"), "fsdp"),
    "FSDP version": {"1": "fsdp", "2": "fsdp"},
    "Lightning strategy": {"fsdp": "fsdp", **{f"deepspeed_stage_{stage}": f"zero{stage}" for stage in (1, 2, 3)}},
}


class Spelling(NamedTuple):
    """What a key sets, and the values that it takes."""

    setting: str
    vocabularies: tuple[str, ...]  # names in VOCABULARIES, or "count" (from 0), "size" (from 1) or "name"

    @property
    def is_switch(self) -> bool:
        return self.vocabularies[0].endswith("switch")


def spelled(setting: str, keys: str, *vocabularies: str) -> dict[str, Spelling]:
    """Return rows for a table of spellings. `keys` are separated by spaces."""
    return dict.fromkeys(keys.split(), Spelling(setting, vocabularies))


def ignored(keys: str) -> dict[str, Spelling | None]:
    """Return rows for keys that mean something else in one program than in most."""
    return dict.fromkeys(keys.split())


DTYPES = ("torch dtype", "short dtype", "auto")
_BATCH_PER_DEVICE = """per_device_train_batch_size per_gpu_train_batch_size per_device_batch_size per_gpu_batch_size
    micro_batch_size local_batch_size device_batch_size batch_size_per_gpu train_micro_batch_size_per_gpu"""
_ACCUMULATION = """gradient_accumulation_steps gradient_accumulation grad_accumulation_steps grad_accumulation
    gradient_accum_steps grad_accum_steps grad_accum grad_acc_steps grad_acc accumulation_steps accum_steps
    accumulate_grad_batches"""
_WORKERS = "dataloader_num_workers dataloader_workers num_workers n_workers workers max_data_loader_n_workers"
_CHECKPOINTING = """gradient_checkpointing activation_checkpointing grad_checkpointing use_gradient_checkpointing
    enable_gradient_checkpointing enable_activation_checkpointing"""
_LENGTH = "max_seq_length max_seq_len seq_length seq_len sequence_length sequence_len cutoff_len model_max_length bptt"
_MODEL = "model_name_or_path pretrained_model_name_or_path _name_or_path base_model model_name model_id model arch"

BATCH_PER_DEVICE_KEYS = frozenset(_BATCH_PER_DEVICE.split())
SPELLINGS: dict[str, Spelling] = {
    **spelled("batch_size", f"batch_size batchsize batch bs train_batch_size {_BATCH_PER_DEVICE}", "size"),
    **spelled("global_batch_size", "global_batch_size", "size"),
    **spelled("accumulation_steps", _ACCUMULATION, "size"),
    **spelled("workers", _WORKERS, "count"),
    **spelled("precision", "precision", "short dtype", "Lightning precision", "torch dtype"),
    **spelled("precision", "trainer.precision", "Lightning precision", "Lightning default", *DTYPES),
    **spelled("precision", "mixed_precision", "mixed precision"),
    **spelled("precision", "dtype", *DTYPES),
    **spelled("precision", "bf16 use_bf16 pure_bf16 bfloat16", "bf16 switch"),
    **spelled("precision", "fp16 use_fp16 float16 half", "fp16 switch"),
    **spelled("precision", "fp8 use_fp8", "fp8 switch"),
    **spelled("amp", "amp use_amp", "switch"),
    **spelled("amp_dtype", "amp_dtype", *DTYPES),
    **spelled("weights_dtype", "torch_dtype model_dtype model.dtype", *DTYPES),
    **spelled("tf32", "tf32 use_tf32 allow_tf32", "switch"),
    **spelled("gradient_checkpointing", _CHECKPOINTING, "switch", "offloaded"),
    **spelled("gradient_checkpointing", "disable_gradient_checkpointing", "negated switch"),
    **spelled("gradient_checkpointing", "fsdp_config.activation_checkpointing", "on switch"),
    **spelled("gradient_checkpointing", "fsdp_config.fsdp_activation_checkpointing", "on switch"),
    **spelled("attention", "attn_implementation", "Transformers attention"),
    **spelled("attention", "flash_attention use_flash_attn use_flash_attention use_flash_attention_2", "flash switch"),
    **spelled("attention", "sdp_attention sdpa", "sdpa switch"),
    **spelled("attention", "eager_attention", "eager switch"),
    **spelled("attention", "flex_attention", "flex switch"),
    **spelled("attention", "xformers xformers_attention enable_xformers_memory_efficient_attention", "xformers switch"),
    **spelled("quantization", "load_in_4bit", "4bit switch"),
    **spelled("quantization", "load_in_8bit", "8bit switch"),
    **spelled("adapter", "use_peft use_lora", "lora switch"),
    **spelled("lora_rank", "lora_r lora_rank", "size"),
    **spelled("seq_len", _LENGTH, "size"),
    **spelled("model", _MODEL, "name"),
    **spelled("optimizer", "optim optimizer optimizer_type", "name"),
    **spelled("optimizer", "use_8bit_adam", "adamw_8bit switch"),
    **spelled("sharding", "fsdp", "FSDP strategy", "fsdp switch"),
    **spelled("sharding", "fsdp_version fsdp_config.fsdp_version", "FSDP version"),
    **spelled("sharding", "trainer.strategy", "Lightning strategy"),
    **spelled("trains", "do_train", "switch"),
}
# The short flags of timm, torchvision and PyTorch's ImageNet example, which many scripts have copied.
SHORT_FLAGS = {"b": "batch_size", "j": "workers", "a": "arch"}

# A nested key counts only if its parents are made of these words, so `eval.batch_size` and `teacher.dtype` do not.
_DATA_WORDS = frozenset({"data", "datamodule", "dataset", "dataloader", "loader", "ds", "tokenizer"})
_SECTIONS = """train training trainer fit model module network optim optimizer optimization solver run experiment exp
    args arguments init kwargs config cfg params hparams hyperparameters general common additional"""
_SECTION_WORDS = _DATA_WORDS | frozenset(_SECTIONS.split())
_DATA_SETTINGS = ("batch_size", "global_batch_size", "accumulation_steps", "workers", "seq_len")


def spelling_of(key: str, spellings: Mapping[str, Spelling | None] = SPELLINGS) -> Spelling | None:
    """Return what a key such as "data.batch_size" sets, or None if it is none of the settings that gputop reads."""
    if key in spellings:
        return spellings[key]
    parents, _, leaf = key.rpartition(".")
    spelling = spellings.get(leaf)
    if spelling is None:
        return None
    words = set(re.split("[._]", parents))
    describes_the_data = words & _DATA_WORDS and spelling.setting not in _DATA_SETTINGS  # as `data.dtype` does
    return spelling if words <= _SECTION_WORDS and not describes_the_data else None


def meaning_of(entry: Entry, spelling: Spelling) -> tuple[Value | None, str]:
    """Return the value that an entry gives its setting, and the name of the vocabulary in which to write another.

    The value is None if the entry says nothing, and UNREADABLE if it says something that gputop does not understand.
    """
    word, first = entry.word, spelling.vocabularies[0]
    if word is None:
        return None, first
    first_word = word.partition(" ")[0]  # of a list, such as "full_shard auto_wrap"
    for name in spelling.vocabularies:
        vocabulary = VOCABULARIES.get(name, {})
        if first_word in vocabulary:
            has_other_values = len(set(vocabulary.values())) > 1
            return vocabulary[first_word], name if has_other_values else first
    if word == NULL:
        return None, first
    number = re.fullmatch(r"([0-9]{1,9})(?:\.0)?", word)
    if number and (first == "count" or (first == "size" and int(number[1]) > 0)):
        return int(number[1]), first
    if first == "name" and re.fullmatch(rf"[\w./~][\w./~@+=-]{{0,{MAX_NAME_CHARS}}}", word) and word not in TRUE_WORDS:
        return entry.text, first
    return UNREADABLE, first
