"""Puts a Python function in front of some of PyTorch's operators, and takes it away again.

The function is a kernel for the dispatch key BackendSelect, the last stop before the device's own kernel. Every
operator passes that key, so nothing in a thread's state changes: torch.compile's guards hold, fast paths stay on and no
operator is decomposed, none of which is so under a dispatch mode or a function mode. Autograd, autocast and tensor
subclasses have done their work by then, so the function sees the tensors that are really multiplied.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any

from . import runtime

KEY = "BackendSelect"
OLDEST_TORCH = "2.4"  # before it, a kernel written in Python cannot pass the call on


def can_install(torch: Any) -> bool:
    """Say whether this torch lets a Python kernel pass a call on to the device's kernel."""
    return hasattr(getattr(torch._C, "_DispatchOperatorHandle", None), "redispatch_boxed")


class Kernels:
    """A set of Python kernels that intercept operators, and that can be installed and removed repeatedly."""

    def __init__(self, torch: Any, intercept: Callable[..., Any]) -> None:
        """Install nothing yet.

        `intercept(operator, run, args)` will be called for each operator, and must return `run()`.
        """
        self._torch, self._intercept = torch, intercept
        self._libraries: list[Any] = []
        self._overloads: list[str] = []
        self._calling_threads: set[int] = set()  # ids of those that have run a kernel, other than autograd's
        self._removed_kernels: list[Any] = []  # references that keep the removed kernels alive

    def install(self, overloads: Iterable[str]) -> None:
        """Register a Python kernel for each overload, such as `aten::mm.out`, that has no BackendSelect kernel yet."""
        libraries: dict[str, Any] = {}
        for overload in filter(self._is_free, overloads):
            namespace = overload.partition("::")[0]
            if namespace not in libraries:
                libraries[namespace] = self._torch._C._dispatch_library("IMPL", namespace, "")
                self._libraries.append(libraries[namespace])
            libraries[namespace].impl(overload, KEY, self._kernel(overload), True)  # True: pass it the dispatch keys
            self._overloads.append(overload)

    def remove(self) -> None:
        """Remove the kernels, unless another thread uses them: the dispatcher does not lock its table for a call."""
        if not self._libraries:
            return
        # A thread may be waiting for the GIL on its way into a kernel, and must not find that kernel freed. From torch
        # 2.9 on, a reference keeps it alive. Before that, a short sleep lets the thread in, so it is seen.
        reference_to = getattr(self._torch._C, "_dispatch_get_computed_kernel_for_dispatch_key", None)
        if reference_to is None:
            time.sleep(0.001)
        self._calling_threads &= sys._current_frames().keys()  # keep those that are still alive
        if self._calling_threads - {get_ident()}:
            return
        if reference_to:
            key = self._torch._C.DispatchKey.BackendSelect
            with contextlib.suppress(RuntimeError):  # the job has deleted an operator of its own
                self._removed_kernels = [reference_to(overload, key) for overload in self._overloads]
        self._overloads = []
        while self._libraries:
            self._libraries.pop().reset()

    def _is_free(self, overload: str) -> bool:
        """Say whether the overload exists and has no BackendSelect kernel yet."""
        try:
            return not self._torch._C._dispatch_has_kernel_for_dispatch_key(overload, KEY)
        except RuntimeError:  # the job has deleted an operator of its own
            return False

    def _kernel(self, overload: str) -> Callable[..., Any]:
        """Return a kernel for one overload, which hands `intercept` a function that runs the real operator."""
        torch, handle = self._torch, None
        operator, _, variant = overload.partition(".")
        key = torch._C.DispatchKey.BackendSelect

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            """Note the calling thread, and pass the call to `intercept`.

            The operator's handle is looked up on first use.
            """
            nonlocal handle
            if handle is None:
                handle = torch._C._dispatch_find_schema_or_throw(operator, variant)
            if not runtime.in_backward(torch):
                self._calling_threads.add(get_ident())
            try:
                return self._intercept(
                    operator, lambda: handle.redispatch_boxed(keys.remove(key), *args, **kwargs), args
                )
            except BaseException as error:
                runtime.hide_frames(error)
                raise

        return kernel
