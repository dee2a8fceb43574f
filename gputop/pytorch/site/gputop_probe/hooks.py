"""Where the probe touches torch: module calls, loaders, backward passes, optimizers and saving.

torch's own module hooks will not do. Global ones miss keyword inputs, slow every layer and make torch.compile warn;
those on a module are pickled with it and turn fused kernels off.

Each wrapper first asks whether torch.compile is tracing it, and then only passes the call on, so that none of the
probe's state is in a graph or its guards.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from time import perf_counter, thread_time
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from .models import subclasses
from .runtime import hide_frames
from .thread_state import IN_TIMED_CALL, THREAD
from .watcher import Watcher

if TYPE_CHECKING:  # Python 3.8 cannot subscript this Callable
    Function = Callable[..., Any]


def _wrap_module_call(original: Function, watcher: Watcher, is_tracing: Callable[[], bool]) -> Function:
    """Return a replacement for `Module.__call__` that times the outermost module call and tells the watcher of it.

    `is_tracing()` says whether torch.compile is tracing, in which case the call is only passed on.
    """
    # Since torch 2.1 the original only chooses between these two methods. Choosing here saves each layer a call.
    names_used = getattr(getattr(original, "__code__", None), "co_names", ())
    bypasses_original = names_used == ("_compiled_call_impl", "_call_impl")
    thread = THREAD

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run the module, and time it if it was not called from within another timed call.

        This runs for every layer, so it is one function that makes as few calls as it can. `thread.inside` is None
        outside any timed call, IN_TIMED_CALL within one, or the LayerInspection of a model call that is being watched
        layer by layer.
        """
        if not bypasses_original:
            run, args = original, (self, *args)
        elif self._compiled_call_impl is None:
            run = self._call_impl
        else:
            run = self._compiled_call_impl
        if is_tracing():
            return run(*args, **kwargs)
        inside, active_call = thread.inside, None
        try:
            if inside is IN_TIMED_CALL:
                return run(*args, **kwargs)
            inputs = args if bypasses_original else args[1:]
            if inside is not None:  # a layer of a model that is being inspected
                entry = watcher.layer_entered(inside, self, (*inputs, kwargs))
                result = run(*args, **kwargs)
                watcher.layer_left(inside, self, entry, result)
                return result
            # The outermost call, which is the one that is timed.
            active_call = watcher.before_call(self, inputs, kwargs)
            began_s = perf_counter()
            result = run(*args, **kwargs)
            if active_call:
                watcher.after_call(active_call, self, result, began_s, perf_counter())
            return result
        except BaseException as error:
            hide_frames(error)
            if inside is None:
                watcher.record_error(error)
            raise
        finally:
            if inside is None:
                thread.inside = None

    return call


def _wrap_timed(
    original: Function, watcher: Watcher, is_tracing: Callable[[], bool], record: Function, cpu_clock: Function
) -> Function:
    """Return a wrapper of `original` that times it, unless it is nested in another hooked call.

    After the call, `record` gets the first argument, the result, the start and end times, and the seconds that
    `cpu_clock` gained. A StopIteration means that a loader has run out.
    """

    def timed(*args: Any, **kwargs: Any) -> Any:
        """Call the original, and time it unless torch.compile is tracing or another hooked call is in progress."""
        if is_tracing():
            return original(*args, **kwargs)
        outermost = THREAD.inside is None
        began_s, cpu_s = perf_counter(), cpu_clock()
        try:
            if not outermost:
                return original(*args, **kwargs)
            THREAD.inside = IN_TIMED_CALL
            result = original(*args, **kwargs)
            record(args[0] if args else None, result, began_s, perf_counter(), cpu_clock() - cpu_s)
            return result
        except BaseException as error:
            hide_frames(error)
            if outermost and isinstance(error, StopIteration):
                watcher.record_loader_end(began_s, perf_counter(), cpu_clock() - cpu_s)
            elif outermost:
                watcher.record_error(error)
            raise
        finally:
            if outermost:
                THREAD.inside = None

    return timed


def _wrap_optimizer_step(
    original: Function, watcher: Watcher, is_tracing: Callable[[], bool], optimizer_position: int
) -> Function:
    """Return a wrapper that times a `step` method, whose argument at `optimizer_position` is the optimizer.

    Calls inside it are still observed, because its closure may run the whole forward and backward pass.
    """

    def step(*args: Any, **kwargs: Any) -> Any:
        """Call the original `step` and tell the watcher, unless torch.compile is tracing."""
        if is_tracing():
            return original(*args, **kwargs)
        optimizer = args[optimizer_position] if len(args) > optimizer_position else kwargs.get("optimizer")
        outermost, began_s = not THREAD.in_optimizer_step, perf_counter()
        try:
            if outermost:
                THREAD.in_optimizer_step, THREAD.backward_passes = True, 0
            result = original(*args, **kwargs)
            watcher.record_optimizer_step(optimizer, outermost, began_s, perf_counter())
            return result
        except BaseException as error:
            hide_frames(error)
            watcher.record_error(error)
            raise
        finally:
            if outermost:
                THREAD.in_optimizer_step = False

    # This attribute marks the method as wrapped, so that it is not wrapped twice.
    step.gputop = True  # type: ignore[attr-defined]
    return step


def _wrap_graph_replay(original: Function, watcher: Watcher) -> Function:
    """Return a wrapper of `CUDAGraph.replay` that notes that the job replays CUDA graphs."""

    def replay(*args: Any, **kwargs: Any) -> Any:
        watcher.findings.steps.replays_graphs = True
        return original(*args, **kwargs)

    return replay


