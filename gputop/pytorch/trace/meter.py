"""Counts the bytes of every tensor from the operator that makes it until it is dropped."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from gputop.estimate.memory.peak import Memory

BLOCK_BYTES = 512  # CUDA's allocator rounds up to these
WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, KV_CACHE = range(5)  # Memory's fields


def _attention_scratch(gradient: Any, query: Any, key: Any, *_: Any) -> int:
    """The queries' gradient is summed in fp32, and grouped keys and values get theirs for each head first."""
    return int(query.numel() * 4 + (2 * query.nbytes if key.shape[1] < query.shape[1] else 0))


def _product_scratch(*factors: Any) -> int:
    """cuBLAS takes a matrix by rows or by columns, so one that is broadcast is copied."""
    return sum(each.nbytes for each in factors if 1 not in each.stride())


# What CUDA's kernels allocate for themselves while they run, given their arguments.
SCRATCH: dict[str, Callable[..., int]] = {
    "mm": _product_scratch,
    "_softmax_backward_data": lambda gradient, *_: gradient.nbytes,
    "_scaled_dot_product_flash_attention_backward": _attention_scratch,
    "_scaled_dot_product_efficient_attention_backward": _attention_scratch,
}
PRODUCTS = ("mm", "addmm", "bmm", "_grouped_mm")


class Moment(NamedTuple):
    """Just after an operator has allocated."""

    operator: str
    size_bytes: int
    memory: Memory


class Meter(TorchDispatchMode):  # type: ignore[misc]
    """A tensor's part can be named afterwards: only later is a product seen to have been a gradient."""

    def __init__(self, cuda: bool) -> None:
        super().__init__()
        self.phase = ""  # moments outside a phase are not kept
        self.flops = 0
        self._scratch = SCRATCH if cuda else {}
        self._live: dict[int, int] = {}  # a storage's id, to its place in the next two
        self._sizes: list[int] = []
        self._parts: list[int] = []
        self._packed: set[int] = set()
        self._events: list[tuple[int, str | None, str]] = []  # place, operator or None for its end, phase

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Two short cuts, which save a third of the time. An optimizer's scalars are its counts of steps.
        if operator is torch.ops.prim.device.default:
            return torch.device("cpu")
        name = operator.overloadpacket.__name__
        if name.startswith("_foreach_") and name.endswith("_") and any(tensor.ndim for tensor in args[0]):
            return None
        result = operator(*args, **(kwargs or {}))
        for made in result if isinstance(result, tuple | list) else [result]:
            if isinstance(made, torch.Tensor) and id(storage := made.untyped_storage()) not in self._live:
                self._live[id(storage)] = self._begin(storage.nbytes(), name)
                weakref.finalize(storage, self._drop, id(storage)).atexit = False
        scratch_bytes = self._scratch[name](*args) if name in self._scratch else 0
        if self._packed and name in PRODUCTS:  # a quantized matrix is unpacked for each product
            scratch_bytes += sum(arg.shape[-2:].numel() * arg.itemsize for arg in args if self.is_packed(arg))
        if scratch_bytes:
            self._events.append((self._begin(scratch_bytes, name), None, self.phase))
        if operator.overloadpacket in flop_registry:
            self.flops += flop_registry[operator.overloadpacket](*args, **(kwargs or {}), out_val=result)
        return result

    def _begin(self, size_bytes: int, operator: str) -> int:
        self._events.append((len(self._sizes), operator, self.phase))
        self._sizes.append(size_bytes)
        self._parts.append(OPTIMIZER if self.phase == "optimizer" else ACTIVATIONS)
        return len(self._sizes) - 1

    def _drop(self, storage: int) -> None:
        self._events.append((self._live.pop(storage), None, self.phase))

    def is_packed(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and self._live.get(id(tensor.untyped_storage())) in self._packed

    def name(self, tensors: Any, part: int) -> None:
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, torch.Tensor) and id(tensor.untyped_storage()) in self._live:
                self._parts[self._live[id(tensor.untyped_storage())]] = part

    def pack(self, weight: Any, bits: float) -> None:
        """Counts a weight as quantized to so many bits a value."""
        place = self._live[id(weight.untyped_storage())]
        self._sizes[place] = int(weight.numel() * bits / 8)
        self._packed.add(place)

    def mark(self) -> None:
        """A moment at which nothing is allocated."""
        self._begin(0, "mark")

    def moments(self) -> dict[str, list[Moment]]:
        """By phase."""
        totals, found = [0] * len(Memory._fields), defaultdict(list)
        for place, operator, phase in list(self._events):
            size_bytes = -(-self._sizes[place] // BLOCK_BYTES) * BLOCK_BYTES
            totals[self._parts[place]] += size_bytes if operator else -size_bytes
            if operator and phase:
                found[phase].append(Moment(operator, size_bytes, Memory(*totals)))
        return dict(found)
