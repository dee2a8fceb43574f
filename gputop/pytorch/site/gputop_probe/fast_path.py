"""The probe's fast path: a familiar event is only queued, and the queue is processed with each report.

Running a model empties the CPU's caches, so handling events one by one is several times slower than in a batch.
A queue entry is (the process's CPU time or None, a method of Steps, its arguments...). The CPU time is read only for
events that can end a step.
"""

from __future__ import annotations

from threading import get_ident
from time import perf_counter, process_time
from typing import Any

from . import hooks, runtime
from .attributes import instance_dict, is_training
from .batches import main_tensor
from .models import is_lightning_wrapper
from .thread_state import IN_TIMED_CALL, THREAD
from .watcher import ActiveCall, Watcher

MAX_SIGNATURES = 512  # call signatures that are cached for each model


class FastPathWatcher(Watcher):
    """A Watcher that only queues routine events, to be processed later in bulk, which costs the job less time.

    Any other event is handled at once by the base class, which is called the slow path.
    """

    def _can_queue(self) -> bool:
        """Say whether an event may be queued for later, instead of being handled now.

        The job must be past its warm-up with nothing to measure, this must be the thread that runs its steps, and the
        queue must have room.
        """
        is_steady = self.on and self._is_steady
        return is_steady and get_ident() == self._stepping_thread and len(self._queue) < self._max_queued

    def before_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ActiveCall | None:
        """Describe a module call that is about to run, or return None if the module is not one of the job's models.

        Describing is slow, so a call with the same modes and input shape as an earlier one gets the cached description.
        """
        model = self._models.get(id(module))
        if model is None:
            state = instance_dict(module)
            # Without weights, it is a loss or a transform.
            if not state.get("_parameters") and not state.get("_modules"):
                return None
        if self.findings.model_padding.is_due() and kwargs:
            self._count_padding(self.findings.model_padding, kwargs)
        signature = None
        if model is not None and self._can_queue():
            try:
                with self.torch._C.DisableTorchFunction():
                    signature = self._signature(module, args, kwargs)
            except Exception as error:  # the base class's method below will meet it too, and handle it
                if runtime.is_from_signal_handler(error):
                    raise
            if signature in model.cached_calls:
                THREAD.inside = IN_TIMED_CALL
                cached: ActiveCall = model.cached_calls[signature]
                return cached
        active_call = super().before_call(module, args, kwargs)
        if signature and active_call:
            call, grad_enabled = active_call.call, signature[0]
            # Inside an autograd Function, grad mode reads as off although gradients will be computed. The signature
            # cannot show that, so such a call is not cached.
            if call.gradients == grad_enabled and len(call.model.cached_calls) < MAX_SIGNATURES:
                call.model.cached_calls[signature] = ActiveCall(call, active_call.batch, inspection=None)
        return active_call

    def _signature(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        """Return the cache key of a call: grad mode, training mode, and its main input's shape and type.

        None means that it must not be cached: it is being traced, is Lightning's wrapper, or has no plain tensor as
        input.
        """
        torch = self.torch
        if torch._C._get_tracing_state() or ("forward" in instance_dict(module) and is_lightning_wrapper(module)):
            return None
        tensor: Any = args[0] if args else kwargs.get("input_ids")
        if type(tensor) is not torch.Tensor:
            tensor = main_tensor((*args, kwargs), torch.Tensor)
        if type(tensor) is not torch.Tensor:
            return None
        return torch.is_grad_enabled(), is_training(module), tensor.shape, tensor.dtype, tensor.requires_grad

    def after_call(self, active_call: ActiveCall, module: Any, output: Any, began_s: float, ended_s: float) -> None:
        """Queue a finished forward pass. It is handled now if it was inspected layer by layer, or cannot be queued."""
        call, batch, inspection = active_call
        if inspection or not self._can_queue():
            super().after_call(active_call, module, output, began_s, ended_s)
        else:
            steps = self.findings.steps
            # The CPU time is needed only where a step may end, and a forward pass can end one only in inference.
            process_cpu_s = None if steps.training else process_time()
            self._queue.append((process_cpu_s, steps.record_forward, began_s, ended_s, call, batch))

    def record_fetch(self, iterator: Any, data: Any, began_s: float, ended_s: float, cpu_s: float) -> None:
        """Queue the wait for a batch from the same DataLoader iterator as the last one, or else handle it now."""
        if self.findings.loader_padding.is_due():
            self._count_padding(self.findings.loader_padding, data)
        loader = self._loader
        if loader and loader.iterator == id(iterator) and self._can_queue():
            # An entry is the process's CPU time (not needed here), the method to call later, and its arguments.
            self._queue.append((None, self.findings.steps.record_fetch, began_s, ended_s, cpu_s, loader, None))
        else:
            super().record_fetch(iterator, data, began_s, ended_s, cpu_s)

    def record_backward(self, tensors: Any, result: None, began_s: float, ended_s: float, cpu_s: float) -> None:
        """Queue a finished backward pass. It is handled now if an optimizer stepped in it, or it cannot be queued."""
        if self._stepped_in_backward or not self._can_queue():
            super().record_backward(tensors, result, began_s, ended_s, cpu_s)
        else:
            steps = self.findings.steps
            THREAD.backward_passes += 1
            repeats_batch = THREAD.in_optimizer_step and THREAD.backward_passes > 1  # as the closure of L-BFGS does
            # The CPU time is needed only where a step may end, and a backward pass ends one only without an optimizer.
            process_cpu_s = None if steps.has_optimizer else process_time()
            self._queue.append((process_cpu_s, steps.record_backward, began_s, ended_s, repeats_batch))

    def record_optimizer_step(self, optimizer: Any, outermost: bool, began_s: float, ended_s: float) -> None:
        """Queue a call of `step()` on an optimizer that has been seen before, or else handle it now.

        A call that is nested in another `step()`, as under a gradient scaler, is not `outermost`. It only updates the
        step number at which the optimizer was last used. A `began_s` of 0 means that the start is unknown.
        """
        findings, key = self.findings, id(optimizer)
        reference, _ = findings.optimizers.get(key, (None, 0))
        is_known = reference is not None and reference() is optimizer
        is_plain_step = began_s and THREAD.inside is None  # it was timed, and not taken within a backward pass
        if is_known and is_plain_step and self._can_queue():
            max_step_number = findings.steps.totals.count + len(self._queue)  # each queued event may end one
            findings.optimizers[key] = reference, max_step_number
            if outermost:
                self._queue.append(
                    (process_time(), findings.steps.record_optimizer_step, began_s, ended_s, key, reference)
                )
        else:
            super().record_optimizer_step(optimizer, outermost, began_s, ended_s)

    def record_manual_step(self, samples: int | None, tokens: int | None) -> None:
        """Queue the end of a step that the job marked with `probe.step()`. The first ones are handled at once."""
        steps = self.findings.steps
        if steps.job_marks_steps and self.torch is not None and self._can_queue():
            self._queue.append((process_time(), steps.record_manual_step, perf_counter(), samples, tokens))
        else:
            super().record_manual_step(samples, tokens)


WATCHER = FastPathWatcher(hooks.install)
