"""Explain why no probe reported from a command. A cause is given only if the command or its processes showed it."""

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
_REMOTE_LAUNCHERS = ("docker", "podman", "ssh", "sudo", "sbatch", "srun", "kubectl")
_KEEP_PYTHONPATH = "Add to it instead, as in PYTHONPATH=$PYTHONPATH:src"


class PythonProcess(NamedTuple):
    """A Python process that the command was seen to run."""

    pid: int
    has_torch: bool
    obstacle: str | None  # what kept gputop's step-timing probe from loading into it, if anything


def starts_python(command: Sequence[str]) -> bool:
    """Return whether any word of a command is a Python interpreter, a Python script or a PyTorch launcher."""
    return any(_STARTS_PYTHON.fullmatch(os.path.basename(word)) for word in command)


def python_processes(command_pid: int) -> list[PythonProcess]:
    """List the Python processes among the command and its descendants, as they are now."""
    import psutil  # imported late, because the command's start waits for this file's imports

    pythons = []
    with contextlib.suppress(psutil.Error):
        command = psutil.Process(command_pid)
        for process in (command, *command.children(recursive=True)):
            with contextlib.suppress(OSError, psutil.Error):
                argv, environment = process.cmdline(), process.environ()
                # Skip a process that has just ended: it shows an empty environment, and its command line has changed
                # when read again. Also skip the command between fork and exec, while it is still a copy of gputop.
                is_trustworthy = argv == process.cmdline() and argv != psutil.Process().cmdline()
                if argv and is_trustworthy and _INTERPRETER.fullmatch(os.path.basename(argv[0])):
                    has_torch = b"libtorch" in Path(f"/proc/{process.pid}/maps").read_bytes()
                    pythons.append(PythonProcess(process.pid, has_torch, _probe_obstacle(argv, environment)))
    return pythons


def _probe_obstacle(argv: Sequence[str], environment: Mapping[str, str]) -> str | None:
    """Return what keeps gputop's probe from loading into a Python process, as words to follow its name, or None.

    The probe is imported at start-up from SITE on PYTHONPATH, and writes to the folder that GPUTOP_FEED names.
    """
    if flag := _skipping_flag(argv):
        return f"was started with -{flag}, which skips it"
    if str(SITE) not in environment.get("PYTHONPATH", "").split(os.pathsep):
        return f"was started with PYTHONPATH replaced or unset. {_KEEP_PYTHONPATH}"
    if not environment.get("GPUTOP_FEED"):
        return "was started without GPUTOP_FEED. Pass that variable on"
    return None


def _skipping_flag(argv: Sequence[str]) -> str | None:
    """Return "I", "E" or "S" if Python was given that flag, which keeps it from importing gputop's sitecustomize."""
    flags = takewhile(lambda word: word.startswith("-") and word not in ("-c", "-m"), argv[1:])
    return next((match[1] for match in map(_SKIPS_THE_PROBE.fullmatch, flags) if match), None)


def _cause_in_command(command: Sequence[str]) -> str | None:
    """Return why gputop's probe cannot load into the job, if the command shows it, as with `docker` or `python -I`."""
    program = os.path.basename(command[0])
    if program in _REMOTE_LAUNCHERS:
        return f"it does not pass through {program}. Put `gputop run` on the other side"
    if program == "env":
        env_arguments = takewhile(lambda word: word.startswith("-") or "=" in word, command[1:])
        if any(word in ("-i", "-") or word.startswith("PYTHONPATH=") for word in env_arguments):
            return "the command replaces PYTHONPATH. Set variables before `gputop run`"
    flag = _skipping_flag(command) if _INTERPRETER.fullmatch(program) else None
    return f"python -{flag} skips it" if flag else None


def why_no_probe(command: Sequence[str], processes: Sequence[PythonProcess] = ()) -> str:
    """Return a sentence on why gputop's probe inside the job reported no training steps.

    `processes` are the Python processes that the command ran. If some loaded PyTorch, only those are looked at.
    """
    if cause := _cause_in_command(command):
        return f"The probe was not attached: {cause}."
    with_torch = [process for process in processes if process.has_torch]
    for process in reversed(with_torch or processes):
        if process.obstacle:
            return f"The probe was not attached: Python process {process.pid} {process.obstacle}."
    if with_torch:
        return "No steps were reported: PyTorch was loaded, but the probe saw no model being called."
    return "No steps were reported, and gputop saw no process load PyTorch. It can miss one that runs only briefly."
