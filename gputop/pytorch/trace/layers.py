"""A model's repeated layers, and how a peak follows from traces of a few of them."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gputop.estimate.memory.peak import Memory
from gputop.pytorch.trace.meter import Moment

LONGEST_PERIOD = 8  # of a pattern, such as five layers with a window and one without


class Stack(NamedTuple):
    """A model's repeated layers, and the ModuleList or Sequential that holds them."""

    container: Any
    layers: list[Any]

    @property
    def parameters(self) -> int:
        """Return the number of parameters in the layers."""
        return sum(parameter.numel() for layer in self.layers for parameter in layer.parameters())


def find_stacks(module: Any) -> list[Stack]:
    """Return the outermost lists of repeated layers in a module, the one with the most parameters first."""
    if layers := _repeated_children(module):
        return [Stack(module, layers)]
    nested = (stack for child in module.children() for stack in find_stacks(child))
    return sorted(nested, key=lambda stack: -stack.parameters)


def _repeated_children(module: Any) -> list[Any]:
    """Return the children of a ModuleList or Sequential that are of its commonest class, if there are several."""
    if isinstance(module, torch.nn.ModuleList):
        blocks = list(module.children())
    elif isinstance(module, torch.nn.Sequential):  # a lone Linear or activation in it is not a block
        blocks = [child for child in module.children() if any(child.children())]
    else:
        return []
    if not blocks:
        return []
    [(commonest, count)] = Counter(map(type, blocks)).most_common(1)
    if count < 2 or commonest is torch.nn.ModuleList:
        return []
    return [block for block in blocks if type(block) is commonest]


def choose_depths(stack: Stack, layer_types: Sequence[Any], min_depth: int) -> tuple[int, int] | None:
    """Choose two small numbers of layers from which the memory of all the layers can be extrapolated, or None.

    Layers may repeat in a pattern, such as five with a sliding window and one without. The two depths are one period of
    that pattern apart, and a whole number of periods short of the full depth. None means that there is no such pair, or
    that tracing both would save nothing. Layers match if their weights have the same shapes and their `layer_types` are
    equal.
    """
    count = len(stack.layers)
    signatures = [
        ([parameter.shape for parameter in layer.parameters()], kind)
        for layer, kind in zip(stack.layers, itertools.chain(layer_types, itertools.repeat(None)))
    ]
    # A pair will do if every layer beyond the shorter depth is like the one a period before it.
    candidates = [
        (short, short + period)
        for period in range(1, LONGEST_PERIOD + 1)
        for short in range(max(period + 1, min_depth), (count - period + 1) // 2)
        if (count - short) % period == 0 and signatures[short - period : -period] == signatures[short:]
    ]
    return min(candidates, key=sum, default=None)


@contextlib.contextmanager
def shortened(stack: Stack, depth: int) -> Iterator[None]:
    """Within the block, remove all but the first `depth` layers from the stack's container."""
    all_children, dropped = stack.container._modules, set(stack.layers[depth:])
    stack.container._modules = dict(
        zip(all_children, (child for child in all_children.values() if child not in dropped))
    )
    try:
        yield
    finally:
        stack.container._modules = all_children


def _matching_prefix(short: Iterable[Moment], long: Iterable[Moment]) -> list[tuple[Memory, Memory]]:
    """Pair the memory in use after each allocation of two traces, for as long as their operators and sizes match."""
    pairs = []
    for in_short, in_long in zip(short, long):
        if (in_short.operator, in_short.size_bytes) != (in_long.operator, in_long.size_bytes):
            break
        pairs.append((in_short.memory, in_long.memory))
    return pairs


def _extrapolate(short: Memory, long: Memory, periods: int) -> Memory:
    """Extrapolate each category of memory linearly: add the growth from `short` to `long` another `periods` times."""
    return Memory(*(after + (after - before) * periods for before, after in zip(short, long)))


def extrapolate_peak(
    short: Sequence[Moment], long: Sequence[Moment], period: int, periods: int, layers_left_out: int
) -> Memory | None:
    """Return the peak memory of one phase, such as the backward pass, in the full model, from two shortened ones.

    `short` and `long` list the memory after each allocation, in models that are `period` layers apart. The full model
    has `periods` times that many layers more than `long`. Return None if the layers do not all do the same work.

    The peak is not linear in the depth: a shallow model has it at the loss, and a deep one at its last gradient. The
    memory at any one allocation is linear, though. So the allocations are paired from both ends, and each pair is
    extrapolated. The last `layers_left_out` layers of each run of pairs are dropped, because there the short trace's
    final layer is paired with one from the middle of the long trace.
    """
    from_start = _matching_prefix(short, long)
    from_end = _matching_prefix(reversed(short), reversed(long))
    moments_per_layer = (len(long) - len(short)) // period
    if len(from_start) + len(from_end) < len(short) + moments_per_layer:
        return None
    candidates = []
    for pairs in (from_start, from_end):
        usable = max(len(pairs) - layers_left_out * moments_per_layer, 1)
        candidates += [_extrapolate(in_short, in_long, periods) for in_short, in_long in pairs[:usable]]
    return max(candidates, key=sum)
