"""Decide the value of each of a job's settings from the entries that bear on it. In doubt, a setting is unknown."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from gputop.samples.settings import COMMAND_LINE, JobSettings, Option, Setting, Value
from gputop.settings import programs
from gputop.settings.command import words_in
from gputop.settings.config_files import read_config
from gputop.settings.distributed import ACCELERATE_SPELLINGS, DEEPSPEED_SPELLINGS, accelerate_entries, deepspeed_entries
from gputop.settings.entry import NULL, UNREADABLE, Entry
from gputop.settings.sources import Invocation, Sources
from gputop.settings.spellings import (
    BATCH_PER_DEVICE_KEYS,
    FALSE_WORDS,
    VOCABULARIES,
    Spelling,
    meaning_of,
    spelling_of,
)

if TYPE_CHECKING:
    from gputop.settings.script import Script

# What a setting is when no option sets it, and all of these switches are known to be off.
_WHEN_OFF = (
    ("precision", {"bf16", "fp16"}, "fp32"),
    ("precision", {"amp"}, "fp32"),
    ("precision", {"mixed_precision"}, "fp32"),
    ("quantization", {"load_in_4bit"}, "none"),
    ("adapter", {"use_peft"}, "full"),
    ("adapter", {"use_lora"}, "full"),
)
MAX_OPTIONS = 64  # as many as a snapshot may hold, and three times as many as any real job has
_TRAINING_ONLY = ("batch_size", "accumulation_steps", "gradient_checkpointing", "optimizer")
_ENABLE_CHECKPOINTING = ("gradient_checkpointing_enable", "prepare_model_for_kbit_training", "unsloth")
_QUANTIZED_CHECKPOINT = r"(?i)[48]-?bit|gptq|awq|gguf|fp[48]|int[48]|gpt-oss"


class Reading(NamedTuple):
    """An entry that is one of the settings, with its meaning."""

    entry: Entry
    setting: str
    value: Value | None
    vocabulary: str
    layer: int  # the position of its source in the order of precedence, from 0

    @property
    def leaf(self) -> str:
        """The last part of its key: "batch_size" for "data.batch_size"."""
        return self.entry.key.rpartition(".")[2]


@lru_cache(maxsize=512)
def settings_in(*commands: str) -> JobSettings:
    """Return the settings that a job's recorded command lines show by themselves."""
    return read_settings("", Invocation([words_in(command) for command in commands]))


def read_settings(job_id: str, invocation: Invocation) -> JobSettings:
    """Return a job's settings, and the options by which they can be changed."""
    sources = Sources(invocation)
    stated, accelerate = sources.stated(), accelerate_entries(sources)
    stated_entries = list(chain(*stated))
    defaults = sources.defaults(stated_entries)
    own = _readings([*stated, defaults], sources.spellings)
    from_accelerate = _readings(accelerate, ACCELERATE_SPELLINGS)
    deepspeed = deepspeed_entries(sources, [*stated_entries, *chain(*accelerate)])
    # accelerate ignores its flag for accumulation unless it runs DeepSpeed, and then it sets a variable.
    from_deepspeed = _readings([deepspeed, *accelerate[1:]], DEEPSPEED_SPELLINGS)
    overruled = _overruled(sources, stated_entries, own)
    settings: dict[str, Setting] = {}
    options: list[Option] = []
    for name in dict.fromkeys([*own, *from_accelerate, *from_deepspeed]):
        if name not in overruled:
            setting, its_options = _resolve(name, own[name], from_accelerate[name], from_deepspeed[name])
            settings |= {name: setting} if setting else {}
            options += its_options
    _add_implied(settings, sources, own)
    unknown = _drop_doubtful(settings, sources, own)
    return JobSettings(
        job_id,
        sources.program.name,
        tuple(settings.values()),
        tuple(option for option in options if option.setting not in unknown)[:MAX_OPTIONS],
    )


def _readings(layers: Sequence[Sequence[Entry]], spellings: Mapping[str, Spelling | None]) -> dict[str, list[Reading]]:
    """Return the readings of each setting. Of several entries with one key, only the one that counts is read."""
    counting: dict[str, tuple[Entry, int]] = {}
    for position, layer in enumerate(layers):
        for key, entry in {entry.key: entry for entry in layer}.items():  # in one source, the last counts
            earlier, its_position = counting.setdefault(key, (entry, position))
            if earlier.place is None:  # W&B shows a value, but only the program's own option changes it
                earlier = earlier._replace(place=entry.place, form=entry.form, is_bare=entry.is_bare)
                counting[key] = earlier, its_position
    readings = defaultdict(list)
    for key, (entry, position) in counting.items():
        if spelling := spelling_of(key, spellings):
            reference = re.fullmatch(r"\$\{([\w.]+)\}", entry.text or "")  # OmegaConf's way to repeat another key
            if reference and reference[1].lower() in counting:
                entry = entry._replace(text=counting[reference[1].lower()][0].text)
            readings[spelling.setting].append(Reading(entry, spelling.setting, *meaning_of(entry, spelling), position))
    return readings


