"""A model's repeated layers, and how a peak follows from traces of a few of them."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gputop.estimate.memory.peak import Memory
from gputop.pytorch.trace.meter import Moment

LONGEST_PERIOD = 8  # of a pattern, such as five layers with a window and one without


class Stack(NamedTuple):
    container: Any
    layers: list[Any]

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for layer in self.layers for parameter in layer.parameters())


def stacks(module: Any) -> list[Stack]:
    """The outermost lists of blocks of one class, the largest first."""
    children = list(module.children())
    if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
        blocks = [child for child in children if any(child.children()) or isinstance(module, torch.nn.ModuleList)]
        for kind, count in Counter(map(type, blocks)).most_common(1):
            if count > 1 and kind is not torch.nn.ModuleList:
                return [Stack(module, [block for block in blocks if type(block) is kind])]
    return sorted((stack for child in children for stack in stacks(child)), key=lambda stack: -stack.parameters)


def depths(stack: Stack, kinds: Sequence[Any], fewest: int) -> tuple[int, int] | None:
    """Two numbers of layers, a period apart, from which the whole follows; None if that would save nothing."""
    count = len(stack.layers)
    looks = [
        ([parameter.shape for parameter in layer.parameters()], kind)
        for layer, kind in zip(stack.layers, itertools.chain(kinds, itertools.repeat(None)))
    ]
    found = [
        (short, short + period)
        for period in range(1, LONGEST_PERIOD + 1)
        for short in range(max(period + 1, fewest), (count - period + 1) // 2)
        if (count - short) % period == 0 and looks[short - period : -period] == looks[short:]
    ]
    return min(found, key=sum, default=None)


@contextlib.contextmanager
def shortened(stack: Stack, depth: int) -> Iterator[None]:
    whole, dropped = stack.container._modules, set(stack.layers[depth:])
    stack.container._modules = dict(zip(whole, (child for child in whole.values() if child not in dropped)))
    try:
        yield
    finally:
        stack.container._modules = whole


def _alike(pair: tuple[Moment, Moment]) -> bool:
    return pair[0][:2] == pair[1][:2]


def extended(
    short: Sequence[Moment], long: Sequence[Moment], period: int, periods: int, left_out: int
) -> Memory | None:
    """The peak of a phase, so many periods deeper than `long`; None if the layers do not repeat their work.

    The peak is no straight line in the depth: a shallow model has it at the loss, and a deep one at its last
    gradient. Each moment is one, though. So the moments are paired from both ends, and each is extended by itself.
    """
    from_start = list(itertools.takewhile(_alike, zip(short, long)))
    from_end = list(itertools.takewhile(_alike, zip(reversed(short), reversed(long))))
    layer = (len(long) - len(short)) // period  # in moments
    if len(from_start) + len(from_end) < len(short) + layer:
        return None
    # So many layers at the far end are left out, as the last of them is paired with one from the middle.
    paired = [pair for each in (from_start, from_end) for pair in each[: max(len(each) - left_out * layer, 1)]]
    pairs = ((before.memory, after.memory) for before, after in paired)
    return max((Memory(*(b + (b - a) * periods for a, b in zip(*pair))) for pair in pairs), key=sum)
