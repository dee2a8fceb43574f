"""Tracks which hooked calls each thread is inside."""

from __future__ import annotations

import threading
from typing import Any

IN_TIMED_CALL = True  # the value of `ThreadState.inside` while nested calls are only passed through


class ThreadState(threading.local):
    """Which hooked calls the current thread is inside. Each thread has its own values."""

    # None outside every hooked call, IN_TIMED_CALL within one, or the LayerInspection of the call in progress.
    inside: Any = None
    in_optimizer_step = False
    backward_passes = 0  # since the latest optimizer step began
    products_count_for_step = False  # the matrix products that it runs are part of the job's steps
    in_product = False  # it is inside an operator whose FLOPs are being counted


THREAD = ThreadState()