def _overruled(sources: Sources, stated: Sequence[Entry], own: Mapping[str, Sequence[Reading]]) -> set[str]:
    """Return the settings that something other than their own options decides."""
    rules = sources.program.overrules
    names = {name for entry in stated if entry.is_set for name in rules.get(entry.key, "").split()}
    if sources.script:
        names |= {name for name in own if any(reading.leaf in sources.script.overwritten for reading in own[name])}
    # With both --batch_size and --micro_batch_size, for example, only the script knows which is which.
    sizes = {reading.leaf: reading.value for reading in reversed(own["batch_size"]) if reading.value is not None}
    if len(set(sizes.values())) > 1:
        names.add("batch_size")
    has_ranks = sources.command.is_launched or sources.invocation.environment.get("WORLD_SIZE", "1") != "1"
    if sources.program is programs.NANOGPT and has_ranks:  # it divides the steps among its ranks
        names.add("accumulation_steps")
    return names


def _deciding(readings: Iterable[Reading]) -> list[Reading]:
    """Return the readings with a value from the first source that has any."""
    with_value = [reading for reading in readings if reading.value is not None]
    found = [reading for reading in with_value if reading.layer == with_value[0].layer]
    values = {reading.value for reading in found}
    if "fp8" in values:  # only some layers compute in fp8, so it comes with another precision for the rest
        return [reading for reading in found if reading.value == "fp8"]
    if "fp32" in values and len(values) > 1:  # autocast leaves the weights in fp32
        return [reading for reading in found if reading.value != "fp32"]
    return found


def _resolve(
    name: str, own: Sequence[Reading], accelerate: Sequence[Reading], deepspeed: Sequence[Reading]
) -> tuple[Setting | None, list[Option]]:
    """Return one setting, or None if it is unknown, and the options that change it."""
    stated = _deciding(reading for reading in own if not reading.entry.is_default)
    defaults = _deciding(reading for reading in own if reading.entry.is_default)
    in_deepspeed = _deciding(deepspeed)
    deciding = stated or ([] if in_deepspeed else defaults) or _deciding(accelerate)
    values = {reading.value for reading in [*deciding, *in_deepspeed]}
    if len(values) > 1 or UNREADABLE in values:
        return Setting(name, UNREADABLE, ""), []
    found = (Setting(name, one.value, one.entry.source) for one in [*deciding, *in_deepspeed] if one.value is not None)
    setting = next(found, None)
    changeable = [reading for reading in own if reading in deciding or reading.value is None or reading in defaults]
    changeable += [reading for reading in accelerate if reading in deciding]
    options = [_option(reading, is_deciding=reading in deciding) for reading in changeable]
    not_auto = [reading for reading in deepspeed if reading.entry.word != "auto"]  # the program fills in "auto"
    options += [_option(reading, is_deciding=True)._replace(is_deepspeed=True) for reading in not_auto]
    if not all(reading.entry.place for reading in [*deciding, *in_deepspeed]):  # no edit could overrule that source
        options = [option for option in options if deciding and not in_deepspeed and not option.is_given]
    return setting or _when_off(name, own), [
        option for option in options if option.place and option.vocabulary != "name"
    ]


def _option(reading: Reading, is_deciding: bool) -> Option:
    """Return the option by which a reading's entry is changed. Its place is empty if it cannot be."""
    entry = reading.entry
    is_switched_on = reading.vocabulary.endswith("switch") and reading.value is not None
    value = reading.value if is_deciding or is_switched_on else None
    return Option(
        reading.setting, entry.place or "", entry.form, reading.vocabulary, value, not entry.is_default, entry.is_bare
    )


def _is_off(entry: Entry) -> bool:
    return entry.word in FALSE_WORDS or (entry.is_default and entry.word == NULL)


def _when_off(name: str, readings: Sequence[Reading]) -> Setting | None:
    """Return a setting that follows from its switches being off, or None."""
    off = {reading.leaf: reading.entry.source for reading in readings if _is_off(reading.entry)}
    for setting, keys, value in _WHEN_OFF:
        if setting == name and keys <= off.keys():
            return Setting(name, value, next(source for key, source in off.items() if key in keys))
    return None


def _value(settings: Mapping[str, Setting], name: str) -> Value | None:
    return settings[name].value if name in settings else None


