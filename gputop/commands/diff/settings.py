"""How a run was set up, and where the set-ups of two runs differ."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.commands.diff.chosen_job import ChosenJob
from gputop.render.job_settings import LABELS, Value, read_settings
from gputop.units import GIB

HARDWARE_SETTINGS = ("gpu", "gpu_memory_gib", "gpu_count")
EFFICIENCY_SETTINGS = ("batch_size", "precision")  # these change how much work a second of GPU time does
# These change what a sample is.
MODEL_SETTINGS = ("workload", "parameters", "trainable_parameters", "sample_shape", "model", "seq_len")
_RUN_LENGTH_FLAG = re.compile(r"epoch|(?:max|num|train|total)\w*?[-_](?:step|iter|sample|token)|--(?:step|iter)")

Settings = Mapping[str, Value]  # by the names in LABELS


class Difference(NamedTuple):
    """One setting's value in each run. For the command, each value is only the words that the other lacks."""

    name: str
    a: Value
    b: Value

    @property
    def label(self) -> str:
        return LABELS[self.name]


def settings_without_probe(session: Session, chosen: ChosenJob, power_limit_w: int | None) -> dict[str, Value]:
    """Return a run's set-up as seen from outside: its hardware, and what its settings or the user state."""
    tracks = [track for track in session.tracks if track.index in chosen.gpus]
    gpu_names = {track.label for track in tracks if track.card or track.gpu.device.name}
    sizes_bytes = filter(None, (track.gpu.device.memory_total_bytes for track in tracks))
    of_job = _job_settings(chosen.job) if chosen.job else {}
    return {
        "gpu": ", ".join(sorted(gpu_names)) or None,
        "gpu_memory_gib": min((round(size / GIB) for size in sizes_bytes), default=None),
        "gpu_count": len(tracks) or None,
        "host": session.host.name,
        "driver": session.host.driver,
        "cuda": session.host.cuda,
        "power_limit_w": power_limit_w,
        **of_job,
        "batch_size": session.origin.batch_size or of_job.get("batch_size"),
        "precision": session.origin.precision or of_job.get("precision"),
        **{name: of_job.get(name) for name in ("workers", "git_commit", "command")},
    }


def _job_settings(job: Job) -> Settings:
    """Return a job's settings, commit and command. Workers are counted if no setting gives them."""
    workers = job.settings.value("workers")
    if workers is None:
        workers = max((usage.workers for usage in job.usage.values() if usage.workers is not None), default=None)
    return {
        **read_settings(job),
        "workers": workers,
        "git_commit": next((process.git_commit for process in job.processes if process.git_commit), None),
        "command": next(iter(job.commands), None),
    }


def _arguments(command: str) -> list[str]:
    """Split a command into its arguments, with each flag joined to its value as "--flag value"."""
    arguments: list[str] = []
    for word in command.split():
        follows_bare_flag = arguments and arguments[-1].startswith("-") and " " not in arguments[-1]
        if re.match(r"--?[A-Za-z]", word):
            arguments.append(word.replace("=", " ", 1))
        elif follows_bare_flag:
            arguments[-1] += f" {word}"
        else:
            arguments.append(word)
    return arguments


def _arguments_only_in(command: str, other_command: str) -> str:
    """Return the arguments of a command that the other lacks. Their order, and "=" after a flag, do not count."""
    other_arguments = set(_arguments(other_command))
    return " ".join(argument for argument in _arguments(command) if argument not in other_arguments)


def _is_redundant(name: str, a: Settings, b: Settings) -> bool:
    """Return whether a difference in this setting would only repeat a difference in another setting."""
    if name == "gpu_memory_gib":  # it is only there to tell apart cards that have no name
        return bool(a["gpu"] and b["gpu"])
    if name == "trainable_parameters":
        return all(settings.get(name) == settings.get("parameters") for settings in (a, b))
    return False


def differences(a: Settings, b: Settings, both_probed: bool = False) -> list[Difference]:
    """Return the settings that are known to differ between two runs. One that only one run records is left out.

    The exception is a batch size or precision that only one of two command lines gives: the other used its default.
    That does not apply if `both_probed`, where the settings were measured inside both jobs.
    """
    both_have_commands = a["command"] and b["command"]
    known_differences = []
    for name in LABELS:
        in_a, in_b = a.get(name), b.get(name)
        if name == "command" and both_have_commands:
            in_a, in_b = _arguments_only_in(str(in_a), str(in_b)), _arguments_only_in(str(in_b), str(in_a))
        absence_is_default = name in EFFICIENCY_SETTINGS and both_have_commands and not both_probed
        is_known = absence_is_default or (in_a is not None and in_b is not None)
        if is_known and in_a != in_b and not _is_redundant(name, a, b):
            known_differences.append(Difference(name, in_a, in_b))
    return known_differences


def run_length_differs(setup: Sequence[Difference]) -> bool:
    """Return whether the commands differ in a flag that sets how long the job runs, such as --epochs."""
    return any(name == "command" and _RUN_LENGTH_FLAG.search(f"{a} {b}") for name, a, b in setup)
