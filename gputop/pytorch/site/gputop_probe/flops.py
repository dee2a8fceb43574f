"""FLOPs of each way in which a model is called: counted at the first such call, then scaled by the input's size."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from time import thread_time
from typing import Any, NamedTuple

from . import runtime
from .standins import Copier
from .steps import Call

LIMIT_S = 5  # of CPU time for one count, so that a busy host gets the same answer
BUDGET_S = 10  # for all of a process's
MAX_COUNTS = 256  # a job may make new modules at each step
OLDEST_TORCH = "2.3"  # before it, a fake tensor hands out a null pointer instead of raising


class Count(NamedTuple):
    """For each element of input."""

    forward: float
    backward: float
    convolved: float  # of the forward pass
    precisions: Counter[tuple[str, bool]]  # FLOPs by their precision, and whether autocast was on


class Flops:
    def __init__(self) -> None:
        self.counts: dict[Call, Count | None] = {}
        self._left_s: float = 0 if os.environ.get("GPUTOP_FLOPS") == "0" else BUDGET_S

    def keep(self, torch: Any, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The inputs of a call that is to be counted, before it changes them, as it does a cache."""
        if call in self.counts or self._left_s <= 0 or len(self.counts) >= MAX_COUNTS:
            return None
        if torch.__version__ < OLDEST_TORCH or _is_watched(torch):
            return None
        try:
            return Copier(torch, lambda tensor: tensor, modules=False)((args, kwargs))
        except Exception:
            self.counts[call] = None
            return None

    def count(self, call: Call, module: Any, inputs: Any, elements: int) -> None:
        began_s, self.counts[call] = thread_time(), None
        try:
            from . import fakepass

            try:  # noqa: SIM105
                self.counts[call] = fakepass.count(module, inputs, call.gradients, elements, min(LIMIT_S, self._left_s))
            except fakepass.Uncountable:
                pass
        except Exception as error:  # many models need their tensors' values, and that is no fault
            if runtime.is_from_signal_handler(error):
                raise
        self._left_s -= thread_time() - began_s

    def total(self, elements: Mapping[Call, int], training: bool) -> float | None:
        total = 0.0
        for call, size in elements.items():
            count = self.counts.get(call)
            if count is None:
                return None
            total += size * (count.forward + training * count.backward)
        return total or None

    def mostly_convolves(self, calls: Iterable[Call]) -> bool | None:
        counts = list(filter(None, map(self.counts.get, calls)))
        return sum(2 * count.convolved - count.forward for count in counts) > 0 if counts else None


def _is_watched(torch: Any) -> bool:
    """By a profiler, a counter or a hook of the job's, which would see the fake pass too."""
    modules = sys.modules[torch.nn.Module.__module__]
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd._profiler_enabled()
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )
