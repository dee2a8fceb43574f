"""The records of a job's settings."""

from collections.abc import Container
from typing import NamedTuple

from gputop.samples.model import ModelDimensions

Value = int | str | bool
COMMAND_LINE = "command line"


class Setting(NamedTuple):
    """One setting whose value is known."""

    name: str
    value: Value
    source: str  # such as "qlora.yml:5", "command line" or "default of Trainer"


class Option(NamedTuple):
    """A flag or a config key by which the user can change a setting."""

    setting: str
    place: str  # "command line", "qlora.yml:5", or "qlora.yml" for a key that the file does not have yet
    form: str  # as it is written, with {} for its value: "--batch-size {}". A switch that takes no value has no {}
    vocabulary: str  # the name in `settings.spellings.VOCABULARIES` of the values that it takes
    value: int | str | bool | None = None  # what it sets now. None for a switch that is off, or for an unknown default
    is_given: bool = False  # False if the program takes it, but this job leaves it out
    is_deepspeed: bool = False  # it is in DeepSpeed's config, which must agree with the program's own options


class JobSettings(NamedTuple):
    """What was read of one job's settings."""

    job: str  # its id
    program: str | None = None  # the name of its dialect, such as "axolotl"
    settings: tuple[Setting, ...] = ()
    options: tuple[Option, ...] = ()
    libraries: str = ""  # the loaded ones that gputop knows, separated by spaces: "torch flash-attn"
    models: tuple[ModelDimensions, ...] = ()  # one, if the config of the job's model was found

    def belongs_to(self, pids: Container[int], jobs: Container[str]) -> bool:
        """Return whether this record is of one of `jobs`."""
        return self.job in jobs

    def get(self, name: str) -> Setting | None:
        """Return the setting with that name, or None if it is unknown."""
        return next((setting for setting in self.settings if setting.name == name), None)

    def value(self, name: str) -> Value | None:
        """Return the value of the setting with that name, or None if it is unknown."""
        setting = self.get(name)
        return setting.value if setting else None
