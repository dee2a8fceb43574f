"""The training programs that gputop knows: how to recognise each, its own spellings, and its options' defaults.

Each row was checked against that program's source. docs/reference/settings.md names the versions.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gputop.samples.settings import Value
from gputop.settings.spellings import DTYPES, Spelling, ignored, spelled


class Since(NamedTuple):
    """A default that holds from some version of a package on. With an older or unknown version, it is unknown."""

    package: str
    version: tuple[int, ...]
    value: Value


class Program(NamedTuple):
    """One program, or a family of scripts that share a parser."""

    name: str | None = None
    # A pattern for `Command.title`, after any folders. It matches only its own scripts, whose defaults can be trusted.
    title: str = ""
    # Someone's own script speaks this dialect if its source has all the words of one of these groups.
    source_words: tuple[str, ...] = ()
    telltale_keys: str = ""  # a pattern for a key that gives the dialect away, when the source cannot be read
    spellings: Mapping[str, Spelling | None] = {}  # those that add to or replace the common ones
    options: Mapping[str, Value | Since | None] = {}  # the keys that it takes, each with its default or None
    flag_form: str = "--{key} {}"  # how a key is added on its command line
    switches_take_values: bool = False  # `--flag false` turns a switch off. Some, such as --tf32, need their `true`
    overrules: Mapping[str, str] = {}  # a key that is set makes these settings unknown, as it alters or needs them
    facts: Mapping[str, Value] = {}  # settings that always hold for its own scripts
    reads_configs: bool = True
    loads_weights_in_precision: bool = False  # it keeps no copy of the weights in fp32

    def is_used_in(self, words: Collection[str]) -> bool:
        """Return whether a script with these words in its source uses this program's parser."""
        return any(all(word in words for word in group.split()) for group in self.source_words)


