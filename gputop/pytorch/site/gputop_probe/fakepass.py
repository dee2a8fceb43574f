"""One forward pass on fake tensors, which have a shape and no data. The backward pass follows by arithmetic.

Only products are counted, as in the usual definition of MFU: two FLOPs for each multiplication, attention in full even
where it is causal, and nothing twice under checkpointing. Importing this imports torch's compiler.
"""

from __future__ import annotations

import contextlib
import logging
import math
import random
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from time import thread_time
from typing import Any

import torch
import torch._dynamo
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from . import runtime
from .flops import Count
from .hooks import PLACE
from .models import autocast_dtype, precision_name
from .standins import WRAPPERS, Copier

# An operator, and where its two factors are among its arguments.
PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "_scaled_mm": 0, "_int_mm": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
ATTENTION = re.compile(r"_scaled_dot_product_\w*attention")
UNCOUNTED = re.compile(r"attention|transformer|rnn|linear$|conv(?!ert)|[_b]mm|matmul")  # better unknown than too few
NAMESPACES = ("aten", "prim", "prims", "profiler")  # others are collectives, or kernels whose work is unknown


class Uncountable(BaseException):
    """Not an Exception, so that a model which catches those does not go on."""


class _Tally(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, deadline_s: float, frozen: set[int]) -> None:
        super().__init__()
        self.forward = self.backward = self.convolved = 0
        self.precisions: Counter[tuple[str, bool]] = Counter()
        self.muted = self.autocast = False
        self._deadline_s, self._frozen, self._last = deadline_s, frozen, ""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if thread_time() > self._deadline_s or operator.namespace not in NAMESPACES:
            raise Uncountable
        given = [item for arg in (*args, *kwargs.values()) for item in (arg if isinstance(arg, list) else [arg])]
        real = [item for item in given if isinstance(item, torch.Tensor) and not isinstance(item, FakeTensor)]
        if real and (operator._schema.is_mutable or any(tensor.requires_grad for tensor in real)):
            raise Uncountable
        # A test of values is taken to be a check that passes: all are fine, and none is bad.
        if name == "_local_scalar_dense" and args[0].dtype == torch.bool and getattr(args[0], "constant", None) is None:
            return self._last == "all"
        if name in ("equal", "_nested_tensor_from_mask_left_aligned"):
            return False
        result = operator(*args, **kwargs)
        if operator.namespace == "aten" and not self.muted:
            self._last = name
            self._count(name, args, result)
        return result

    def _count(self, name: str, args: Any, result: Any) -> None:
        if name in PRODUCTS:
            left, right = args[PRODUCTS[name] :][:2]
            self.add(2 * result.numel() * left.shape[-1], left, right)
        elif name in ("convolution", "_convolution"):
            image, weight, transposed = args[0], args[1], args[6]
            flops = 2 * (image if transposed else result).numel() * math.prod(weight.shape[1:])
            self.convolved += flops
            self.add(flops, image, weight)
        elif ATTENTION.match(name):
            query, key, value = args[:3]
            pairs = math.prod(query.shape[:-1]) * key.shape[-2]
            self.add(2 * pairs * query.shape[-1], query, key)
            self.add(2 * pairs * value.shape[-1], query if query.requires_grad else key, value)
        elif UNCOUNTED.search(name) and not name.startswith("upsample"):
            raise Uncountable

    def add(self, flops: int, left: Any, right: Any) -> None:
        """The gradient of each factor costs as much as the product."""
        self.forward += flops
        self.precisions[precision_name(left.dtype), self.autocast] += flops
        if torch.is_grad_enabled():
            self.backward += flops * (left.requires_grad + right.requires_grad)
        elif runtime.in_autograd_function(torch):  # nothing is recorded in one, so all but frozen weights count
            bases = (factor if factor._base is None else factor._base for factor in (left, right))
            self.backward += flops * sum(id(base) not in self._frozen for base in bases)


class _Unfused(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Its presence keeps transformer layers from their fused path. Recurrent layers are counted here, whole."""

    def __init__(self, tally: _Tally, device: str) -> None:
        super().__init__()
        self._tally, self._device = tally, device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._tally.muted = function in RECURRENT
        self._tally.autocast = autocast_dtype(torch, self._device) is not None  # it is off by the time of the operator
        if self._tally.muted:
            sequence, weights = args[0], args[3 if isinstance(args[3], list) else 2]
            for index, weight in enumerate(weight for weight in weights if weight.ndim == 2):
                self._tally.add(
                    2 * math.prod(sequence.shape[:-1]) * weight.numel(), weight if index else sequence, weight
                )
        return function(*args, **(kwargs or {}))


class _Muted:
    """A stream on which this thread is not heard."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> Any:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if "numpy.random" in sys.modules:
            numpy = sys.modules["numpy.random"]
            stack.callback(numpy.set_state, numpy.get_state(legacy=False))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        stack.enter_context(contextlib.redirect_stdout(_Muted(sys.stdout)))
        stack.enter_context(contextlib.redirect_stderr(_Muted(sys.stderr)))
        # The call may be inside a checkpoint, which would take these tensors for its own.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda kept: kept.detach(), lambda kept: kept))
        if hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        elif runtime.has_compiled():
            raise Uncountable
        stack.callback(setattr, PLACE, "inside", PLACE.inside)
        yield


def _faker(frozen: set[int], device: Any) -> Callable[[Any], Any]:
    def fake(real: Any) -> Any:
        if type(real) not in (torch.Tensor, torch.nn.Parameter) or real.layout != torch.strided:
            raise Uncountable
        made = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=device or real.device)
        if not isinstance(real, torch.nn.Parameter):
            return made.requires_grad_().clone() if real.requires_grad else made
        made._is_param = True  # which makes it an instance of Parameter
        frozen.update([] if real.requires_grad else [id(made)])
        return made.requires_grad_(real.requires_grad)

    return fake


class _Mode(FakeTensorMode):  # type: ignore[misc]
    avoid_device_init = False  # torch's own answer starts the CUDA driver, after which a job cannot fork its workers


@torch._dynamo.disable  # type: ignore[untyped-decorator]
def count(module: Any, inputs: Any, gradients: bool, elements: int, limit_s: float) -> Count:
    frozen: set[int] = set()
    mode, tally = _Mode(allow_non_fake_inputs=True), _Tally(thread_time() + limit_s, frozen)
    if not hasattr(mode, "_allow_unsafe_data_ptr_access"):  # a kernel of the job's own would get a null pointer
        raise Uncountable
    mode._allow_unsafe_data_ptr_access = False
    device = next(module.parameters()).device
    moved_to = device if WRAPPERS.get(type(module).__name__) == "module" else None  # as those wrappers do with inputs
    real = {id(part) for part in module.modules()}

    def refuse_real(called: Any, _: Any) -> None:
        if id(called) in real:
            raise Uncountable

    with _unnoticed(), torch.inference_mode(False), torch.enable_grad(), mode:
        stand_in, (args, kwargs) = Copier(torch, _faker(frozen, moved_to), modules=True)((module, inputs))
        PLACE.inside = refuse_real
        with torch.set_grad_enabled(gradients), tally, _Unfused(tally, device.type):
            stand_in(*args, **kwargs)
    return Count(tally.forward / elements, tally.backward / elements, tally.convolved / elements, tally.precisions)
