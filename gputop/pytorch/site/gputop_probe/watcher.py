"""Receives events from the hooks, and keeps what a report needs. A fault in here never reaches the job."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter, process_time
from typing import Any, NamedTuple

from . import print_fault, runtime
from .attributes import instance_dict, is_training
from .batches import Batch, batch_of
from .feed import Feed
from .findings import Findings
from .flops import FlopEstimator
from .kernels import OLDEST_TORCH, can_install
from .layers import LayerEntry, LayerInspection
from .models import Model, has_weights, is_lightning_wrapper, owner_of
from .padding import PaddingCounter
from .products import MAX_PRODUCTS, ProductObserver
from .spans import CallKind
from .stacks import StackSampler
from .thread_state import IN_TIMED_CALL, THREAD
from .totals import WARM_UP_STEPS, Loader

LAST_LOCK_WAIT_S = 0.5  # the final report waits this long for the lock, and is then made without it
MAX_QUEUED = 4096  # beyond this the job's thread drains the queue, since the feed's may be stuck on a disk


class ActiveCall(NamedTuple):
    """A model call that has begun: its kind, its batch, and its inspection if it is watched layer by layer."""

    call: CallKind
    batch: Batch | None
    inspection: LayerInspection | None


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make a Watcher method safe to call from the user's job.

    The method runs only while the watcher is on, under its lock, and after any queued events have been applied. If it
    raises, the watcher turns itself off and the call returns None.
    """

    @functools.wraps(method)
    def guarded(self: Watcher, *args: Any) -> Any:
        """Run the method after the queued events. An error turns the watcher off, and is not raised into the job."""
        if self.on:
            try:
                # Otherwise reading a tensor's attribute would run any `__torch_function__` that the job has.
                with self._lock, self.torch._C.DisableTorchFunction() if self.torch else contextlib.nullcontext():
                    self._drain_queue()
                    self.findings.steps.cpu_s = process_time()
                    return method(self, *args)
            except Exception as error:
                if runtime.is_from_signal_handler(error):
                    raise
                self._fail(error)
        return None

    return guarded