def _add_implied(settings: dict[str, Setting], sources: Sources, own: Mapping[str, Sequence[Reading]]) -> None:
    """Add the settings that follow from others, or from the program."""
    _add_checkpoint_facts(settings, sources, own["weights_dtype"])
    if precision := _precision(settings, sources):
        settings["precision"] = precision
        if sources.program.loads_weights_in_precision and precision.value in ("bf16", "fp16", "fp32"):
            settings.setdefault("weights_dtype", precision._replace(name="weights_dtype"))
    if sources.program is programs.LIGHTNING and "fit" in sources.command.arguments:
        settings["trains"] = Setting("trains", True, COMMAND_LINE)
    adapter, quantization = _value(settings, "adapter"), _value(settings, "quantization")
    if adapter == "lora" and quantization == "4bit":
        settings["adapter"] = settings["adapter"]._replace(value="qlora")
    elif adapter == "qlora":
        settings.setdefault("quantization", Setting("quantization", "4bit", settings["adapter"].source))
    if isinstance(optimizer := _value(settings, "optimizer"), str):  # torchtune gives a class, with its module
        settings["optimizer"] = settings["optimizer"]._replace(value=optimizer.rpartition(".")[2].lower())
    if any(reading.leaf in BATCH_PER_DEVICE_KEYS for reading in own["batch_size"]) and "batch_size" in settings:
        settings["batch_is_global"] = Setting("batch_is_global", False, settings["batch_size"].source)
    for name, value in sources.program.facts.items():
        settings.setdefault(name, Setting(name, value, f"default of {sources.program.name}"))


def _add_checkpoint_facts(settings: dict[str, Setting], sources: Sources, dtype_options: Sequence[Reading]) -> None:
    """Add what follows from the checkpoint of a Hugging Face model: its dtype, and whether it is already quantized."""
    model = _value(settings, "model")
    text = sources.invocation.read_model_config(model) if isinstance(model, str) else None
    config = {entry.key: entry for entry in read_config("config.json", text) or ()} if text else {}
    if "quantization_config" in config or re.search(_QUANTIZED_CHECKPOINT, str(model)):  # no option undoes that
        settings["quantization"] = Setting("quantization", UNREADABLE, "")
    is_trainer = sources.is_own_script and sources.program.name in (programs.TRAINER.name, programs.TRL.name)
    version = sources.invocation.versions.get("transformers")
    is_auto = any(reading.entry.word == "auto" for reading in dtype_options)
    is_auto |= is_trainer and version is not None and version >= programs.TRANSFORMERS_KEEPS_DTYPE
    stored = config.get("dtype") or config.get("torch_dtype")
    # A config that names no dtype is older than 16-bit checkpoints.
    dtype = VOCABULARIES["torch dtype"].get(stored.word or "", UNREADABLE) if stored and stored.is_set else "fp32"
    if model and is_auto:
        known = dtype if config and dtype else UNREADABLE
        settings.setdefault("weights_dtype", Setting("weights_dtype", known, "the model's config.json"))
    elif is_trainer and version is None and dtype != "fp32":
        settings.setdefault("weights_dtype", Setting("weights_dtype", UNREADABLE, ""))


def _precision(settings: Mapping[str, Setting], sources: Sources) -> Setting | None:
    """Return the precision in which the job computes, given its AMP switch, the dtype of its weights, and TF32."""
    precision, amp, weights = (settings.get(name) for name in ("precision", "amp", "weights_dtype"))
    if precision and precision.value != "fp32":
        return precision
    if amp and amp.value is not False:
        may_choose_bf16 = amp.value == UNREADABLE or (sources.script and "bfloat16" in sources.script.words)
        dtype = _value(settings, "amp_dtype") or (UNREADABLE if may_choose_bf16 else "fp16")  # autocast's default
        return Setting("precision", dtype, amp.source)
    if weights and weights.value in ("bf16", "fp16", UNREADABLE):
        return weights._replace(name="precision")
    precision = precision or (amp and Setting("precision", "fp32", amp.source))
    if precision and _value(settings, "tf32") is True:
        return Setting("precision", "tf32", settings["tf32"].source)
    return precision


def _contradicted_by_code(
    settings: Mapping[str, Setting], script: "Script", own: Mapping[str, Sequence[Reading]]
) -> Iterator[str]:
    """Yield the settings that are off by their options, but which the script's code may turn on."""
    has_switch_only = any(reading.leaf == "bf16" for reading in own["precision"])
    if _value(settings, "precision") in ("fp32", "tf32") and has_switch_only and script.uses_16_bits:
        yield "precision"
    if _value(settings, "gradient_checkpointing") is False and not script.words.isdisjoint(_ENABLE_CHECKPOINTING):
        yield "gradient_checkpointing"


def _drop_doubtful(settings: dict[str, Setting], sources: Sources, own: Mapping[str, Sequence[Reading]]) -> set[str]:
    """Remove the settings that may be wrong or do not apply. Return those whose options should not be used either."""
    unknown = {name for name, setting in settings.items() if setting.value == UNREADABLE}
    defaults = {name for name, setting in settings.items() if setting.source.startswith("default")}
    if _value(settings, "trains") is False:
        unknown.update(_TRAINING_ONLY)
    if "global_batch_size" in settings:  # the program works out whichever of these is not given
        unknown.update(defaults & {"batch_size", "accumulation_steps"})
    if sources.script:
        unknown.update(_contradicted_by_code(settings, sources.script, own))
    if _value(settings, "adapter") == "full" or ("lora_rank" in defaults and "adapter" not in settings):
        unknown.add("lora_rank")
    if "batch_size" in unknown or "batch_size" not in settings:
        unknown.add("batch_is_global")
    for name in (*unknown, "amp", "amp_dtype"):
        settings.pop(name, None)
    return unknown
