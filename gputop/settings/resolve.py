"""Decide the value of each of a job's settings from the entries that bear on it. In doubt, a setting is unknown."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

from gputop.samples.settings import JobSettings, Option, Setting
from gputop.settings import programs
from gputop.settings.command import words_in
from gputop.settings.defaults import defaults_of
from gputop.settings.distributed import ACCELERATE_SPELLINGS, DEEPSPEED_SPELLINGS, accelerate_entries, deepspeed_entries
from gputop.settings.entry import NULL, UNREADABLE, Entry
from gputop.settings.implied import Draft, complete
from gputop.settings.readings import Reading, Readings, deciding, readings_of
from gputop.settings.sources import Invocation, Sources
from gputop.settings.spellings import FALSE_WORDS

MAX_OPTIONS = 64  # as many as a snapshot may hold, and three times as many as a real job has
# What a setting is when no option sets it, and all of these keys are known to be off.
_WHEN_OFF = (
    ("precision", {"bf16", "fp16"}, "fp32"),
    ("precision", {"amp"}, "fp32"),
    ("precision", {"mixed_precision"}, "fp32"),
    ("quantization", {"load_in_4bit"}, "none"),
    ("adapter", {"use_peft"}, "full"),
    ("adapter", {"use_lora"}, "full"),
)


@lru_cache(maxsize=512)
def settings_in(*commands: str) -> JobSettings:
    """Return the settings that a job's recorded command lines show by themselves."""
    return read_settings("", Invocation([words_in(command) for command in commands]))


def read_settings(job_id: str, invocation: Invocation) -> JobSettings:
    """Return a job's settings, and the options by which they can be changed."""
    sources = Sources(invocation)
    layers = sources.stated()
    stated = list(chain(*layers))
    flags, config, variables = accelerate_entries(sources)
    deepspeed = deepspeed_entries(sources, [*stated, *flags, *config, *variables])
    own = readings_of([*layers, defaults_of(sources, stated)], sources.spellings)
    of_accelerate = readings_of([flags, config, variables], ACCELERATE_SPELLINGS)
    # accelerate ignores its flag for accumulation unless it runs DeepSpeed, and then it sets a variable.
    of_deepspeed = readings_of([deepspeed, config, variables], DEEPSPEED_SPELLINGS)

    settings, options = Draft(), []
    for name in dict.fromkeys([*own, *of_accelerate, *of_deepspeed]):
        in_deepspeed = deciding(of_deepspeed[name])
        in_program = _deciding_in_program(own[name], of_accelerate[name], has_default=not in_deepspeed)
        if setting := _agreed([*in_program, *in_deepspeed]) or _when_off(name, own[name]):
            settings[name] = setting
        if all(reading.entry.place for reading in in_deepspeed):  # otherwise a variable would overrule any edit
            options += _options(own[name], in_program, of_deepspeed[name])
    settings.make_unknown(*_overruled(sources, stated, own))
    complete(settings, sources, own)

    known = tuple(setting for setting in settings.values() if setting.value != UNREADABLE)
    usable = [option for option in options if UNREADABLE not in (option.value, settings.value(option.setting))]
    return JobSettings(job_id, sources.program.name, known, tuple(usable[:MAX_OPTIONS]))


def _deciding_in_program(own: Sequence[Reading], accelerate: Sequence[Reading], has_default: bool) -> list[Reading]:
    """Return the readings that decide a setting: those that the job states, or else defaults, or else accelerate's."""
    stated = deciding(reading for reading in own if not reading.entry.is_default)
    defaults = deciding(reading for reading in own if reading.entry.is_default and has_default)
    return stated or defaults or deciding(accelerate)


def _agreed(readings: Sequence[Reading]) -> Setting | None:
    """Return the setting that these readings give, which is UNREADABLE if they disagree, or None without any."""
    if not readings:
        return None
    first = readings[0]
    is_agreed = all(reading.value == first.value for reading in readings)
    return Setting(
        first.setting, first.value if is_agreed and first.value is not None else UNREADABLE, first.entry.source
    )


def _when_off(name: str, readings: Sequence[Reading]) -> Setting | None:
    """Return a setting that follows from its switches being off, or None."""
    source_by_key = {reading.leaf: reading.entry.source for reading in readings if _is_off(reading.entry)}
    for setting, keys, value in _WHEN_OFF:
        if setting == name and keys <= source_by_key.keys():
            return Setting(name, value, next(source for key, source in source_by_key.items() if key in keys))
    return None


def _is_off(entry: Entry) -> bool:
    return entry.word in FALSE_WORDS or (entry.is_default and entry.word == NULL)


def _options(own: Sequence[Reading], in_program: Sequence[Reading], deepspeed: Sequence[Reading]) -> list[Option]:
    """Return the options that change one setting: those that decide it now, those that could, and DeepSpeed's."""
    options = [_option(reading) for reading in in_program]
    for reading in own:
        if reading not in in_program and (reading.value is None or reading.entry.is_default):
            is_switch = reading.vocabulary.endswith("switch")  # one that is on by default may need turning off too
            options.append(_option(reading if is_switch else reading._replace(value=None)))
    not_auto = [reading for reading in deepspeed if reading.entry.word != "auto"]  # the program fills in "auto"
    options += [_option(reading)._replace(is_deepspeed=True) for reading in not_auto]
    return [option for option in options if option.place and option.vocabulary != "name"]


def _option(reading: Reading) -> Option:
    """Return the option by which a reading's entry is changed. Its place is empty if it cannot be."""
    entry = reading.entry
    return Option(
        reading.setting, entry.place or "", entry.form, reading.vocabulary, reading.value, not entry.is_default
    )


def _overruled(sources: Sources, stated: Sequence[Entry], own: Readings) -> set[str]:
    """Return the settings that something other than their own options decides."""
    rules = sources.program.overrules
    names = {name for entry in stated if entry.is_set for name in rules.get(entry.key, "").split()}
    if sources.script:
        names |= {name for name in own if any(reading.leaf in sources.script.overwritten for reading in own[name])}
        if "mixed_precision" in sources.script.overwritten:  # that overrules `accelerate launch` too
            names.add("precision")
    # With both --batch_size and --micro_batch_size, for example, only the script knows which is which.
    sizes = {reading.leaf: reading.value for reading in reversed(own["batch_size"]) if reading.value is not None}
    if len(set(sizes.values())) > 1:
        names.add("batch_size")
    has_ranks = sources.command.is_launched or sources.invocation.environment.get("WORLD_SIZE", "1") != "1"
    if sources.program is programs.NANOGPT and has_ranks:  # it divides the steps among its ranks
        names.add("accumulation_steps")
    return names
