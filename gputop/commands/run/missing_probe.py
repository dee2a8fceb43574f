"""Why no probe reported from a command. A cause is given only if it was seen, in the command or in its processes."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from gputop.pytorch.inject import SITE

_INTERPRETER = re.compile(r"(?:python|pypy)[\d.]*t?")
_STARTS_PYTHON = re.compile(rf"{_INTERPRETER.pattern}|torchrun|accelerate|deepspeed|.*\.py")
_SKIPS_THE_PROBE = re.compile(r"-[bBdiOPqRsuvx]*([IES])\w*")
_RUN_ELSEWHERE = ("docker", "podman", "ssh", "sudo", "sbatch", "srun", "kubectl")
_KEEP_PYTHONPATH = "Add to it instead, as in PYTHONPATH=$PYTHONPATH:src"


class PythonProcess(NamedTuple):
    """A Python process that the command was seen to run."""

    pid: int
    has_torch: bool
    obstacle: str | None  # what kept the probe out of it


def is_python(words: Sequence[str]) -> bool:
    return any(_STARTS_PYTHON.fullmatch(os.path.basename(word)) for word in words)


def python_processes(command_pid: int) -> list[PythonProcess]:
    """List the Python processes among the command and its descendants, as they are now."""
    import psutil  # this file is on the way to the command's start

    found = []
    with contextlib.suppress(psutil.Error):
        command = psutil.Process(command_pid)
        for process in (command, *command.children(recursive=True)):
            with contextlib.suppress(OSError, psutil.Error):
                words, environment = process.cmdline(), process.environ()
                # Until it has started its program, the command is a copy of gputop. One that has just ended shows an
                # empty environment, and then no words either.
                is_itself = words == process.cmdline() and words != psutil.Process().cmdline()
                if words and is_itself and _INTERPRETER.fullmatch(os.path.basename(words[0])):
                    has_torch = b"libtorch" in Path(f"/proc/{process.pid}/maps").read_bytes()
                    found.append(PythonProcess(process.pid, has_torch, _obstacle(words, environment)))
    return found


def _obstacle(words: Sequence[str], environment: Mapping[str, str]) -> str | None:
    if flag := _skipping_flag(words):
        return f"was started with -{flag}, which skips it"
    if str(SITE) not in environment.get("PYTHONPATH", "").split(os.pathsep):
        return f"was started with PYTHONPATH replaced or unset. {_KEEP_PYTHONPATH}"
    if not environment.get("GPUTOP_FEED"):
        return "was started without GPUTOP_FEED. Pass that variable on"
    return None


def _skipping_flag(words: Sequence[str]) -> str | None:
    """Return the letter of the interpreter's flag that keeps it from importing the probe, if it has one."""
    flags = takewhile(lambda word: word.startswith("-") and word not in ("-c", "-m"), words[1:])
    return next((found[1] for found in map(_SKIPS_THE_PROBE.fullmatch, flags) if found), None)


def _cause_in_command(words: Sequence[str]) -> str | None:
    program = os.path.basename(words[0])
    if program in _RUN_ELSEWHERE:
        return f"it does not pass through {program}. Put `gputop run` on the other side"
    if program == "env":
        own_words = list(takewhile(lambda word: word.startswith("-") or "=" in word, words[1:]))
        if any(word in ("-i", "-") or word.startswith("PYTHONPATH=") for word in own_words):
            return "the command replaces PYTHONPATH. Set variables before `gputop run`"
    flag = _skipping_flag(words) if _INTERPRETER.fullmatch(program) else None
    return f"python -{flag} skips it" if flag else None


def why_no_probe(words: Sequence[str], seen: Sequence[PythonProcess] = ()) -> str:
    """Return a sentence on why the command's steps are missing. Processes that loaded PyTorch explain it best."""
    suspects = [process for process in seen if process.has_torch] or seen
    hindered = next((process for process in reversed(suspects) if process.obstacle), None)
    cause = _cause_in_command(words) or (hindered and f"Python process {hindered.pid} {hindered.obstacle}")
    if cause:
        return f"The probe was not attached: {cause}."
    if any(process.has_torch for process in seen):
        return "No steps were reported: PyTorch was loaded, but its probe told of no call of a model."
    return "No steps were reported, and gputop saw no process load PyTorch. It can miss one that runs only briefly."
