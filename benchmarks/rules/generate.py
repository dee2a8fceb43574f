"""Session N of a seed is always the same, whichever others are made."""

from collections.abc import Iterator
from random import Random
from typing import NamedTuple

from benchmarks.rules import hardware_faults, healthy, job_faults, poor_choices, sensors
from benchmarks.rules.stage import Draw, Kind, Stage, Truth
from gputop.samples import Sample

SESSIONS = 540
FAULTY = (*hardware_faults.KINDS, *job_faults.KINDS, *poor_choices.KINDS)  # a kind listed twice is made twice as often


def name_of(kind: Kind) -> str:
    return kind.__name__.replace("_", "-")


KIND_NAMES = sorted({name_of(kind) for kind in (*healthy.KINDS, *FAULTY)})


class Simulated(NamedTuple):
    """One generated session, with the advice that it should get."""

    seed: int
    number: int
    kind: str
    stage: Stage
    truth: Truth

    def samples(self) -> Iterator[Sample]:
        return sensors.samples(self.stage, f"sensors {self.seed} {self.number}")


def plan(number: int) -> tuple[Kind, bool]:
    """Return the kind of session `number`, and whether it has counters if its card can.

    Every third session is healthy. The kinds take turns, and every other round has counters.
    """
    trio, place = divmod(number, 3)
    kinds, turn = (FAULTY, 2 * trio + place - 1) if place else (healthy.KINDS, trio)
    return kinds[turn % len(kinds)], turn // len(kinds) % 2 == 1


def generate(seed: int, number: int) -> Simulated:
    """Return session `number` of a seed."""
    kind, counters = plan(number)
    return Simulated(seed, number, name_of(kind), *kind(Draw(Random(f"{seed} {number}"), counters)))
