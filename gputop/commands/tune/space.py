"""A command's placeholders, and the values that each may take."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from math import isqrt, log
from typing import NamedTuple

from gputop.privacy.redact import mask_words, printable

BATCH, ACCUMULATION = "batch", "accum"
NAME_PATTERN = r"[A-Za-z_][\w.-]*"
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({NAME_PATTERN})\}}")  # ${NAME} is a shell's or Hydra's
FIRST_BATCH = 32
MAX_WORKERS = 32
BF16_COMPUTE_CAPABILITY = 8  # Ampere

Variant = tuple[int, ...]  # for each placeholder other than {batch}, the index of its value


class Setting(NamedTuple):
    """A value for every placeholder. Settings sort from small to large. Without a {batch}, the batch is 1."""

    batch: int
    variant: Variant = ()  # for each placeholder other than {batch}, the index of its value


class Choices(NamedTuple):
    """A placeholder other than {batch}, with the values to try."""

    name: str
    values: tuple[str, ...]
    is_numeric: bool = False  # then the values are sorted, and neighbours are expected to run alike

    @classmethod
    def of(cls, name: str, values: Sequence[str]) -> "Choices":
        """Return the choices without repeats, and in rising order if they are all numbers."""
        distinct = tuple(dict.fromkeys(values))
        if all(re.fullmatch(r"-?\d+(\.\d+)?", value) for value in distinct):
            return cls(name, tuple(sorted(distinct, key=float)), is_numeric=True)
        return cls(name, distinct)


class SearchSpace(NamedTuple):
    """All the settings that the search may try."""

    batches: tuple[int, ...] = ()  # rising; empty if the command has no {batch}
    others: tuple[Choices, ...] = ()  # the placeholders other than {batch}
    first_batch: int | None = None  # the user's --batch
    samples_per_rank: int | None = None  # with --global-batch, one rank's part of it. Every batch divides this

    @property
    def names(self) -> list[str]:
        """The names of the placeholders that are filled in, the batch first."""
        other_names = [choices.name for choices in self.others]
        accumulation = [ACCUMULATION] if self.samples_per_rank else []
        return [BATCH, *accumulation, *other_names] if self.batches else other_names

    @property
    def first_setting(self) -> Setting:
        """The setting to start with: the user's --batch, or else a modest batch size.

        Each other placeholder gets its middle value if its values are numbers, and otherwise its first.
        """
        batches = self.batches or (1,)
        wanted_batch = self.first_batch or min(FIRST_BATCH, batches[-1] / 4)
        variant = tuple(len(choices.values) // 2 if choices.is_numeric else 0 for choices in self.others)
        return Setting(nearest_batch(batches, wanted_batch), variant)

    def values(self, setting: Setting) -> dict[str, str]:
        """Return the text that replaces each placeholder in this setting, by name."""
        others = {choices.name: choices.values[index] for choices, index in zip(self.others, setting.variant)}
        if self.samples_per_rank:
            others = {ACCUMULATION: str(self.samples_per_rank // setting.batch), **others}
        return {BATCH: str(setting.batch), **others} if self.batches else others

    def label(self, setting: Setting) -> str:
        """Return words such as "batch 64, precision bf16"."""
        return ", ".join(f"{name} {value}" for name, value in self.values(setting).items())

    def neighbours(self, variant: Variant) -> Iterator[Variant]:
        """Yield the variant itself, and then each that differs from it in one placeholder.

        A variant has the index of the chosen value for each placeholder other than {batch}.
        """
        yield variant
        for position, choices in enumerate(self.others):
            for index in range(len(choices.values)):
                if index != variant[position]:
                    yield (*variant[:position], index, *variant[position + 1 :])


def nearest_batch(batches: Sequence[int], wanted: float) -> int:
    """Return the batch size that is nearest to `wanted` by ratio."""
    return min(batches, key=lambda batch: abs(log(batch / wanted)))


def placeholders(command: Sequence[str]) -> list[str]:
    """Return the name of each {placeholder} in a command, once, whether or not there are values for it."""
    return list(dict.fromkeys(name for word in command for name in _PLACEHOLDER.findall(word)))


def fill_placeholders(command: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Return the command with each {placeholder} replaced by its value. One that has no value stays as it is."""
    return [_PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), word) for word in command]


def shell_line(command: Sequence[str]) -> str:
    """Return a command as a line to paste into a shell, with secrets masked and control characters inside $'...'."""
    quoted = []
    for word in mask_words(command):
        if word.isprintable():
            quoted.append(shlex.quote(word))
        else:
            escaped = printable(word.replace("\\", "\\\\").replace("'", "\\'"))
            quoted.append(f"$'{escaped}'")
    return " ".join(quoted)


def round_batches(low: int, high: int) -> tuple[int, ...]:
    """Return both ends and the round batch sizes between them: four for each doubling up to 64, and eight after it."""
    batches, batch = {low, high}, 1
    while batch < high:
        if batch > low:
            batches.add(batch)
        power_of_two = 1 << (batch.bit_length() - 1)  # the largest that is not over `batch`
        steps_per_doubling = 4 if batch < 64 else 8
        batch += max(power_of_two // steps_per_doubling, 1)
    return tuple(sorted(batches))


def divisors(number: int) -> set[int]:
    """Return every whole number that divides `number`."""
    small = [divisor for divisor in range(1, isqrt(number) + 1) if number % divisor == 0]
    return {*small, *(number // divisor for divisor in small)}


def default_workers(cores: float) -> list[str]:
    """Return the values for {workers}: 0, the powers of two up to the number of cores, and that number."""
    most = min(max(int(cores), 1), MAX_WORKERS)
    powers_of_two = [2**power for power in range(most.bit_length())]
    return [str(count) for count in sorted({0, *powers_of_two, most})]


def default_precisions(compute_capability: float | None) -> list[str]:
    """Return the values for {precision}. Without a GPU they include bf16, which is what a CPU autocasts to."""
    if compute_capability is None or compute_capability >= BF16_COMPUTE_CAPABILITY:
        return ["fp32", "bf16"]
    return ["fp32", "fp16"]
