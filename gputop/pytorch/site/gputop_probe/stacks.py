"""Samples one thread's stack from a background thread, and writes the last few seconds of samples for gputop."""

from __future__ import annotations

import _thread
import contextlib
import gc
import json
import random
import resource
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from .feed import SCHEMA, write_file

# The mean time between samples: short at first, so that a brief job gets enough of them, and then long, to cost less.
FIRST_INTERVAL_S, LATER_INTERVAL_S, FIRST_SAMPLES = 0.0125, 0.1, 2000
TRACE_S, TRACES_KEPT = 1, 5  # gputop reads the file every 2 s
MAX_FRAMES = 200  # the innermost of a deeper stack
LONG_WAIT_S = 0.0005  # for the GIL. A model's own Python code never holds it this long between two operators
FORCED_STACK_KEPT_S = 2


class StackSampler:
    """Samples the stack of the thread that creates it, until `stop` is called."""

    def __init__(self, folder: str, name: str, count_model_calls: Callable[[], int]) -> None:
        """Start to sample into the file `name`. `count_model_calls()` says how often a model has been called."""
        self._folder, self._name, self._count_model_calls = folder, name, count_model_calls
        self._thread_id = _thread.get_ident()
        self._random = random.Random()  # of its own, which leaves the job's random state alone
        self._samples_taken = 0
        self._forced_stack: list[tuple[Any, ...]] = []  # the last one for which the GIL had to be taken by force
        self._forced_at_s = 0.0
        self._is_stopped = False
        with contextlib.suppress(RuntimeError):  # there are no threads to be had
            _thread.start_new_thread(self._run, ())

    def stop(self) -> None:
        self._is_stopped = True

    def _run(self) -> None:
        """Write a trace each second. On any error the sampling ends, and the rest of the probe goes on."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # signals must go to the job's threads
        traces: deque[str] = deque(maxlen=TRACES_KEPT)
        with contextlib.suppress(Exception):
            while True:
                trace = self._take_trace()
                if self._is_stopped:
                    return
                traces.append(json.dumps(trace))
                write_file(self._folder, self._name, f'{{"schema": "{SCHEMA}", "traces": [{",".join(traces)}]}}')

    def _take_trace(self) -> dict[str, Any]:
        """Sample for about a second. Each sample stands for the time since the one before, however late it is."""
        started_s, calls_before = time.time(), self._count_model_calls()
        began_s = last_s = time.perf_counter()
        frames: dict[tuple[Any, ...], int] = {}
        samples = []
        while last_s - began_s < TRACE_S and not self._is_stopped:
            stack = self._wait_and_sample()
            now_s = time.perf_counter()
            samples.append((round(1000 * (now_s - last_s)), [frames.setdefault(frame, len(frames)) for frame in stack]))
            last_s = now_s
        model_ran = self._count_model_calls() > calls_before
        return {"started_s": started_s, "model_ran": model_ran, "frames": list(frames), "samples": samples}

    def _wait_and_sample(self) -> list[tuple[Any, ...]]:
        """Sleep for a random time, so as not to keep time with a step, and return the stack of that moment.

        This thread needs the GIL to look. If the job is running Python code, the GIL comes either by force after the
        switch interval, or sooner because that code has ended in a call that releases it. The stack then shows that
        call, and not the code. The last stack that was seen by force stands in for it.
        """
        self._samples_taken += 1
        mean_s = FIRST_INTERVAL_S if self._samples_taken <= FIRST_SAMPLES else LATER_INTERVAL_S
        sleep_s, sleeps_before = mean_s * self._random.uniform(0.5, 1.5), _sleep_count()
        due_s = time.perf_counter() + sleep_s
        time.sleep(sleep_s)
        now_s, has_waited_for_gil = time.perf_counter(), _sleep_count() > sleeps_before + 1
        stack = _stack_of(self._thread_id)
        if has_waited_for_gil and now_s - due_s >= sys.getswitchinterval():
            self._forced_stack, self._forced_at_s = stack, now_s
        elif has_waited_for_gil and now_s - due_s >= LONG_WAIT_S and now_s - self._forced_at_s < FORCED_STACK_KEPT_S:
            return self._forced_stack
        return stack


def _sleep_count() -> int:
    """Return how often this thread has gone to sleep. A wait for the GIL counts, and a wait for a core does not."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _stack_of(thread_id: int) -> list[tuple[Any, ...]]:
    """Return the path, line and function of each of a thread's frames, the outermost first."""
    was_collecting = gc.isenabled()
    gc.disable()  # before Python 3.12, a garbage collection within the next call can deadlock the interpreter
    try:
        frames = sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()
    frame = frames.get(thread_id)
    frames.clear()  # it holds this function's frame too. That cycle would keep the job's frames and tensors alive
    stack: list[tuple[Any, ...]] = []
    while frame is not None and len(stack) < MAX_FRAMES:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack[::-1]
