"""What a job's command line and main script tell about the steps in its output."""

import re
from typing import NamedTuple

from gputop.collectors.jobs.files import read_start
from gputop.collectors.jobs.proctree import LocalProcess

MAX_SCRIPT_BYTES = 2**18
_TRAINER_COMMAND = re.compile(r"per[_-]device[_-]train[_-]batch|\b(?:trl|axolotl|llamafactory|swift)\b")
_TRAINER_IMPORT = re.compile(r"^\s*(?:from|import) (?:transformers|trl|unsloth|sentence_transformers)\b", re.MULTILINE)
_TRAINER_CALL = re.compile(r"Trainer\(")
_BAR_OVER_LOADER = re.compile(r"\btqdm\((?!\s*(?:range\(|total=))")
_LIGHTNING = re.compile(r"\b(?:pytorch_)?lightning\b")
_LIGHTNING_EPOCHS = re.compile(r"Trainer\([^#]{0,400}?\bmax_epochs=(\d{1,9})\s*[,)]")
_EPOCHS_OPTION = re.compile(r"[ .](?:--)?(?:(?:num|n|max|total)[_-])?(?:train[_-])?epochs[ =](\d{1,9})(?!\S)")
_STEPS_OPTION = re.compile(r"[ .](?:--)?(?:max|total|num)[_-](?:train[_-])?(?:steps|iters)[ =](\d{1,12})(?!\S)")


class Program(NamedTuple):
    """What is known of the program that writes a log."""

    started_s: float = 0
    has_several_ranks: bool = False  # each may print the same step
    is_trainer: bool = False  # Hugging Face's Trainer, whose bar has no label and counts the whole job's steps
    is_lightning: bool = False
    has_no_epochs: bool = False  # neither its script nor its command line mentions one
    has_one_bar: bool = False  # besides that, its script draws a bar over a range, which is then the whole job
    epochs: int | None = None  # from the command line, or from the script's call of Lightning's Trainer
    max_steps: int | None = None


def describe_program(process: LocalProcess, has_several_ranks: bool) -> Program:
    """Return what the command line and the main script of a job's first rank tell."""
    command, script = " ".join(process.argv), _read_script(process)
    is_lightning = bool(_LIGHTNING.search(script))
    calls_trainer = bool(_TRAINER_IMPORT.search(script) and _TRAINER_CALL.search(script)) and not is_lightning
    draws_own_bar, has_no_epochs = "tqdm" in script, bool(script) and "epoch" not in (script + command).lower()
    epochs, max_steps = _EPOCHS_OPTION.search(command), _STEPS_OPTION.search(command)
    if is_lightning and not epochs and script.count("max_epochs") == 1 and "max_steps" not in script:
        epochs = _LIGHTNING_EPOCHS.search(script)
    return Program(
        process.started_s,
        has_several_ranks,
        is_trainer=calls_trainer or bool(_TRAINER_COMMAND.search(command) and not draws_own_bar),
        is_lightning=is_lightning,
        has_no_epochs=has_no_epochs,
        has_one_bar=has_no_epochs and draws_own_bar and not _BAR_OVER_LOADER.search(script),
        epochs=int(epochs[1]) if epochs else None,
        max_steps=int(max_steps[1]) if max_steps else None,
    )


def _read_script(process: LocalProcess) -> str:
    """Return the start of the first Python file on a process's command line, or "" if there is none."""
    path = next((word for word in process.argv if word.endswith(".py")), None)
    return read_start(process.pid, path, MAX_SCRIPT_BYTES).decode(errors="replace") if path else ""
