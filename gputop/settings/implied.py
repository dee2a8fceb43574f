"""Add the settings that follow from others, and mark as unknown those that something contradicts."""

import re

from gputop.samples.settings import COMMAND_LINE, Setting, Value
from gputop.settings import programs
from gputop.settings.config_files import read_config
from gputop.settings.entry import UNREADABLE, Entry
from gputop.settings.readings import Readings
from gputop.settings.sources import Sources
from gputop.settings.spellings import BATCH_PER_DEVICE_KEYS, VOCABULARIES

_TRAINING_ONLY = ("batch_size", "accumulation_steps", "gradient_checkpointing", "optimizer")
_ENABLE_CHECKPOINTING = ("gradient_checkpointing_enable", "prepare_model_for_kbit_training", "unsloth")
_QUANTIZED_NAME = r"(?i)[48]-?bit|gptq|awq|gguf|fp[48]|int[48]|gpt-oss"


class Draft(dict[str, Setting]):
    """A job's settings by name, while they are worked out. One that must stay unknown has the value UNREADABLE."""

    def value(self, name: str) -> Value | None:
        return self[name].value if name in self else None

    def put(self, name: str, value: Value, source: str) -> None:
        self[name] = Setting(name, value, source)

    def put_if_absent(self, name: str, value: Value, source: str) -> None:
        self.setdefault(name, Setting(name, value, source))

    def make_unknown(self, *names: str) -> None:
        for name in names:
            self.put(name, UNREADABLE, "")

    def is_default(self, name: str) -> bool:
        return name in self and self[name].source.startswith("default")


def complete(settings: Draft, sources: Sources, readings: Readings) -> None:
    """Change `settings`, which the job's options give one by one, into what they mean together."""
    _apply_model_config(settings, sources, readings)
    _apply_precision(settings, sources)
    _apply_adapter(settings)
    _apply_program(settings, sources)
    _apply_batch(settings, readings)
    _doubt_what_code_may_turn_on(settings, sources, readings)


def _apply_model_config(settings: Draft, sources: Sources, readings: Readings) -> None:
    """Take from a Hugging Face model's checkpoint its dtype, if it is loaded in that, and whether it is quantized."""
    model = settings.value("model")
    if not isinstance(model, str):
        return
    text = sources.invocation.read_model_config(model)
    config = {entry.key: entry for entry in read_config("config.json", text) or ()} if text else {}
    if "quantization_config" in config or re.search(_QUANTIZED_NAME, model):  # no option undoes that
        settings.make_unknown("quantization")
    dtype = _stored_dtype(config) if config else UNREADABLE
    is_trainer = sources.is_own_script and sources.program.name in (programs.TRAINER.name, programs.TRL.name)
    version = sources.invocation.versions.get("transformers", ())
    is_auto_by_default = is_trainer and version >= programs.TRANSFORMERS_KEEPS_DTYPE
    if is_auto_by_default or any(reading.entry.word == "auto" for reading in readings["weights_dtype"]):
        settings.put_if_absent("weights_dtype", dtype, "the model's config.json")
    elif is_trainer and not version and dtype in ("bf16", "fp16"):
        settings.put_if_absent("weights_dtype", UNREADABLE, "")


def _stored_dtype(config: dict[str, Entry]) -> Value:
    """Return the dtype that a model's config.json names. One that names none is older than 16-bit checkpoints."""
    entry = config.get("dtype") or config.get("torch_dtype")
    if entry is None or not entry.is_set:
        return "fp32"
    return VOCABULARIES["torch dtype"].get(entry.word or "") or UNREADABLE


def _apply_precision(settings: Draft, sources: Sources) -> None:
    """Make the precision the one in which the job computes, given its AMP switch, its weights' dtype and TF32."""
    amp, amp_dtype = settings.pop("amp", None), settings.pop("amp_dtype", None)
    weights = settings.get("weights_dtype")
    if settings.value("precision") in (None, "fp32"):
        if amp and amp.value is not False:
            may_choose_bf16 = amp.value == UNREADABLE or (sources.script and "bfloat16" in sources.script.words)
            default = UNREADABLE if may_choose_bf16 else "fp16"  # that of autocast
            settings.put("precision", amp_dtype.value if amp_dtype else default, amp.source)
        elif weights and weights.value in ("bf16", "fp16", UNREADABLE):
            settings.put("precision", weights.value, weights.source)
        elif amp:
            settings.put_if_absent("precision", "fp32", amp.source)
    if sources.program.loads_weights_in_precision and settings.value("precision") in ("bf16", "fp16", "fp32"):
        settings.put_if_absent("weights_dtype", settings["precision"].value, settings["precision"].source)
    if settings.value("precision") == "fp32" and settings.value("tf32") is True:
        settings.put("precision", "tf32", settings["tf32"].source)


def _apply_adapter(settings: Draft) -> None:
    """Make the adapter, its rank and the quantization agree: QLoRA is LoRA on 4-bit weights."""
    adapter = settings.value("adapter")
    if adapter == "lora" and settings.value("quantization") == "4bit":
        settings.put("adapter", "qlora", settings["adapter"].source)
    elif adapter == "qlora":
        settings.put_if_absent("quantization", "4bit", settings["adapter"].source)
    if adapter == "full" or (adapter is None and settings.is_default("lora_rank")):
        settings.make_unknown("lora_rank")


def _apply_program(settings: Draft, sources: Sources) -> None:
    """Add what always holds for the job's program, and drop the settings of training from a job that does not train."""
    if sources.program is programs.LIGHTNING and "fit" in sources.command.arguments:
        settings.put("trains", True, COMMAND_LINE)
    for name, value in sources.program.facts.items():
        settings.put_if_absent(name, value, f"default of {sources.program.name}")
    if isinstance(optimizer := settings.value("optimizer"), str):  # torchtune gives a class, with its module
        settings.put("optimizer", optimizer.rpartition(".")[2].lower(), settings["optimizer"].source)
    if settings.value("trains") is False:
        settings.make_unknown(*_TRAINING_ONLY)


def _apply_batch(settings: Draft, readings: Readings) -> None:
    """Say whether the batch is one device's, and drop defaults that a global batch overrules."""
    if "global_batch_size" in settings:  # the program works out whichever of these is not given
        settings.make_unknown(*filter(settings.is_default, ("batch_size", "accumulation_steps")))
    if settings.value("batch_size") in (None, UNREADABLE):
        settings.make_unknown("batch_is_global")
    elif any(reading.leaf in BATCH_PER_DEVICE_KEYS for reading in readings["batch_size"]):
        settings.put("batch_is_global", False, settings["batch_size"].source)


def _doubt_what_code_may_turn_on(settings: Draft, sources: Sources, readings: Readings) -> None:
    """Make unknown the settings that are off by their options, but which the script's code may turn on."""
    if sources.script is None:
        return
    has_bf16_switch = any(reading.leaf == "bf16" for reading in readings["precision"])
    if settings.value("precision") in ("fp32", "tf32") and has_bf16_switch and sources.script.uses_16_bits:
        settings.make_unknown("precision")
    may_enable_checkpointing = not sources.script.words.isdisjoint(_ENABLE_CHECKPOINTING)
    if settings.value("gradient_checkpointing") is False and may_enable_checkpointing:
        settings.make_unknown("gradient_checkpointing")
