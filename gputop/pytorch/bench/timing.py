"""A device, and how work on it is timed."""

import time
from collections.abc import Callable
from typing import Any

import torch

WARM_SHARE = 0.25  # of a test's time is not measured, while clocks rise and the power limit takes hold
ROUNDS, MIN_ROUNDS = 15, 3
LONGEST_ROUND_S = 0.5


class Device:
    """The GPU or CPU that is benchmarked, with the means to time work on it."""

    def __init__(self, kind: str, heartbeat: Callable[[], object] = lambda: None) -> None:
        """`kind` is "cuda" or "cpu". `heartbeat` is called whenever the device has finished some work."""
        self.kind, self.is_gpu, self._heartbeat = kind, kind == "cuda", heartbeat
        self.capability: tuple[int, int] = torch.cuda.get_device_capability() if self.is_gpu else (0, 0)

    def wait(self) -> None:
        """Wait until the device has finished all queued work."""
        if self.is_gpu:
            torch.cuda.synchronize()

    def check(self) -> None:
        """Run a tiny kernel. This raises after any CUDA fault, since those last as long as the process."""
        torch.ones(8, device=self.kind).sum().item()

    def free_bytes(self) -> float:
        """Empty the allocator's cache and return the GPU's free memory. A CPU's counts as infinite."""
        if not self.is_gpu:
            return float("inf")
        torch.cuda.empty_cache()
        return float(torch.cuda.mem_get_info()[0])

    def seconds_each(self, work: Callable[[], Any], calls: int = 1) -> float:
        """Call `work` so many times and return the mean seconds per call, waiting for the device before and after."""
        self.wait()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        self.wait()
        taken_s = time.perf_counter() - began
        self._heartbeat()
        return taken_s / calls

    def rounds(
        self,
        work: Callable[[], Any],
        seconds: float,
        warm_share: float = WARM_SHARE,
        between: Callable[[], object] = lambda: None,
    ) -> list[float]:
        """Repeat `work` in rounds for about `seconds`, and return the seconds per call in each round.

        The first call, which loads kernels, and the rounds in the first `warm_share` of the time are left out.
        `between` is called after each round.
        """
        round_s = min(seconds * (1 - warm_share) / ROUNDS, LONGEST_ROUND_S)
        began_s, call_s = time.monotonic(), self.seconds_each(work)
        if self.is_gpu:  # loading kernels can take longer than the whole test, so start the clock again
            began_s, call_s = time.monotonic(), self.seconds_each(work)
        times: list[float] = []
        while (spent_s := time.monotonic() - began_s) < seconds or len(times) < MIN_ROUNDS:
            call_s = self.seconds_each(work, max(round(round_s / call_s), 1))
            if spent_s >= warm_share * seconds:
                times.append(call_s)
            between()
        return times