_TRAINER_OPTIONS: dict[str, Value | Since | None] = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "dataloader_num_workers": 0,
    "bf16": False,
    "fp16": False,
    "tf32": None,
    "gradient_checkpointing": False,
    "optim": "adamw",  # adamw_torch or adamw_torch_fused, by PyTorch's version
}
_TRAINER_EXAMPLES = (
    "clm|mlm|plm|fim|glue|xnli|classification|ner|qa|seq2seq_qa|swag|summarization|translation|image_classification"
    "|audio_classification|speech_recognition_ctc|speech_recognition_seq2seq|semantic_segmentation|mae|mim|clip"
)
TRAINER = Program(
    "Trainer",
    title=rf"run_(?:{_TRAINER_EXAMPLES})\.py\b",
    source_words=("HfArgumentParser TrainingArguments", "HfArgumentParser Seq2SeqTrainingArguments"),
    telltale_keys="per_device_train_batch_size",
    spellings=spelled("weights_dtype", "dtype", *DTYPES) | spelled("seq_len", "block_size", "size"),
    options={**_TRAINER_OPTIONS, "do_train": False},
    switches_take_values=True,
    overrules={
        "auto_find_batch_size": "batch_size",
        "fsdp_config": "gradient_checkpointing",
        "accelerator_config": "accumulation_steps",
        "model_init_kwargs": "weights_dtype attention quantization",
    },
)
# A script that builds its TrainingArguments in code. `Script.trainer_arguments` has its options.
TRAINER_IN_CODE = Program(TRAINER.name, spellings=spelled("seq_len", "max_length", "size"), overrules=TRAINER.overrules)
_TRL_TRAINERS = "sft|dpo|grpo|kto|reward|rloo"
TRL = TRAINER._replace(
    name="TRL",
    title=rf"trl(?: |[/.]scripts[/.])(?:{_TRL_TRAINERS})\b",
    source_words=tuple(f"TrlParser {name}Config" for name in ("SFT", "DPO", "GRPO", "KTO", "Reward", "RLOO")),
    telltale_keys="use_peft",
    spellings={**TRAINER.spellings, **spelled("seq_len", "max_length", "size"), **ignored("do_train")},
    options={
        **_TRAINER_OPTIONS,
        "bf16": Since("trl", (0, 19), True),
        "gradient_checkpointing": Since("trl", (0, 22), True),
        "dtype": Since("trl", (0, 27), "float32"),
        "attn_implementation": None,
        "load_in_4bit": False,
        "use_peft": False,
        "lora_r": 16,
    },
    facts={"trains": True},
)
_TRL_SFT = TRL._replace(
    title=TRL.title.replace(_TRL_TRAINERS, "sft"),
    source_words=(),
    telltale_keys="",
    options={**TRL.options, "max_length": Since("trl", (0, 16), 1024)},
)
AXOLOTL = Program(
    "axolotl",
    title=r"axolotl(?: |[./]cli[./])train\b",
    spellings={
        **spelled("global_batch_size", "batch_size", "size"),
        **spelled("precision", "bf16", "bf16 switch", "auto bf16"),
        **spelled("adapter", "adapter", "adapter", "no adapter"),
        **spelled("trains_on_preferences", "rl", "objective"),
    },
    options={
        "micro_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "dataloader_num_workers": None,  # the number of GPUs, or 0 if another option of the loader is set
        "bf16": None,
        "tf32": None,
        "gradient_checkpointing": False,
        "flash_attention": None,  # newer versions prefer attn_implementation, but still take these two
        "sdp_attention": None,
        "load_in_4bit": False,
        "adapter": "null",
    },
    flag_form="--{key}={}",
    overrules={
        "auto_find_batch_size": "batch_size",
        "activation_offloading": "gradient_checkpointing",
        "gemma4_hybrid_attn_impl": "attention",
        "gptq": "quantization",
        "quantize_moe_experts": "quantization",
    },
    loads_weights_in_precision=True,
    facts={"trains": True},
)
LLAMA_FACTORY = TRAINER._replace(
    name="LLaMA-Factory",
    title=r"(?:llamafactory-cli|lmf|llamafactory\.cli) train\b|llamafactory/launcher\.py\b",
    source_words=("llamafactory run_exp",),
    telltale_keys="finetuning_type",
    spellings={
        # It checkpoints unless disable_gradient_checkpointing is set, even with `gradient_checkpointing: false`.
        **spelled("gradient_checkpointing", "gradient_checkpointing activation_checkpointing", "on switch"),
        **spelled("attention", "flash_attn", "LLaMA-Factory attention"),
        **spelled("quantization", "quantization_bit", "bits"),
        **spelled("adapter", "finetuning_type", "adapter"),
        **spelled("trains_on_preferences", "stage", "objective"),
    },
    options={
        **{key: default for key, default in _TRAINER_OPTIONS.items() if key != "gradient_checkpointing"},
        "bf16": None,  # without it, the weights keep the dtype of their checkpoint
        "disable_gradient_checkpointing": False,
        "flash_attn": None,
        "quantization_bit": "null",
        "finetuning_type": "lora",
        "lora_rank": 8,
        "cutoff_len": 2048,
        "do_train": False,
    },
    overrules={**TRAINER.overrules, "use_unsloth": "gradient_checkpointing attention"},
)
TORCHTUNE = Program(
    "torchtune",
    title=r"tune run\b|recipes/\w+_(?:single_device|distributed)\.py\b",
    spellings={
        **spelled("precision", "dtype", "short dtype"),
        **spelled("adapter", "adapter", "adapter"),
        **spelled("model", "checkpointer.checkpoint_dir", "name"),
        **spelled("optimizer", "optimizer._component_", "name"),
        **ignored("model optimizer"),
    },
    options=dict.fromkeys(("batch_size", "gradient_accumulation_steps", "enable_activation_checkpointing", "dtype")),
    flag_form="{key}={}",
    overrules={"enable_activation_offloading": "gradient_checkpointing"},
    facts={"batch_is_global": False},
    loads_weights_in_precision=True,
)
ULTRALYTICS = Program(
    "ultralytics",
    title=r"(?:yolo|ultralytics) (?:\S+ )?(?:mode=)?train\b",
    spellings={**spelled("precision", "amp", "fp16 switch", "short dtype"), **ignored("half optimizer")},
    options={"batch": 16, "workers": None, "amp": None},  # it turns off workers and AMP on devices that lack them
    flag_form="{key}={}",
    overrules={"resume": "batch_size"},
    facts={"trains": True, "batch_is_global": True},
)
MEGATRON = Program(
    "Megatron",
    title=r"pretrain_(?:gpt|bert|t5|mamba|hybrid|vlm)\.py\b",
    spellings={
        **spelled("precision", "fp8_format", "fp8 format"),
        **spelled("gradient_checkpointing", "recompute_activations", "on switch"),
        **spelled("gradient_checkpointing", "recompute_granularity", "recomputed"),
        **spelled("attention", "attention_backend", "Megatron attention"),
    },
    options={"num-workers": 2, "bf16": None},
    overrules={"yaml_cfg": "workers"},
    facts={"trains": True},
)
DIFFUSERS = Program(
    "diffusers",
    title=r"train_(?:text_to_image|dreambooth|controlnet|instruct_pix2pix)(?:_lora)?(?:_sdxl|_sd3|_flux)?\.py\b",
    spellings=spelled("lora_rank", "rank", "size"),
    options={
        "train_batch_size": None,  # it differs from script to script
        "gradient_accumulation_steps": 1,
        "dataloader_num_workers": 0,
        "mixed_precision": "null",  # accelerate decides
        "allow_tf32": False,
        "gradient_checkpointing": False,
    },
    facts={"trains": True, "batch_is_global": False},
)
KOHYA = Program(
    "kohya",
    title=r"(?:(?:\w+_)?train_network|sdxl_train|flux_train|sd3_train|train_db)\.py\b",
    spellings={
        **spelled("weights_dtype", "fp8_base", "fp8 switch"),
        **spelled("lora_rank", "network_dim", "size"),
    },
    options={
        "train_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "max_data_loader_n_workers": None,  # 8, or as many as there are cores
        "mixed_precision": "no",
        "gradient_checkpointing": False,
    },
    overrules={"dataset_config": "batch_size"},  # each data set in that file may have a batch size of its own
    facts={"trains": True, "batch_is_global": False},
)
NANOGPT = Program(
    "nanoGPT",
    title=r"train\.py config/\w+\.py\b",
    source_words=("configurator GPTConfig gradient_accumulation_steps",),
    spellings={**spelled("seq_len", "block_size", "size"), **ignored("model optimizer")},
    options=dict.fromkeys(("batch_size", "gradient_accumulation_steps", "dtype")),
    flag_form="--{key}={}",
    facts={"trains": True, "batch_is_global": False},
)
VERL = Program(
    "verl",
    title=r"verl\.trainer\.main_\w+",
    spellings={
        **spelled("global_batch_size", "data.train_batch_size", "size"),
        **spelled("batch_size", "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu", "size"),
        **spelled("gradient_checkpointing", "actor_rollout_ref.model.enable_gradient_checkpointing", "switch"),
        **spelled("model", "actor_rollout_ref.model.path", "name"),
    },
    flag_form="{key}={}",
    facts={"trains": True, "batch_is_global": False},
)
LIGHTNING_DEFAULTS = {"trainer.precision": "32-true", "trainer.accumulate_grad_batches": "1"}
LIGHTNING = Program(
    "Lightning CLI",
    source_words=("LightningCLI",),
    telltale_keys=r"--trainer\.(?:precision|max_epochs|max_steps|devices|accelerator|accumulate_grad_batches)=?",
    spellings=ignored("model optimizer"),  # these name a class
    options=dict.fromkeys(LIGHTNING_DEFAULTS),  # a script may give LightningCLI other defaults
    overrules={"trainer.plugins": "precision"},
)
HYDRA = Program(
    "Hydra",
    source_words=("hydra config_path", "hydra config_name"),
    telltale_keys=r"\+.*|\w+\.[\w.]+=|--config[-_]name",
    spellings=ignored("model optimizer optim"),  # these name a group of configs
    flag_form="{key}={}",
    overrules=LIGHTNING.overrules,
)
_TIMM = Program(
    "timm",
    source_words=("timm create_loader create_optimizer_v2",),
    spellings=spelled("optimizer", "opt", "name"),
)
_IMAGENET = Program(
    "PyTorch's ImageNet example",
    source_words=("ngpus_per_node multiprocessing_distributed ImageFolder",),
    overrules={"multiprocessing_distributed": "workers"},  # it divides them among the GPUs
    facts={"batch_is_global": True},
)
# These take some of Trainer's flags, but through a parser of their own.
_NO_TRAINER = Program(title=r"\w+_no_trainer\.py\b", spellings=spelled("seq_len", "block_size max_length", "size"))
# Their workers serve requests, and a config that they are given is that of the training run.
_NOT_TRAINING = Program(
    title=r"(?:uvicorn|gunicorn|(?:eval|infer|predict|test|serve|sample|generate)\w*\.py)\b",
    spellings=ignored("workers train_batch_size per_device_train_batch_size"),
    reads_configs=False,
)
UNKNOWN = Program()
# For these, a new key goes in the job's config file if it has one. Some take no flags beside the file.
CONFIGURED_BY_FILE = (TRAINER.name, TRL.name, AXOLOTL.name, LLAMA_FACTORY.name)
TRANSFORMERS_KEEPS_DTYPE = (5, 0)  # from this version on, a model loads in the dtype of its checkpoint, and not in fp32
TRL_RENAMED_DTYPE = (0, 23)  # before this version, its option `dtype` was `torch_dtype`

# The first that matches is taken, so a program comes before the one that it is built on.
PROGRAMS = (
    *(AXOLOTL, LLAMA_FACTORY, _TRL_SFT, TRL, TRAINER, TORCHTUNE, ULTRALYTICS, MEGATRON, DIFFUSERS, KOHYA, NANOGPT),
    *(VERL, LIGHTNING, HYDRA, _TIMM, _IMAGENET, _NO_TRAINER, _NOT_TRAINING),
)


def program_by_title(title: str) -> Program | None:
    """Return the program whose own script a command runs, or None."""
    titled = (program for program in PROGRAMS if program.title)
    return next((program for program in titled if re.match(rf"(?:\S*/)?(?:{program.title})", title)), None)


def program_by_source(words: Collection[str]) -> Program | None:
    """Return the program whose parser a script uses, going by the words in its source, or None."""
    return next((program for program in PROGRAMS if program.is_used_in(words)), None)


def program_by_keys(keys: Collection[str]) -> Program | None:
    """Return the program whose dialect has one of these keys, or None."""
    for program in PROGRAMS:
        if program.telltale_keys and any(re.fullmatch(program.telltale_keys, key) for key in keys):
            return program
    return None