def _wrap_create_fetcher(original: Function, watcher: Watcher) -> Function:
    """Return a wrapper of the function that a DataLoader's worker calls once, as it starts."""

    def create_fetcher(*args: Any, **kwargs: Any) -> Any:
        watcher.record_new_fetcher()
        return original(*args, **kwargs)

    return create_fetcher


def _replace(owner: Any, name: str, wrap: Function, *arguments: Any) -> None:
    """Replace the function `owner.name` with `wrap(original, *arguments)`, keeping its name and docstring."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(wrap(original, *arguments)))


def _tracing_test(torch: Any) -> Callable[[], bool]:
    """Return this torch's function that says whether torch.compile is tracing, or else one that returns False."""
    test = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None)
    return test or getattr(torch._utils, "is_compiling", bool)  # `bool()` is False


def install(torch: Any, watcher: Watcher) -> None:
    """Wrap torch's module calls, loaders, backward pass, saving and optimizers so that they tell the watcher."""
    is_tracing, dataloader = _tracing_test(torch), torch.utils.data.dataloader
    _keep_from_compiler(torch)
    _replace(torch.nn.Module, "__call__", _wrap_module_call, watcher, is_tracing)

    def time_calls(owner: Any, name: str, record: Function, cpu_clock: Function) -> None:
        _replace(owner, name, _wrap_timed, watcher, is_tracing, record, cpu_clock)

    no_cpu_clock = float  # it returns 0.0, more cheaply than a Python function
    time_calls(dataloader.DataLoader, "__iter__", watcher.record_loader_start, thread_time)
    time_calls(dataloader._BaseDataLoaderIter, "__next__", watcher.record_fetch, thread_time)
    time_calls(torch.autograd, "backward", watcher.record_backward, no_cpu_clock)
    time_calls(torch.serialization, "save", watcher.record_save, no_cpu_clock)
    torch.save = torch.serialization.save
    _replace(torch.cuda.CUDAGraph, "replay", _wrap_graph_replay, watcher)
    _replace(dataloader._DatasetKind, "create_fetcher", _wrap_create_fetcher, watcher)
    _hook_optimizers(torch, watcher, is_tracing)


def _hook_optimizers(torch: Any, watcher: Watcher, is_tracing: Callable[[], bool]) -> None:
    """Wrap the `step` of the gradient scaler and of every optimizer class, whether it is in use already or later."""
    base = torch.optim.Optimizer

    def wrap_step(cls: Any, optimizer_position: int = 0) -> None:
        _replace(cls, "step", _wrap_optimizer_step, watcher, is_tracing, optimizer_position)

    # The scaler is wrapped because it skips the optimizer's `step` on an overflow, and that is still a training step.
    wrap_step(getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler, optimizer_position=1)

    def also_wrap_step(original: Function) -> Function:
        """Extend torch's method that patches an optimizer class's `step`, so that it adds the probe's wrapper too."""

        def patch(self: Any) -> None:
            """Let torch patch this optimizer's class, note that an optimizer exists, and wrap its `step` once."""
            original(self)
            if not is_tracing():
                watcher.record_new_optimizer()
                if not hasattr(type(self).step, "gputop"):
                    wrap_step(type(self))

        return patch

    # torch wraps a class's `step` when it makes the first optimizer of that class, and so does the probe.
    _replace(
        base, "_patch_step_function" if hasattr(base, "_patch_step_function") else "_hook_for_profile", also_wrap_step
    )
    classes_in_use = [cls for cls in subclasses(base) if hasattr(vars(cls).get("step"), "hooked")]
    for cls in classes_in_use:
        watcher.record_new_optimizer()
        wrap_step(cls)

    def record_unwrapped_step(optimizer: Any, *_: Any) -> None:
        """Record an optimizer step that bypassed the wrapper. Its start time is unknown, and is given as 0."""
        if not is_tracing() and not THREAD.in_optimizer_step:
            watcher.record_optimizer_step(optimizer, True, 0.0, perf_counter())  # True: it is the outermost `step`

    # A learning-rate scheduler that was made before these wrappers still calls the unwrapped `step`.
    register = getattr(sys.modules[base.__module__], "register_optimizer_step_post_hook", None)
    if classes_in_use and register:
        register(record_unwrapped_step)


def _keep_from_compiler(torch: Any) -> None:
    """Tell torch.compile to skip this package's functions, which it would try to compile after a graph break."""
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if frames is None:
        return

    def skip(code: CodeType, calls_the_job: bool) -> None:
        """Have torch.compile skip this code, its inner functions and, unless it `calls_the_job`, what it calls."""
        if hasattr(frames, "set_code_exec_strategy"):
            callee_action = frames._FrameAction.DEFAULT if calls_the_job else frames._FrameAction.SKIP
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, callee_action))
        else:
            frames.skip_code(code)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                skip(constant, calls_the_job)

    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__package__}."):
            for function in _functions_defined_in(module):
                # Only this module's wrappers call the job's code, which must still be compiled.
                skip(function.__code__, calls_the_job=name == __name__)


def _functions_defined_in(module: Any) -> Iterator[FunctionType]:
    """Yield a Python module's own functions, methods and property getters, and the functions that they wrap."""
    definitions = [value for value in vars(module).values() if getattr(value, "__module__", None) == module.__name__]
    members = [member for cls in definitions if isinstance(cls, type) for member in vars(cls).values()]
    for value in definitions + members:
        for function in (value, getattr(value, "fget", None), getattr(value, "__wrapped__", None)):
            if isinstance(function, FunctionType):
                yield function
