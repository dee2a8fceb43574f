"""What may be shared of a command line: its program, its script and the settings that gputop understood.

Nothing else is copied from the command, so a secret is left out whether or not it could be recognised.
"""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from gputop import commandline
from gputop.privacy.redact import mask_command, words_of

LEFT_OUT = "…"
_FILE_NAME = re.compile(r"\w[\w.+-]{0,79}(?:::[\w.]{1,80})?")  # Ray and vLLM retitle processes as name::role
_MODULE = re.compile(r"[a-z_][a-z0-9_.]{0,99}")
_INTERPRETER = re.compile(r"(?:i?python|pypy)[\d.]*t?|(?:ba|da|z)?sh|julia|Rscript")
_LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(?:run|launch)|accelerate(?:\.commands\.launch|-launch)?|deepspeed(?:\.\w+){0,2}"
    r"|mpirun|mpiexec|horovodrun|srun|uv|poetry|conda|env|nohup"
)
_SCRIPT_ENDINGS = (".py", ".sh", ".ipynb", ".jl", ".R")
_SUBCOMMANDS = ("serve", "launch", "train", "run", "fit", "lab", "notebook")


def shared_form(command: str | None, in_full: bool = False) -> str | None:
    """Return a command line as it may be shared in a report, a CSV file or an alert.

    That is a summary without its arbitrary arguments or, with `in_full` (--full-commands), all of it with secrets
    masked.
    """
    if not command:
        return None
    return _masked_again(command) if in_full else _summary(command)


@lru_cache(maxsize=1024)
def _summary(command: str) -> str:
    """Return, say, `python train.py --batch-size 32 …`. The dots at the end stand for what is left out."""
    words = _masked_again(command).split()  # a script that is quoted, as after `bash -c`, is split too
    kept = [*_program_and_script(words), *_settings(words)]
    return " ".join(kept if len(kept) == len(words) else [*kept, LEFT_OUT])


@lru_cache(maxsize=1024)
def _masked_again(command: str) -> str:
    """Mask a recorded command, which an earlier gputop may have masked less well."""
    return mask_command(words_of(command))


def _program_and_script(words: Sequence[str]) -> list[str]:
    """Return a command's program, and the subcommands, modules and scripts that it runs, without their folders."""
    program = os.path.basename(words[0]).removesuffix(":") if words else ""
    if not _FILE_NAME.fullmatch(program) or "=" in words[0] or "://" in words[0]:
        return []
    kept = [program]
    for previous, word in pairwise(words):
        if word in _SUBCOMMANDS and os.path.basename(previous) == kept[-1]:
            kept.append(word)
        elif word == "-c" or not _runs_another_program(kept):
            break  # what follows is code, or the script's own arguments
        elif previous == "-m" and _MODULE.fullmatch(word):
            kept += [previous, word]
        elif _is_script(word) and _FILE_NAME.fullmatch(os.path.basename(word)):
            kept.append(os.path.basename(word))
    return kept


def _runs_another_program(words: Sequence[str]) -> bool:
    """Return whether these words end with an interpreter, a launcher, or a launcher's subcommand such as `uv run`."""
    last_words = words[-2:] if words[-1] in _SUBCOMMANDS else words[-1:]
    return bool(_INTERPRETER.fullmatch(words[-1])) or any(map(_LAUNCHER.fullmatch, last_words))


def _is_script(word: str) -> bool:
    """Return whether the word is the path of a script, or of an installed command such as .venv/bin/vllm."""
    if word.startswith("-") or re.search("[=:?]", word):  # an option, an assignment or a URL
        return False
    is_installed = os.path.basename(os.path.dirname(word)) == "bin" and word.startswith(("/", "."))
    return is_installed or word.endswith(_SCRIPT_ENDINGS)


def _settings(words: Sequence[str]) -> list[str]:
    """Return the options that gputop understands, such as a batch size, with their values.

    A prefix such as `data.` in `data.batch_size=8` is dropped, since it could be private.
    """
    kept = []
    for word, next_word in pairwise([*words, ""]):
        name, equals, value = word.partition("=")
        option = name.rpartition(".")[2] + equals + value
        if commandline.is_setting(f"{option} {next_word}"):
            kept += [option, next_word]
        elif commandline.is_setting(option):
            kept.append(option)
    return kept
