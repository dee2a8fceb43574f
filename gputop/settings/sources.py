"""Gather the entries of a job's command line, config files and script, in their order of precedence."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from gputop.samples.settings import COMMAND_LINE
from gputop.settings import programs
from gputop.settings.command import POSITIONAL, Command, read_arguments, split_command
from gputop.settings.config_files import CONFIG_ENDINGS, read_config
from gputop.settings.entry import UNREADABLE, Entry
from gputop.settings.programs import Program
from gputop.settings.spellings import SHORT_FLAGS, SPELLINGS, Spelling, spelling_of

if TYPE_CHECKING:
    from gputop.settings.script import Script

_CONFIG_KEYS = ("config", "config_file", "cfg", "c", "hparams", "job.config_file")
# Trainer logs do_train even if the script ignores it, and logs the model's config too, with its limit on generation.
_MISLEADING_IN_WANDB = ("do_train", "max_length", "block_size")
MIN_ABBREVIATION_CHARS = 8  # argparse takes any unique start of a flag. A shorter one is likely a flag of its own


class SavedConfig(NamedTuple):
    """A config that the job wrote itself, which shows what it runs with."""

    writer: str  # "Hydra", "Lightning CLI", "W&B" or "W&B's log"
    name: str  # how sources call the file
    text: str


class Invocation(NamedTuple):
    """All that is known of how a job was started. Only `commands` is required."""

    commands: Sequence[Sequence[str]]  # the argv of each of its processes, its launcher's first
    environment: Mapping[str, str] = {}  # of a process that does the work
    # Returns the text of a file that the job names, or None if it cannot be read or has changed since the job began.
    read_file: Callable[[str], str | None] = lambda path: None
    saved_configs: Sequence[SavedConfig] = ()
    read_model_config: Callable[[str], str | None] = lambda model: None  # returns the text of its config.json
    packages_folder: str | None = None  # its site-packages
    versions: Mapping[str, tuple[int, ...]] = {}  # of the packages there


def file_name(path: str) -> str:
    """Return how sources call a file: by the path that the job was given or, if that is absolute, by its last part."""
    return os.path.basename(path) if os.path.isabs(path) else os.path.normpath(path)


class Sources:
    """A job's program, and the entries from each of its sources."""

    def __init__(self, invocation: Invocation) -> None:
        self.invocation = invocation
        self.commands = [split_command(argv) for argv in invocation.commands]
        with_script = [command for command in self.commands if command.script]
        # A launcher's script with no arguments may be a wrapper, in which case the ranks have the real ones.
        self.command = next((one for one in with_script if one.arguments), next(iter(with_script), Command("")))
        own_program = programs.program_by_title(self.command.title)
        if own_program and own_program.source_words and self.script and not own_program.is_used_in(self.script.words):
            own_program = None  # the script only has the same name
        self.is_own_script = own_program is not None
        self.program = own_program or self._dialect()
        self.spellings: dict[str, Spelling | None] = {**SPELLINGS, **self.program.spellings}

    @cached_property
    def script(self) -> "Script | None":
        """What the source of the job's script shows, or None if it cannot be read."""
        source = self.invocation.read_file(self.command.script) if self.command.script.endswith(".py") else None
        if source is None:
            return None
        from gputop.settings.script import read_script

        return read_script(file_name(self.command.script), source)

    def _dialect(self) -> Program:
        """Return the program whose dialect someone's own script speaks."""
        writers = [saved.writer for saved in self.invocation.saved_configs]
        if by_writer := next((known for known in programs.PROGRAMS if known.name in writers), None):
            return by_writer
        if self.script and (by_source := programs.program_by_source(self.script.words)):
            return by_source
        if self.script and self.script.trainer_arguments:
            return programs.TRAINER_IN_CODE
        if self.script and self.script.flags:  # it has a parser of its own
            return programs.UNKNOWN
        arguments = read_arguments(self.command.arguments)
        keys = {entry.key for entry in arguments} | {re.sub(r" ?\{\}", "", entry.form) for entry in arguments}
        return programs.program_by_keys(keys) or programs.UNKNOWN

    def read_config(self, path: str) -> Sequence[Entry] | None:
        """Return the entries of a config file that the job names, or None if they cannot be known."""
        text = self.invocation.read_file(path) if path.lower().endswith(CONFIG_ENDINGS) else None
        return None if text is None else read_config(file_name(path), text)

    @cached_property
    def arguments(self) -> list[Entry]:
        """The entries of the script's command line, with short and abbreviated flags under their full names."""
        entries = []
        for entry in read_arguments(self.command.arguments, self.spellings):
            is_bare_switch = entry.form == f"--{entry.path}"
            if entry.form.startswith("-"):
                entry = entry._replace(path=self._full_name(entry.path))
            if is_bare_switch and self.program.switches_take_values:
                entry = entry._replace(form=entry.form + " {}")
            entries.append(entry)
        return entries

    def _full_name(self, flag: str) -> str:
        """Return the long name of a flag, which is given without its dashes."""
        declared = self.script.long_flags if self.script else {}
        if flag in declared:
            return declared[flag]
        if flag in SHORT_FLAGS and re.search(r"(?:train|main|finetune)\w*\.py$", self.command.script):
            return SHORT_FLAGS[flag]
        if spelling_of(flag.replace("-", "_"), self.spellings) or (not declared and len(flag) < MIN_ABBREVIATION_CHARS):
            return flag
        known = declared or {key: key for key in self.program.options}
        completions = {name for start, name in known.items() if start.startswith(flag)}
        return completions.pop() if len(completions) == 1 else flag

    @cached_property
    def _config_paths(self) -> dict[int, str]:
        """The config files that the command line names, by their position in `arguments`."""
        paths = {}
        for position, entry in enumerate(self.arguments):
            text = entry.text or ""
            may_be_config = entry.key in (POSITIONAL, "config_path") or self.program is programs.LIGHTNING
            is_config = may_be_config and (text.lower().endswith(CONFIG_ENDINGS) or text.startswith("@"))
            if is_config or (entry.key in _CONFIG_KEYS and entry.is_set):
                paths[position] = text
        return paths

    @cached_property
    def _configs(self) -> dict[int, Sequence[Entry] | None]:
        """The entries of each of those files, or None for one that cannot be read."""
        return {position: self._config_at(position, path) for position, path in self._config_paths.items()}

    def _config_at(self, position: int, path: str) -> Sequence[Entry] | None:
        """Return the entries of the config that one of the `arguments` names, as the program takes them."""
        is_partial = self.program is programs.LIGHTNING and self.arguments[position].key not in _CONFIG_KEYS
        if is_partial or not self.program.reads_configs:  # `--data data.yaml` is partial. The saved config covers it
            return None
        if self.program is programs.TORCHTUNE and not path.lower().endswith(CONFIG_ENDINGS):  # one that comes with it
            path = f"{self.invocation.packages_folder}/recipes/configs/{path}.yaml"
        entries = self.read_config(path)
        if entries and self.program is programs.TORCHTUNE:
            return list(map(self.as_override, entries))
        if entries and self.program is programs.KOHYA:  # its sections have any names, and mean nothing
            return [entry._replace(path=entry.path.rpartition(".")[2]) for entry in entries]
        return entries

    def as_override(self, entry: Entry) -> Entry:
        """Return an entry of a file that is not to be edited, so that a change of it goes on the command line."""
        return entry._replace(place=COMMAND_LINE, form=self.program.flag_form.replace("{key}", entry.path))

    @cached_property
    def has_unread_config(self) -> bool:
        """Whether a config that gputop has not read may set anything, so that no default can be trusted."""
        if self.program is programs.AXOLOTL and not self._configs:
            return True
        flags = self.script.flags if self.script else ()
        has_default_config = any(flag.key in _CONFIG_KEYS and flag.is_set for flag in flags)
        return None in self._configs.values() or (has_default_config and not self._configs)

    def stated(self) -> list[list[Entry]]:
        """Return the entries that the job states, as one list for each source. An earlier list overrules a later."""
        in_code = self.script.trainer_arguments if self.script else ()
        layers = [[entry for entry in in_code if not entry.is_default]]
        arguments = list(self.arguments)
        for position, config in reversed(self._configs.items()):
            if self.program is programs.LIGHTNING:  # it reads from left to right, so a config overrules earlier flags
                layers.append(arguments[position:])
                del arguments[position:]
            elif arguments:
                layers.append(arguments)
                arguments = []
            if config is None:  # it may overrule whatever comes before it
                break
            layers.append(list(config))
        else:
            layers.append(arguments)
        layers += map(self._saved_entries, self.invocation.saved_configs)
        return [list(map(self._with_adapter, layer)) for layer in layers]

    def _saved_entries(self, saved: SavedConfig) -> list[Entry]:
        """Return the entries of a config that the job wrote."""
        entries = read_config(saved.name, saved.text) or []
        if saved.writer == self.program.name:
            is_sweep = any(entry.key in ("m", "multirun") for entry in self.arguments)  # its config changes as it runs
            return [] if is_sweep else list(map(self.as_override, entries))
        if saved.writer == "W&B":  # it keeps each setting under a key "value"
            values = [entry for entry in entries if entry.path.split(".")[1:2] == ["value"]]
            entries = [entry._replace(path=entry.path.replace(".value", "", 1)) for entry in values]
        elif saved.writer == "W&B's log":
            entries = [entry._replace(source=saved.name) for entry in entries]
        else:
            return []
        return [entry._replace(place=None) for entry in entries if entry.key not in _MISLEADING_IN_WANDB]

    def _with_adapter(self, entry: Entry) -> Entry:
        """Turn torchtune's `model._component_: torchtune.models.llama3.qlora_llama3_8b` into an adapter's entry."""
        if self.program is not programs.TORCHTUNE or entry.key != "model._component_":
            return entry
        builder = re.fullmatch(r"(torchtune\.models\.\w+\.)(?:(q?lora)_)?(\w+)", entry.text or "")
        if builder is None:
            return entry._replace(path="adapter", text=UNREADABLE)
        form = entry.form.replace("{}", f"{builder[1]}{{}}_{builder[3]}")
        return entry._replace(path="adapter", text=builder[2] or "full", form=form)

    @cached_property
    def file_for_new_keys(self) -> str | None:
        """The config file in which the program takes any of its options, if the job has one."""
        for position, path in reversed(self._config_paths.items()):
            takes_file_there = self.program is not programs.TRAINER or self.arguments[position].path == POSITIONAL
            if self.program.name in programs.CONFIGURED_BY_FILE and takes_file_there:
                return file_name(path)
        return None