class Watcher:
    """The state of gputop's probe inside one process of a job.

    The wrappers around torch report each event to it, and a background thread asks it for reports to write.
    """

    def __init__(self, install_hooks: Callable[[Any, Watcher], None]) -> None:
        """`install_hooks(torch, watcher)` is called once, when the watcher is on and torch has been imported."""
        self._install_hooks = install_hooks
        self.on = False
        self.torch: Any = None
        self._folder: str | None = None
        self._observer, self._can_observe = ProductObserver(None), False
        self._sampler: StackSampler | None = None
        self._reset()

    def _reset(self) -> None:
        """Discard all that was observed.

        This also runs in a forked child, which may be a rank with steps of its own.
        """
        self._lock = threading.RLock()
        self.findings = Findings()
        self._feed: Feed | None = None
        self._models: dict[int, Model] = {}
        self._stepping_thread: int | None = None
        self._stepped_in_backward = False
        self._queue: deque[tuple[Any, ...]] = deque()  # the CPU time if it matters, a method of Steps, its arguments
        self._loader: Loader | None = None  # the latest loader, if its fetches may be queued
        self._is_steady = False  # past the warm-up with nothing to measure, so events may be queued for later
        self._refresh_due = False
        self._max_queued = MAX_QUEUED
        self._observed_step = 0
        self._observer.stop()
        self._stop_sampling()

    def start(self, folder: str) -> None:
        """Start observing, with reports going to `folder`.

        The first start also arranges a last report at exit, even through `os._exit`.
        """
        if self._folder is None:
            atexit.register(self.stop)
            os.register_at_fork(after_in_child=self._reset)
            original_exit = os._exit

            @functools.wraps(original_exit)
            def report_and_exit(status: int) -> None:
                """Stand in for `os._exit`, which skips `atexit`: write the final report, then exit."""
                try:
                    self.stop()
                finally:
                    original_exit(status)

            os._exit = report_and_exit  # type: ignore[assignment]
        self._folder = os.path.abspath(folder)
        self._reset()
        self.on = True
        self.attach()

    @_guarded
    def attach(self) -> None:
        """Install the hooks, once, if torch has been imported."""
        if self.torch is None and "torch" in sys.modules:
            self.torch = sys.modules["torch"]
            self._install_hooks(self.torch, self)
            self._observer, self._can_observe = ProductObserver(self.torch), can_install(self.torch)

    def stop(self) -> None:
        """Stop observing, and write the final report."""
        self._finish()
        feed, self._feed = self._feed, None
        self._switch_off()
        if feed:
            feed.end()

    @_guarded
    def _finish(self) -> None:
        """Record the error that ended the process, if any, and the last step, ready for the final report."""
        error = getattr(sys, "last_value", None)
        if error is not None:
            self.record_error(error)
        self.findings.steps.finish()
        if self._feed:
            self._report_now()

    def _switch_off(self) -> None:
        """Stop observing, without ever raising."""
        self.on = False
        self._stop_sampling()
        with contextlib.suppress(Exception):
            self._observer.stop()

    def _stop_sampling(self) -> None:
        """Stop the thread that samples stacks, if there is one."""
        sampler, self._sampler = self._sampler, None
        if sampler:
            sampler.stop()

    def _start_sampling(self, file_name: str) -> None:
        """Start to sample this thread's stack into a file beside the report, unless GPUTOP_STACKS is 0."""
        if self.on and self._folder and self._sampler is None and os.environ.get("GPUTOP_STACKS") != "0":
            model_inputs = self.findings.model_padding
            self._sampler = StackSampler(self._folder, file_name, lambda: model_inputs.batches)

    @_guarded
    def record_new_fetcher(self) -> None:
        """Start to sample stacks if this process is a DataLoader's first worker, which stands for all of them."""
        worker, multiprocessing = self.torch.utils.data.get_worker_info(), sys.modules["multiprocessing"]
        if worker is not None and worker.id == 0 and multiprocessing.parent_process():
            self._start_sampling(f"{multiprocessing.parent_process().pid}.worker-stacks")

    @_guarded
    def _count_padding(self, counter: PaddingCounter, batch: Any) -> None:
        """Count the padding in a batch. An error does not reach the job."""
        counter.count(self.torch, batch)

    def _fail(self, error: Exception) -> None:
        """Turn the watcher off after an error in its own code, and say so on stderr and in the report file."""
        if self.on:
            self._switch_off()
            self.findings.fault = print_fault(error)
            with contextlib.suppress(Exception):
                self._start_feed()

    def _start_feed(self) -> None:
        """Start the thread that writes this process's report file, if it is not running.

        In a DataLoader's worker process, which must not report, turn the watcher off instead.
        """
        if self._feed is None and self._folder:
            if self.torch is not None and self.torch.utils.data.get_worker_info() is not None:
                self._switch_off()
            else:
                self._feed = Feed(self._folder, functools.partial(self._report, self.findings, self._lock))
                self._start_sampling(f"{os.getpid()}.stacks")

    def _report(self, findings: Findings, lock: Any, ended: bool) -> dict[str, Any] | None:
        """Return the report for the thread that writes the report file, or None if memory is short.

        If making it fails, the watcher is turned off and the report holds only the error. `findings` and `lock` are
        those from when that thread started, since a restart replaces the watcher's own. `ended` marks the last report.
        """
        try:
            findings.read_memory(self.torch)
            # At the very end, the lock may be with a thread that will never run again.
            locked = lock.acquire(timeout=LAST_LOCK_WAIT_S if ended else -1)
            try:
                if findings is self.findings and not findings.fault:
                    self._drain_queue()
                return findings.report(ended)
            finally:
                if locked:
                    lock.release()
        except MemoryError:
            return None
        except Exception as error:
            self.on = self._observer.on = False  # not `stop()`: only the job's thread may unhook operators
            findings.fault = findings.fault or print_fault(error)
            return {"facts": {"pid": os.getpid(), "fault": findings.fault}, "counts": {"ended": ended}}

    def _drain_queue(self) -> None:
        """Apply the events that the job's thread has queued to save time, and set how many it may queue next."""
        queue, findings, steps = self._queue, self.findings, self.findings.steps
        for _ in range(len(queue)):
            if not queue:  # a signal handler interrupted this loop, and emptied the queue itself
                break
            cpu_s, method, *arguments = queue.popleft()
            steps.cpu_s, last_step = cpu_s or steps.cpu_s, steps.last_step
            method(*arguments)
            # A step has ended and the facts are due for a refresh. Only the job's thread may read the weights, so
            # stop queueing: it then does so at its next event.
            if steps.last_step is not last_step and findings.note_step_end():
                self._is_steady, self._refresh_due = False, True
        # Queueing must stop in time for the next step whose FLOPs are to be counted.
        self._max_queued = min(steps.totals.flops.steps_until_observing * steps.activities_per_step, MAX_QUEUED)

    def _refresh_facts(self) -> None:
        """Read the models' weights and settings again, and empty their caches so that each is inspected again."""
        self._refresh_due = False
        self.findings.refresh_facts(self.torch)
        for model in list(self._models.values()):
            model.cached_calls.clear()

    def _after_event(self) -> None:
        """Refresh the facts about the models if due, start or stop counting FLOPs, and allow or forbid queueing."""
        steps = self.findings.steps
        # A postponed refresh waits for the end of a training step: within one there may be no gradients yet, and
        # sharded weights are gathered.
        if self.findings.note_step_end() or (self._refresh_due and (steps.between_steps or not steps.training)):
            self._refresh_facts()
            self._start_feed()
            if self._feed and steps.count == 1:
                self._feed.write_soon()
        self._start_or_stop_counting_flops()
        self._is_steady = steps.count >= WARM_UP_STEPS and not self._refresh_due and not self._observer.on

    def _start_or_stop_counting_flops(self) -> None:
        """Intercept matrix products while the FLOP estimate needs them, but not in step 1, which may compile."""
        steps, observer = self.findings.steps, self._observer
        flops = steps.totals.flops
        if not self._can_observe:
            flops.problem = f"counting them needs PyTorch {OLDEST_TORCH} or later"
        if steps.count != self._observed_step:  # a new step has begun
            self._observed_step, observer.step_product_count = steps.count, 0
        elif observer.step_product_count > MAX_PRODUCTS:
            flops.observed_too_many(observer.step_product_count)
            observer.step_product_count = 0
        # In inference the first step is known to have ended only once the second has run.
        has_run_once = steps.count > 0 or (steps.current_pass.forwards > 0 and not steps.has_optimizer)
        wanted = self.on and has_run_once and flops.steps_until_observing == 0
        if not wanted:
            if observer.on:
                observer.stop()
        elif not observer.on or (flops.needs_all_operators and not observer.observes_all_operators):
            self._start_observing(flops)

    def _start_observing(self, flops: FlopEstimator) -> None:
        """Start intercepting matrix products. If this PyTorch refuses, only the FLOPs are lost from the report."""
        try:
            self._observer.start(all_operators=flops.needs_all_operators)
        except Exception as error:
            self._observer.stop()
            if runtime.is_from_signal_handler(error):
                raise
            flops.problem = f"this PyTorch does not let gputop observe its operators ({type(error).__name__})"

    def _report_now(self) -> None:
        """Have a report written now. Read the models' weights first, unless a training step has already done so."""
        if not self.findings.steps.count or not self.findings.steps.training:
            self._refresh_facts()
        self._start_feed()
        if self._feed:
            self._feed.write_soon()

    def _is_stepping_thread(self) -> bool:
        """Say whether this thread runs the steps. Time in others, such as a prefetching thread, delays no step."""
        return threading.get_ident() == (self._stepping_thread or threading.main_thread().ident)

    def before_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ActiveCall | None:
        """Describe a module call that is about to run, or return None if it is not to be recorded."""
        if not self.on:
            THREAD.inside = IN_TIMED_CALL  # so that the calls of its layers are only passed through
            return None
        active_call: ActiveCall | None = self._describe_call(module, args, kwargs)
        return active_call

    @_guarded
    def _describe_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ActiveCall | None:
        """Return the kind and batch of a model call that is about to run, and begin a layer-by-layer inspection if due.

        Return None for a module that is not a model, and for a call that is not a real forward pass. Setting
        `THREAD.inside` keeps the module's layers from being taken for models themselves.
        """
        torch, findings, steps = self.torch, self.findings, self.findings.steps
        if "_is_replica" in instance_dict(module):  # DataParallel's copy on another GPU
            THREAD.inside, THREAD.products_count_for_step = IN_TIMED_CALL, True
            return None
        model = self._models.get(id(module))
        if model is None and not has_weights(module):
            return None  # a loss or a transform
        if is_lightning_wrapper(module):
            return None
        THREAD.inside = IN_TIMED_CALL
        # Ignore traces, and layers that are recomputed for a backward pass, which on a GPU has a thread of its own.
        in_other_thread = steps.training and not self._is_stepping_thread()
        THREAD.products_count_for_step = not in_other_thread or torch.is_grad_enabled()
        if in_other_thread or runtime.in_backward(torch) or runtime.is_tracing(torch):
            return None
        if model is None:
            model = self._register_model(module)
        inputs, loader = (*args, kwargs), steps.current_pass.loader
        batch = batch_of(inputs, torch.Tensor, loader.batch_size if loader else None, model.sequence_first)
        gradients = torch.is_grad_enabled() or runtime.in_autograd_function(torch)
        needs_input_gradient = batch is not None and batch.needs_gradient
        decodes = batch is not None and batch.is_tokens and batch.elements == batch.size
        call = CallKind(model, gradients, is_training(module), needs_input_gradient, decodes)
        findings.latest_call, inspection = (call, batch), None
        if findings.wants_inspection(call):
            inspection = THREAD.inside = LayerInspection(torch, self._observer, module, inputs)
        return ActiveCall(call, batch, inspection)

    def _register_model(self, module: Any) -> Model:
        """Remember a module as one of the job's models, until it is freed.

        The job's stack frames are searched for an outer module that contains this one, whose weights are then reported.
        """
        frame: Any = sys._getframe()
        while frame and frame.f_globals.get("__package__") == __package__:
            frame = frame.f_back
        models, key = self._models, id(module)
        models[key] = Model(module, owner_of(module, frame, self.torch.nn.Module), lambda _: models.pop(key, None))
        return models[key]

    @_guarded
    def layer_entered(self, inspection: LayerInspection, module: Any, inputs: Any) -> LayerEntry:
        """Tell a model's layer-by-layer inspection that a layer is about to run. An error does not reach the job."""
        return inspection.enter(module, inputs)

    @_guarded
    def layer_left(self, inspection: LayerInspection, module: Any, entry: LayerEntry, output: Any) -> None:
        """Tell a model's layer-by-layer inspection that a layer has returned. An error does not reach the job."""
        inspection.leave(module, entry, output)

    @_guarded
    def after_call(self, active_call: ActiveCall, module: Any, output: Any, began_s: float, ended_s: float) -> None:
        """Record a model's finished forward call, and the results if it was inspected layer by layer.

        The first call also starts the thread that writes reports.
        """
        call, batch, inspection = active_call
        findings, model = self.findings, call.model
        THREAD.inside = IN_TIMED_CALL
        if inspection:
            inspection.leave(module, inspection.model_entry, output)
            findings.store_inspection(call, inspection, module)
            if inspection.sequence_first and batch and not model.sequence_first:
                # The input has turned out to be (sequence, batch, ...), so the batch size is its second dimension.
                model.sequence_first, batch = True, batch._replace(size=batch.shape[1])
        self._stepping_thread = threading.get_ident()
        findings.steps.record_forward(began_s, ended_s, call, batch, self._observer.take())
        if self._feed is None:
            self._refresh_facts()
            self._start_feed()
        self._after_event()

    @_guarded
    def record_loader_start(self, loader: Any, iterator: Any, began_s: float, ended_s: float, cpu_s: float) -> None:
        """Record the time that a data loader took to make its iterator, which includes starting its workers."""
        if self._is_stepping_thread():
            self._loader = None
            self._observer.discard_since(began_s)  # the loader's matrix products are not the model's
            self.findings.steps.record_fetch(began_s, ended_s, cpu_s, loader=None, batch=None)

    @_guarded
    def record_fetch(self, iterator: Any, data: Any, began_s: float, ended_s: float, cpu_s: float) -> None:
        """Record the wait for a batch, and the settings of the loader that delivered it."""
        if self._is_stepping_thread():
            self._observer.discard_since(began_s)  # the loader's matrix products are not the model's
            state = instance_dict(iterator)
            sampler = state.get("_index_sampler")
            batch_size = instance_dict(instance_dict(sampler).get("batch_sampler", sampler)).get("batch_size")
            batch_size = batch_size if type(batch_size) is int else None
            workers, pinned, persistent = map(state.get, ("_num_workers", "_pin_memory", "_persistent_workers"))
            loader = Loader(id(iterator), batch_size, workers or 0, bool(pinned), bool(persistent))
            steps = self.findings.steps
            # The batch size normally comes from the model's input. If the last step showed no model call, it must
            # come from the loader's data, and such fetches cannot be queued for later.
            batch = None if steps.last_step.forwards else batch_of(data, self.torch.Tensor, batch_size)
            self._loader = loader if steps.last_step.forwards else None
            steps.record_fetch(began_s, ended_s, cpu_s, loader, batch)
            self._after_event()

    @_guarded
    def record_loader_end(self, began_s: float, ended_s: float, cpu_s: float) -> None:
        """Record that a data loader has run out, and how long it took to say so."""
        if self._is_stepping_thread():
            self.findings.steps.record_loader_end(began_s, ended_s, cpu_s)

    @_guarded
    def record_backward(self, tensors: Any, result: None, began_s: float, ended_s: float, cpu_s: float) -> None:
        """Record a finished backward pass, and the optimizer step if the job took that inside it."""
        in_other_thread = self.findings.steps.training and not self._is_stepping_thread()
        if (in_other_thread and not self._stepped_in_backward) or runtime.in_backward(self.torch):
            return  # the engine's own thread, inside another backward pass
        self._stepping_thread = threading.get_ident()
        THREAD.backward_passes += 1
        repeats_batch = THREAD.in_optimizer_step and THREAD.backward_passes > 1  # as the closure of L-BFGS does
        self.findings.steps.record_backward(began_s, ended_s, repeats_batch, self._observer.take())
        if self._stepped_in_backward:
            self.findings.steps.record_optimizer_step(
                ended_s, ended_s, optimizer=0, reference=None, products=self._observer.take()
            )
            self._stepped_in_backward = False
        self._after_event()

    @_guarded
    def record_save(self, *_: Any) -> None:
        """Note a call of `torch.save`, so that the gap before the next activity counts as a pause."""
        if self._is_stepping_thread():
            self.findings.steps.saved_checkpoint = True

    @_guarded
    def record_new_optimizer(self) -> None:
        """Note that the job has made an optimizer, so that it is expected to train."""
        self.findings.steps.has_optimizer = True

    @_guarded
    def record_optimizer_step(self, optimizer: Any, outermost: bool, began_s: float, ended_s: float) -> None:
        """Record an optimizer's step.

        One that is nested in another's, as under a gradient scaler, is not `outermost`. A `began_s` of 0 means that the
        start is unknown. A step inside a backward pass is recorded when that pass ends.
        """
        steps, reference = self.findings.steps, self.findings.track_optimizer(optimizer)
        if THREAD.inside is not None or runtime.in_backward(self.torch):
            self._stepped_in_backward = True
        elif outermost:
            self._stepping_thread = threading.get_ident()
            began_s = began_s or steps.last_activity_end_s or ended_s
            self._observer.discard_since(began_s)  # the optimizer's matrix products are not the model's
            steps.record_optimizer_step(began_s, ended_s, id(optimizer), reference, self._observer.take())
            self._after_event()

    @_guarded
    def record_manual_step(self, samples: int | None, tokens: int | None) -> None:
        """Record that the job called `probe.step()`. From the first such call on, nothing else ends a step."""
        now_s, steps = perf_counter(), self.findings.steps
        self.attach()
        if not steps.job_marks_steps:
            steps.job_marks_steps = True
            steps.restart()
        self._stepping_thread = threading.get_ident()
        self.findings.manual_samples = samples or self.findings.manual_samples
        steps.record_manual_step(now_s, samples, tokens, self._observer.take())
        self._after_event()

    @_guarded
    def record_error(self, error: BaseException) -> None:
        """If the error or one of its causes is an out-of-memory error, count it once and report at once."""
        chain: list[BaseException] = []
        cause: BaseException | None = error
        while cause is not None and not any(cause is earlier for earlier in chain):
            chain.append(cause)
            cause = cause.__cause__ or cause.__context__
        out_of_memory = next(filter(runtime.is_out_of_memory, chain), None)
        if out_of_memory is not None and not hasattr(out_of_memory, "_gputop_counted"):
            out_of_memory._gputop_counted = True  # type: ignore[attr-defined]
            self.findings.ran_out_of_memory()
            self._report_now()
