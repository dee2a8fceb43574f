"""Counts the bytes of every tensor from the operator that makes it until it is dropped."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from gputop.estimate.memory.peak import Memory

BLOCK_BYTES = 512  # CUDA's allocator rounds up to these
WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, KV_CACHE = range(5)  # the categories, in the order of Memory's fields


def _attention_scratch(gradient: Any, query: Any, key: Any, *_: Any) -> int:
    """Return the temporary bytes that fused attention's backward kernel allocates for itself.

    It sums the queries' gradient in fp32, at 4 bytes each. With grouped-query attention, the keys and the values each
    first get a gradient as large as the queries.
    """
    return int(query.numel() * 4 + (2 * query.nbytes if key.shape[1] < query.shape[1] else 0))


def _product_scratch(*factors: Any) -> int:
    """Return the bytes that cuBLAS copies for a product: each factor that is neither row-major nor column-major."""
    return sum(factor.nbytes for factor in factors if 1 not in factor.stride())


# What CUDA's kernels allocate for themselves while they run, given their arguments.
SCRATCH: dict[str, Callable[..., int]] = {
    "mm": _product_scratch,
    "_softmax_backward_data": lambda gradient, *_: gradient.nbytes,
    "_scaled_dot_product_flash_attention_backward": _attention_scratch,
    "_scaled_dot_product_efficient_attention_backward": _attention_scratch,
}
PRODUCTS = ("mm", "addmm", "bmm", "_grouped_mm")


class Moment(NamedTuple):
    """The memory in use just after an operator has allocated `size_bytes`."""

    operator: str
    size_bytes: int
    memory: Memory


@dataclass
class Allocation:
    """One block of memory: a tensor's storage, or a kernel's scratch space."""

    size_bytes: int
    category: int  # WEIGHTS, GRADIENTS and so on
    is_quantized: bool = False


class Event(NamedTuple):
    """The making or the freeing of an allocation."""

    allocation: Allocation
    operator: str | None  # that made it, or None when it is freed
    phase: str


class MemoryMeter(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that records when each tensor's memory is allocated and freed, and counts FLOPs.

    Totals are worked out at the end, because only later does a tensor turn out to be, say, a gradient.
    """

    def __init__(self, cuda: bool) -> None:
        """With `cuda`, the scratch memory that CUDA's kernels would take is counted too."""
        super().__init__()
        self.phase = ""  # such as "forward" or "optimizer". While it is empty, no peak is recorded
        self.flops = 0
        self._scratch = SCRATCH if cuda else {}
        self._live: dict[int, Allocation] = {}  # by the id of the storage
        self._has_quantized_weights = False
        self._events: list[Event] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an operator, and record what it allocates and its FLOPs."""
        # Two shortcuts save a third of the time: a query of the device is answered here, and an optimizer's in-place
        # updates allocate nothing and are skipped. Updates of scalars must still run: they are the step counters.
        if operator is torch.ops.prim.device.default:
            return torch.device("cpu")
        name = operator.overloadpacket.__name__
        is_in_place_update = name.startswith("_foreach_") and name.endswith("_")
        if is_in_place_update and any(tensor.ndim for tensor in args[0]):
            return None
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        self._record_outputs(name, result)
        self._record_scratch(name, args)
        if operator.overloadpacket in flop_registry:
            self.flops += flop_registry[operator.overloadpacket](*args, **kwargs, out_val=result)
        return result

    def _record_outputs(self, operator: str, result: Any) -> None:
        """Record each new storage among an operator's results, and arrange to hear when it is freed."""
        for output in result if isinstance(result, tuple | list) else [result]:
            if not isinstance(output, torch.Tensor):
                continue
            storage = output.untyped_storage()
            if id(storage) not in self._live:
                self._live[id(storage)] = self._allocate(storage.nbytes(), operator)
                weakref.finalize(storage, self._storage_freed, id(storage)).atexit = False

    def _record_scratch(self, operator: str, args: Any) -> None:
        """Record the memory that the operator's kernel would take and free again while it runs."""
        scratch_bytes = self._scratch[operator](*args) if operator in self._scratch else 0
        if self._has_quantized_weights and operator in PRODUCTS:  # a quantized matrix is unpacked for each product
            scratch_bytes += sum(arg.shape[-2:].numel() * arg.itemsize for arg in args if self.is_quantized(arg))
        if scratch_bytes:
            scratch = self._allocate(scratch_bytes, operator)
            self._events.append(Event(scratch, operator=None, phase=self.phase))  # it is freed at once

    def _allocate(self, size_bytes: int, operator: str) -> Allocation:
        """Record a new allocation. Unless labelled later, it is activations, or optimizer memory in that phase."""
        allocation = Allocation(size_bytes, OPTIMIZER if self.phase == "optimizer" else ACTIVATIONS)
        self._events.append(Event(allocation, operator, self.phase))
        return allocation

    def _storage_freed(self, storage_id: int) -> None:
        """Record that a tensor's memory was freed, and drop it from the allocations that are alive."""
        self._events.append(Event(self._live.pop(storage_id), operator=None, phase=self.phase))

    def _allocation_of(self, value: Any) -> Allocation | None:
        """Return the live allocation behind a tensor, or None if there is none or the value is no tensor."""
        return self._live.get(id(value.untyped_storage())) if isinstance(value, torch.Tensor) else None

    def is_quantized(self, tensor: Any) -> bool:
        """Say whether the tensor is a quantized weight, or a view of one."""
        allocation = self._allocation_of(tensor)
        return allocation is not None and allocation.is_quantized

    def label(self, tensors: Any, category: int) -> None:
        """Count the tensors, however nested, under a category such as WEIGHTS or GRADIENTS for their whole lives."""
        for tensor in tree_leaves(tensors):
            if allocation := self._allocation_of(tensor):
                allocation.category = category

    def count_as_quantized(self, weight: Any, bits: float) -> None:
        """Count a weight as quantized to this many bits for each value."""
        allocation = self._live[id(weight.untyped_storage())]
        allocation.size_bytes = int(weight.numel() * bits / 8)
        allocation.is_quantized = self._has_quantized_weights = True

    def record_moment(self) -> None:
        """Record an allocation of 0 bytes, so that the current phase has a peak even if it allocates nothing."""
        self._allocate(0, "mark")

    def moments(self) -> dict[str, list[Moment]]:
        """Replay the allocations and frees, and return for each phase of the step the memory after each allocation."""
        totals, by_phase = [0] * len(Memory._fields), defaultdict(list)
        for allocation, operator, phase in list(self._events):  # a copy, since a storage may be freed meanwhile
            size_bytes = math.ceil(allocation.size_bytes / BLOCK_BYTES) * BLOCK_BYTES
            totals[allocation.category] += size_bytes if operator else -size_bytes  # a free has no operator
            if operator and phase:
                by_phase[phase].append(Moment(operator, size_bytes, Memory(*totals)))
        return dict(by_phase)
