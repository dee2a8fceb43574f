"""Tracks which hooked calls each thread is inside."""

from __future__ import annotations

import threading
from typing import Any

IN_TIMED_CALL = True  # the value of `ThreadState.inside` while nested calls are only passed through


class ThreadState(threading.local):
    """Which hooked calls the current thread is inside. Each thread has its own values."""

    # None outside every hooked call, IN_TIMED_CALL within one, or the LayerInspection of the call in progress.
    inside: Any = None
    optimizing = False  # it is inside an optimizer's step
    backwards = 0  # backward passes since the latest optimizer step began
    takes_steps = False  # the products that it runs are part of the job's steps
    in_product = False  # it is inside an operator whose FLOPs are being counted


THREAD = ThreadState()
