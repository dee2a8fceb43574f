"""How a run was set up, and where two differ."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gputop.advisor.session.session import Session
from gputop.commandline import batch_option, stated_precision, workers_option
from gputop.commands.diff.chosen_job import ChosenJob
from gputop.commands.diff.trace import Slot
from gputop.render.job_settings import LABELS, Value
from gputop.units import GIB

HARDWARE = ("gpu", "gpu_memory_gib", "gpu_count")
WORK = ("batch_size", "precision")  # with another of these, a second of GPU time does another amount of work
MODEL = ("workload", "parameters", "trainable_parameters", "sample_shape")  # and with these, a sample does
_AMOUNT = re.compile(r"epoch|(?:max|num|train|total)\w*?[-_](?:step|iter|sample|token)|--(?:step|iter)")


class Difference(NamedTuple):
    name: str
    a: Value  # of a command, only the words that the other lacks
    b: Value

    @property
    def label(self) -> str:
        return LABELS[self.name]


def settings_of(session: Session, subject: ChosenJob, slot: Slot | None) -> dict[str, Value]:
    """`slot` is one from the part that is compared, as a power limit can change."""
    job, origin = subject.job, session.origin
    tracks = [track for track in session.tracks if track.index in subject.gpus]
    sizes = [track.gpu.device.memory_total_bytes for track in tracks]
    limits = [slot.gpus[index].power_limit_w for index in subject.gpus if index in slot.gpus] if slot else []

    def stated(option: Callable[[str], tuple[str, int] | None]) -> int | None:
        found = job.from_commands(option) if job else None
        return found[1] if found else None

    workers = stated(workers_option)
    if workers is None and job:
        workers = max((usage.workers for usage in job.usage.values() if usage.workers is not None), default=None)
    return {
        "gpu": ", ".join(sorted({track.label for track in tracks if track.card or track.gpu.device.name})) or None,
        "gpu_memory_gib": min((round(size / GIB) for size in sizes if size), default=None),
        "gpu_count": len(tracks) or None,
        "host": session.host.name,
        "driver": session.host.driver,
        "cuda": session.host.cuda,
        "power_limit_w": min((round(limit) for limit in limits if limit), default=None),
        "batch_size": origin.batch_size or stated(batch_option),
        "precision": origin.precision or (job.from_commands(stated_precision) if job else None),
        "workers": workers,
        "git_commit": next(filter(None, (each.git_commit for each in job.processes)), None) if job else None,
        "command": next(iter(job.commands), None) if job else None,
    }


def _arguments(command: str) -> list[str]:
    """Each flag with its values, and each other word, so that their order and `=` make no difference."""
    found: list[str] = []
    for word in command.split():
        if re.match(r"--?[A-Za-z]", word):
            found.append(word.replace("=", " ", 1))
        elif found and found[-1].startswith("-") and " " not in found[-1]:
            found[-1] += f" {word}"
        else:
            found.append(word)
    return found


def differences(a: Mapping[str, Value], b: Mapping[str, Value], measured: bool = False) -> list[Difference]:
    """What only one run records is not known to differ. A flag that only one command has is."""
    found = []
    for name in LABELS:
        ours, theirs = a.get(name), b.get(name)
        if name == "command" and ours and theirs:
            words = _arguments(str(ours)), _arguments(str(theirs))
            ours, theirs = (" ".join(_lacking(one, other)) for one, other in (words, words[::-1]))
        if name == "gpu_memory_gib" and a["gpu"] and b["gpu"]:  # it only tells cards apart that have no name
            continue
        if name == "trainable_parameters" and (ours, theirs) == (a.get("parameters"), b.get("parameters")):
            continue
        by_default = name in WORK and not measured and a["command"] and b["command"]
        if ours != theirs and (by_default or None not in (ours, theirs)):
            found.append(Difference(name, ours, theirs))
    return found


def _lacking(words: Sequence[str], others: Sequence[str]) -> list[str]:
    known = set(others)
    return [word for word in words if word not in known]


def amount_of_work_differs(found: Sequence[Difference]) -> bool:
    return any(each.name == "command" and _AMOUNT.search(f"{each.a} {each.b}") for each in found)
