"""A job's settings, as the rules and the reports read them."""

from collections.abc import Mapping
from typing import Any

from gputop.samples.model import ModelDimensions
from gputop.samples.settings import COMMAND_LINE, JobSettings, Setting, Value
from gputop.settings.edits import Edit, edits_for

# The settings that are shown to the user, in order. The rules may also ask for "trains" and
# "trains_on_preferences".
NAMES = (
    *("model", "batch_size", "batch_is_global", "accumulation_steps", "global_batch_size", "seq_len", "workers"),
    *("precision", "weights_dtype", "tf32", "gradient_checkpointing", "attention", "quantization"),
    *("adapter", "lora_rank", "optimizer", "sharding"),
)


class Settings:
    """The known settings of one job. docs/reference/settings.md lists their names and values."""

    def __init__(self, record: JobSettings) -> None:
        self._record = record

    @property
    def program(self) -> str | None:
        """The name of the job's dialect, such as "axolotl", or None if it is not one that gputop knows."""
        return self._record.program

    @property
    def libraries(self) -> list[str]:
        """The libraries that the job has loaded, such as "torch" and "flash-attn". It may not use them all."""
        return self._record.libraries.split()

    @property
    def model_dimensions(self) -> ModelDimensions | None:
        """What the config of the job's model says, or None if none was found."""
        return next(iter(self._record.models), None)

    @property
    def has_costly_setting(self) -> bool:
        """Whether the job is known to use checkpointing, eager attention or quantized weights."""
        is_quantized = self.value("quantization") in ("4bit", "8bit")
        return is_quantized or self.value("gradient_checkpointing") is True or self.value("attention") == "eager"

    @property
    def is_on_text(self) -> bool:
        """Whether the job's samples seem to be text, since it limits their length or its model has a vocabulary."""
        dimensions = self.model_dimensions
        return self.get("seq_len") is not None or bool(dimensions and dimensions.is_complete)

    @property
    def known(self) -> list[Setting]:
        """The settings to show, in the order of `NAMES`."""
        return [setting for name in NAMES if (setting := self.get(name))]

    def get(self, name: str) -> Setting | None:
        """Return the setting with that name, which has its value and source, or None if it is unknown."""
        return self._record.get(name)

    def value(self, name: str) -> Any:
        """Return the value of the setting with that name, or None if it is unknown."""
        return self._record.value(name)

    def edits(self, changes: Mapping[str, Value]) -> list[Edit] | None:
        """Return the lines to paste that give settings these values, or None if one of them cannot be written."""
        return edits_for(self._record, changes)

    def paste(self, changes: Mapping[str, Value]) -> str | None:
        """Return the changes as text to paste, or None if one of them cannot be written.

        New flags stand together on one line. Any other edit has a line that begins with its place, such as a file.
        """
        edits = self.edits(changes) or []
        flags = [edit for edit in edits if edit.place == COMMAND_LINE and not edit.is_removal]
        lines = [" ".join(edit.text for edit in flags)] if flags else []
        lines += [f"{edit.place}   {edit.text}" for edit in edits if edit not in flags]
        return "\n".join(lines) or None
