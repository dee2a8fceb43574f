"""The options that a job's program takes although the job leaves them out, and which defaults can be trusted."""

from collections.abc import Sequence

from gputop.samples.settings import COMMAND_LINE, Value
from gputop.settings import programs
from gputop.settings.config_files import key_form
from gputop.settings.entry import NULL, Entry
from gputop.settings.programs import Since
from gputop.settings.sources import Sources
from gputop.settings.spellings import spelling_of

# Words by which a script may change an option's default, where there are more than the option's own name.
_RELATED_WORDS = {"bf16": "bf16 fp16", "gradient_checkpointing": "gradient_checkpointing activation_checkpointing"}


def defaults_of(sources: Sources, stated: Sequence[Entry]) -> list[Entry]:
    """Return an entry for each option that the program takes, with its default where that can be trusted.

    Of two entries with one key, the later counts. There are none if a config that was not read may set anything.
    """
    if sources.has_unread_config:
        return []
    program, script = sources.program, sources.script
    entries = [_from_table(sources, key, default) for key, default in program.options.items()]
    if program is programs.HYDRA:
        entries += _of_lightning_under_hydra(sources, stated)
    if script and program is programs.NANOGPT:
        entries += map(sources.as_override, script.constants)
    elif script:
        entries += [flag for flag in script.flags if flag.text or flag.key not in program.options]
    if script and program is programs.TRAINER_IN_CODE:
        entries += [entry for entry in script.trainer_arguments if entry.is_default]
    return [entry._replace(is_default=True) for entry in entries]


def _from_table(sources: Sources, key: str, default: Value | Since | None) -> Entry:
    """Return the entry for one of the program's options. It is added to the job's config file if it has one."""
    program, versions = sources.program, sources.invocation.versions
    if isinstance(default, Since):
        default = default.value if versions.get(default.package, ()) >= default.version else None
    is_old_trl = program.name == programs.TRL.name and () < versions.get("trl", ()) < programs.TRL_RENAMED_DTYPE
    if key == "dtype" and is_old_trl:
        key = "torch_dtype"
    text = str(default) if default is not None and _is_trusted(sources, key, default) else None
    source = f"default of {program.name}"
    if name := sources.file_for_new_keys:
        return Entry(key, text, source, name, key_form(name, key))
    form, spelling = program.flag_form.replace("{key}", key), spelling_of(key, sources.spellings)
    if spelling and spelling.is_switch and not program.switches_take_values:
        form = form.removesuffix(" {}")
    return Entry(key, text, source, COMMAND_LINE, form)


def _is_trusted(sources: Sources, key: str, default: Value) -> bool:
    """Return whether the job runs with a default of its program, if it does not state that option.

    Someone's own script may turn on in code what is off by default, and may change any option that it mentions.
    """
    if sources.is_own_script:
        return True
    if sources.script is None or default is False or default == NULL:
        return False
    is_mentioned = not sources.script.words.isdisjoint(_RELATED_WORDS.get(key, key).split())
    return sources.program.is_used_in(sources.script.words) and not is_mentioned


def _of_lightning_under_hydra(sources: Sources, stated: Sequence[Entry]) -> list[Entry]:
    """Return the options of Lightning's Trainer, if a Hydra app's config has one under `trainer`."""
    is_built_from_config = any(one.key == "trainer._target_" and "lightning" in f"{one.text}" for one in stated)
    if not is_built_from_config and not any(entry.key in programs.LIGHTNING_DEFAULTS for entry in stated):
        return []
    entries = []
    for key, default in programs.LIGHTNING_DEFAULTS.items():
        is_trusted = is_built_from_config and sources.script and key.partition(".")[2] not in sources.script.words
        form = f"++{key}={{}}"  # ++ sets a key whether or not the config has it
        entries.append(Entry(key, default if is_trusted else None, "default of Lightning", COMMAND_LINE, form))
    return entries
