import pytest

from gputop.commands.tune.failure import crash_cause, log_tail, out_of_memory_cause

LAUNCHER = "Traceback:\n" + "  File x\n" * 30 + "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"


@pytest.mark.parametrize(
    "log",
    [
        "RuntimeError: CUDA error: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "RuntimeError: [enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate memory",
        "Traceback:\nMemoryError\n",
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 8 GiB",
        "terminate called after throwing an instance of 'std::bad_alloc'",
        "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.\n\nThe above exception was the direct "
        "cause of the following exception:\nRuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly",
        "[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n[rank0]: RuntimeError: NCCL aborted\n" + LAUNCHER,
        LAUNCHER + "  traceback : Signal 9 (SIGKILL) received by PID 7",
    ],
)
def test_running_out_of_memory_has_many_forms(log):
    assert out_of_memory_cause(1, log)


def test_other_crashes_are_not_out_of_memory():
    assert not out_of_memory_cause(1, "Lower the batch if you see CUDA out of memory\nTraceback:\nKeyError: 'lr'")
    assert not out_of_memory_cause(1, "RuntimeError: CUDA error: an illegal memory access was encountered")
    assert not out_of_memory_cause(-11, "") and crash_cause(-11, "") == "signal 11 (Segmentation fault)"


def test_the_scripts_own_error_is_shown_rather_than_its_launchers_and_stays_text():
    log = "10%\r\x1b[32m50%\n[rank0]: ValueError: bad \x07 password=hunter2\n" + LAUNCHER
    assert crash_cause(1, log) == "exit status 1: ValueError: bad \\x07 password=***"
    assert log_tail(log) == ("50%", "[rank0]: ValueError: bad \\x07 password=***")
