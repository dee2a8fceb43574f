"""A command's placeholders, and the values that each may take."""

import re
from collections.abc import Iterator, Mapping, Sequence
from math import log
from typing import NamedTuple

BATCH = "batch"
NAME = r"[A-Za-z_][\w.-]*"
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({NAME})\}}")  # ${NAME} is a shell's or Hydra's
FIRST_BATCH = 32
MOST_WORKERS = 32


class Setting(NamedTuple):
    """Settings sort from small to large. Where the command has no {batch}, the batch is 1."""

    batch: int
    variant: tuple[int, ...] = ()  # for each other placeholder, the index of its value


class Choices(NamedTuple):
    name: str
    values: tuple[str, ...]
    ordered: bool = False  # they are numbers, so neighbours run alike

    @classmethod
    def of(cls, name: str, values: Sequence[str]) -> "Choices":
        distinct = tuple(dict.fromkeys(values))
        if all(re.fullmatch(r"-?\d+(\.\d+)?", value) for value in distinct):
            return cls(name, tuple(sorted(distinct, key=float)), ordered=True)
        return cls(name, distinct)


class Space(NamedTuple):
    batches: tuple[int, ...] = ()  # rising
    others: tuple[Choices, ...] = ()
    first_batch: int | None = None

    @property
    def names(self) -> list[str]:
        return [BATCH] * bool(self.batches) + [choices.name for choices in self.others]

    @property
    def first(self) -> Setting:
        """A modest batch, the middle one of numbers, and the first of words."""
        batches = self.batches or (1,)
        wanted = self.first_batch or min(FIRST_BATCH, batches[-1] / 4)
        variant = tuple(len(choices.values) // 2 * choices.ordered for choices in self.others)
        return Setting(min(batches, key=lambda batch: abs(log(batch / wanted))), variant)

    def values(self, setting: Setting) -> dict[str, str]:
        others = [choices.values[index] for choices, index in zip(self.others, setting.variant)]
        return dict(zip(self.names, [str(setting.batch)] * bool(self.batches) + others))

    def label(self, setting: Setting) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.values(setting).items())

    def around(self, variant: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        """It, and those that differ from it in one placeholder."""
        yield variant
        for at, choices in enumerate(self.others):
            yield from ((*variant[:at], i, *variant[at + 1 :]) for i in range(len(choices.values)) if i != variant[at])


def placeholders(words: Sequence[str]) -> list[str]:
    """Everything that looks like one. Those that are given no values stay as they are."""
    return list(dict.fromkeys(name for word in words for name in _PLACEHOLDER.findall(word)))


def filled(words: Sequence[str], values: Mapping[str, str]) -> list[str]:
    return [_PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), word) for word in words]


def batch_ladder(low: int, high: int) -> tuple[int, ...]:
    """Both ends, and round numbers between: multiples of 8 from 32 on, and from 64 on at most an eighth apart."""
    ladder, batch = {low, high}, 1
    while batch < high:
        ladder |= {batch} if batch > low else set()
        octave = 1 << (batch.bit_length() - 1)
        batch += max(octave // (4 if batch < 64 else 8), 1)
    return tuple(sorted(ladder))


def usual_workers(cores: float) -> list[str]:
    most = min(max(int(cores), 1), MOST_WORKERS)
    return [str(n) for n in sorted({0, most, *(2**power for power in range(most.bit_length()))})]


def usual_precisions(compute_capability: float | None) -> list[str]:
    """A CPU's autocast is to bf16."""
    if compute_capability is None or compute_capability >= 8:
        return ["fp32", "bf16"]
    return ["fp32", "fp16"]
