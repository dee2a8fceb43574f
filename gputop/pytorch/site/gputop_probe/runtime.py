"""What torch and the system say about this process. Nothing here starts CUDA or waits for a device."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import signal
import sys
import traceback
from typing import Any

OUT_OF_MEMORY_PHRASES = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "_ALLOC_FAILED")
# The report's name for each of the CUDA allocator's statistics.
ALLOCATOR_STATS = {
    "allocated_peak_bytes": "allocated_bytes",
    "reserved_peak_bytes": "reserved_bytes",
    "allocator_retries": "num_alloc_retries",
}
# The names of the kernels in which Inductor does products itself: Triton's templates, and its own for the CPU.
GENERATED_PRODUCT_KERNELS = (b"triton_tem_", b"micro_gemm")


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether the error is Python's or torch's report that host or GPU memory ran out."""
    if isinstance(error, RuntimeError) and error.args and isinstance(error.args[0], str):
        return any(phrase in error.args[0] for phrase in OUT_OF_MEMORY_PHRASES)
    return isinstance(error, MemoryError)


def is_from_signal_handler(error: BaseException) -> bool:
    """Say whether one of the job's signal handlers raised the error, as at a time limit.

    A handler can interrupt the probe's code. Its error is no fault of the probe's, and must reach the job.
    """
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def hide_frames(error: BaseException) -> None:
    """Remove this package's leading frames from the error's traceback, so that the job sees only its own.

    Before Python 3.11, `raise` puts one back.
    """
    while error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__package__") == __package__:
        error.__traceback__ = error.__traceback__.tb_next


def is_tracing(torch: Any) -> bool:
    """Say whether TorchScript or an export is tracing the model, so that a call is not a real pass."""
    compiler = getattr(torch, "compiler", None)
    return bool(torch._C._get_tracing_state() or getattr(compiler, "_is_compiling_flag", False))


def is_compiling() -> bool:
    """Say whether torch.compile is at work in this thread. It runs operators to trace them and to time them."""
    guards = sys.modules.get("torch._guards")
    return guards is not None and bool(guards.CompileContext.try_get() or guards.TracingContext.try_get())


def in_autocast(torch: Any) -> bool:
    """Say whether this thread is in an autocast block.

    `is_autocast_enabled` is already false by the time a kernel runs, so this uses the nesting depth. That has no
    getter, so it is incremented and then decremented, which returns it.
    """
    torch.autocast_increment_nesting()
    return bool(torch.autocast_decrement_nesting())


def autocast_dtype(torch: Any, device: Any) -> Any:
    """Return the type to which autocast casts on that device, or None if it is off."""
    device_type = device.type
    if hasattr(torch, "get_autocast_dtype"):
        return (
            torch.get_autocast_dtype(device_type)
            if device_type != "meta" and torch.is_autocast_enabled(device_type)
            else None
        )
    if device_type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def in_backward(torch: Any) -> bool:
    """Say whether this thread is running a backward pass of autograd."""
    return hasattr(torch._C, "_current_graph_task_id") and torch._C._current_graph_task_id() != -1


def in_autograd_function(torch: Any) -> bool:
    """Say whether this thread is in an autograd Function's `forward`, as under reentrant checkpointing.

    Grad mode is off there, although gradients will be computed. Unlike `no_grad`, it turns forward-mode autograd off
    too, which otherwise only inference mode does.
    """
    forward_mode = getattr(torch._C, "_is_fwd_grad_enabled", None)
    return bool(forward_mode and not forward_mode() and not torch.is_inference_mode_enabled())


def _allows_tf32(backend: Any, legacy_backend: Any) -> bool:
    """Say whether a backend allows TF32.

    The legacy `allow_tf32` is read only where `fp32_precision` does not exist, because it raises once a job has set the
    newer one.
    """
    setting = getattr(backend, "fp32_precision", None)
    return bool(legacy_backend.allow_tf32) if setting is None else bool(setting == "tf32")


def settings(torch: Any, device: Any) -> dict[str, Any]:
    """Return torch's version, threads and device type, and on CUDA its TF32 and cuDNN settings and the GPU's UUID."""
    facts = {"torch": str(torch.__version__), "threads": torch.get_num_threads(), "device": device and device.type}
    if device is not None and device.type == "cuda" and torch.cuda.is_initialized():
        matmul, properties = torch.backends.cuda.matmul, torch.cuda.get_device_properties(device)
        facts["tf32"] = _allows_tf32(matmul, matmul) and has_tf32(torch, device)
        facts["cudnn_benchmark"] = bool(torch.backends.cudnn.benchmark)
        if hasattr(properties, "uuid"):
            uuid = str(properties.uuid)
            facts["gpu_uuid"] = uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"
    return facts


def has_tf32(torch: Any, device: Any) -> bool:
    """Say whether the GPU has TF32 (Ampere or later), and the environment does not turn it off."""
    return torch.cuda.get_device_properties(device).major >= 8 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def convolves_in_tf32(torch: Any, device: Any) -> bool:
    """Say whether fp32 convolutions run in TF32. cuDNN has its own setting for that, which is on by default."""
    cudnn = torch.backends.cudnn
    return bool(cudnn.enabled) and _allows_tf32(getattr(cudnn, "conv", None), cudnn) and has_tf32(torch, device)


def compiled_graphs() -> int:
    """Return how many graphs torch.compile has made in this process, without importing it."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def has_compiled() -> bool:
    return compiled_graphs() > 0


def has_generated_product_kernels() -> bool:
    """Say whether torch.compile has generated its own matrix-multiply kernels, which bypass torch's dispatcher."""
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    modules = getattr(cache, "modules", None) or getattr(cache, "cache", {}).values()
    return any(_has_product_kernel(module.__file__) for module in list(modules))


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _has_product_kernel(path: str) -> bool:
    """Say whether a source file generated by Inductor contains a matrix product kernel."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        source = file.read()
        return any(name in source for name in GENERATED_PRODUCT_KERNELS)
    return False


def rank(torch: Any) -> dict[str, int]:
    """Return the rank and world size from torch.distributed, or else from the environment, or else nothing."""
    distributed = getattr(torch, "distributed", None)
    if distributed and distributed.is_available() and distributed.is_initialized():
        return {"rank": distributed.get_rank(), "world_size": distributed.get_world_size()}
    variables = {name: os.environ.get(name.upper(), "") for name in ("rank", "world_size")}
    return {name: int(text) for name, text in variables.items()} if all(map(str.isdecimal, variables.values())) else {}


def memory(torch: Any, device: Any) -> dict[str, int]:
    """Return the peak RSS and the CUDA allocator's figures, each from the GPU on which it is highest."""
    counts = {"rss_peak_bytes": _rss_peak_bytes()}
    uses_cuda = torch is not None and torch.cuda.is_initialized()
    if uses_cuda and (device is None or device.type == "cuda"):
        with contextlib.suppress(RuntimeError):  # an allocator that the job has plugged in may keep no figures
            for stats in map(torch.cuda.memory_stats_as_nested_dict, range(torch.cuda.device_count())):
                for reported_name, key in ALLOCATOR_STATS.items():
                    if key in stats:
                        figure = stats[key]["all"]["peak"] if key.endswith("_bytes") else stats[key]
                        counts[reported_name] = max(figure, counts.get(reported_name, 0))
    return counts


def _rss_peak_bytes() -> int:
    """Return this process's peak resident memory. /proc comes first, since getrusage inherits the parent's peak."""
    with contextlib.suppress(OSError, IndexError), open("/proc/self/status", "rb") as status:
        return 1024 * int(status.read().split(b"VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
