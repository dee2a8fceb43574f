"""Poll the GPUs of every backend, so that a GPU that hangs holds up no other.

Each GPU has at most one poll in flight, and there are as many threads as GPUs. While the drivers answer quickly, one
thread polls all GPUs in turn, because waking a thread for each would cost as much as the polls.
"""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from gputop.collectors.gpus.backend import Backend, GpuReader, PollRequest, PollResult
from gputop.collectors.poller_thread import PollerThreads, wait
from gputop.errors import SourceError
from gputop.samples import Device, Gpu, Placement

POLL_TIMEOUT_S = 0.9  # a GPU that has not answered by then is stale in this sample
FIRST_POLL_TIMEOUT_S = 10  # for a driver that is slow, so long as it goes on answering
ADD_THREADS_AFTER_S = 0.02  # after this long, each GPU that is still waiting for its turn gets a thread of its own
RESTART_EVERY_S = 4.9  # while all of a backend's GPUs are lost


class _BackendState:
    """One backend's GPUs, and the progress of its restart."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.indices: list[int] = []  # each GPU's index on the host, in the driver's order
        self.restart: Future[None] | None = None  # while one is under way
        self.next_restart_at = 0.0  # on the monotonic clock


class GpuPoller:
    """Polls all of the host's GPUs, which it numbers from 0 in the order of the backends."""

    def __init__(self, backends: Sequence[Backend]) -> None:
        self.readers: list[GpuReader] = []  # by index
        self._states = [_BackendState(backend) for backend in backends]
        self._threads = PollerThreads("gpu", 0)
        self._outcomes: dict[int, PollResult | Exception | None] = {}  # by index; None while queued or in flight
        self._placements: dict[int, list[Placement]] = {}  # by index, as last read
        for state in self._states:
            self._make_readers(state)

    @property
    def placements(self) -> list[Placement]:
        """The processes on each GPU, as the drivers last listed them."""
        return [placement for index in sorted(self._placements) for placement in self._placements[index]]

    @property
    def driver_version(self) -> str | None:
        """The version of the first driver that gives one."""
        return next(filter(None, (state.backend.driver_version for state in self._states)), None)

    @property
    def cuda_version(self) -> str | None:
        """The highest CUDA version that the driver supports, if a driver gives one."""
        return next(filter(None, (state.backend.cuda_version for state in self._states)), None)

    def close(self) -> None:
        self._threads.close()

    async def poll(self, request: PollRequest, is_first: bool) -> list[PollResult]:
        """Return a result for each GPU that this user may open, within the timeout.

        A GPU that has not answered by then is stale. Its poll is neither repeated nor waited for again: the result is
        returned by the first call after it arrives.
        """
        restarting = self._finish_restarts()
        due = [index for index in range(len(self.readers)) if index not in self._outcomes and index not in restarting]
        await self._run_polls(deque(due), request, is_first)
        results = {}
        for index, reader in enumerate(self.readers):
            if index in restarting:
                result = PollResult(reader.last_known._replace(status="lost"))
            else:
                result = self._take_result(index)
            if not reader.is_forbidden:
                results[index] = result
        if is_first and self.readers and not results:
            hint = self._states[0].backend.permission_hint
            raise SourceError("no-permission", f"No permission to open any GPU. {hint}")
        self._restart_lost_backends(results)
        return list(results.values())

    async def _run_polls(self, queue: deque[int], request: PollRequest, is_first: bool) -> None:
        """Poll the GPUs whose indices are in `queue`, and wait until all have answered or the timeout has passed.

        One thread normally polls them all in turn. If it is slow, each GPU that is still queued gets a thread too.
        """
        if not queue:
            return
        self._outcomes |= dict.fromkeys(queue)  # None marks a poll as not finished
        work = partial(self._poll_queue, queue, request)
        thread_count = len(queue) if is_first else 1  # first polls are slow, so they all start at once
        workers = [self._threads.run(work) for _ in range(thread_count)]
        await wait(workers, ADD_THREADS_AFTER_S)
        if not all(worker.done() for worker in workers):
            workers += [self._threads.run(work) for _ in range(len(queue))]
            await wait(workers, POLL_TIMEOUT_S - ADD_THREADS_AFTER_S)
        if is_first:
            await self._wait_for_slow_drivers(workers)

    def _poll_queue(self, queue: deque[int], request: PollRequest) -> None:
        """Poll one GPU after another until `queue` is empty. Several threads may share the queue."""
        while True:
            try:
                index = queue.popleft()
            except IndexError:
                return
            try:
                self._outcomes[index] = self.readers[index].poll(request)
            except Exception as error:
                self._outcomes[index] = error  # `_take_result` raises it on the caller's thread

    async def _wait_for_slow_drivers(self, workers: list[Future[None]]) -> None:
        """Keep waiting for unfinished first polls, up to FIRST_POLL_TIMEOUT_S, while their driver is slow but not hung.

        A driver counts as hung once no poll has begun a new call to it for POLL_TIMEOUT_S.
        """
        deadline = time.monotonic() + FIRST_POLL_TIMEOUT_S
        while unfinished := [self.readers[index] for index, outcome in self._outcomes.items() if outcome is None]:
            hung_at = max(reader.last_call_at for reader in unfinished) + POLL_TIMEOUT_S
            wait_s = min(hung_at, deadline) - time.monotonic()
            if wait_s <= 0:
                return
            await wait(workers, wait_s)

    def _take_result(self, index: int) -> PollResult:
        """Return the result of a GPU's finished poll, or the GPU as stale if the poll is still in flight.

        This also updates the remembered list of the GPU's processes, and raises any exception that the poll raised.
        """
        result = self._outcomes[index]
        if result is None:
            result = PollResult(self.readers[index].last_known._replace(status="stale"))
        else:
            del self._outcomes[index]
        if isinstance(result, Exception):
            raise result
        if result.placements is not None:
            self._placements[index] = result.placements
        elif result.gpu.status != "ok":  # its processes are still there, but their figures are no longer known
            self._placements[index] = [
                placement._replace(memory_bytes=None, util_pct=None) for placement in self._placements.get(index, ())
            ]
        return result

    def _restart_lost_backends(self, results: dict[int, PollResult]) -> None:
        """Begin to restart each backend whose GPUs are all lost, since its driver may have been reloaded."""
        for state in self._states:
            statuses = {results[index].gpu.status for index in state.indices if index in results}
            is_due = state.restart is None and time.monotonic() >= state.next_restart_at
            if statuses == {"lost"} and is_due:
                state.restart = self._threads.run(state.backend.restart)

    def _finish_restarts(self) -> set[int]:
        """Give new readers to each backend that has restarted. Return the indices of the GPUs still restarting."""
        restarting: set[int] = set()
        for state in self._states:
            if state.restart is None:
                continue
            if state.restart.done():
                restart, state.restart = state.restart, None
                state.next_restart_at = time.monotonic() + RESTART_EVERY_S
                restart.result()
                self._make_readers(state)  # even if the restart failed, no handle from before it may be used
            else:
                restarting.update(state.indices)
        return restarting

    def _make_readers(self, state: _BackendState) -> None:
        """Give each of a backend's GPUs a new reader.

        A known GPU keeps its index, even if the driver no longer counts it. A new GPU gets the next free index.
        """
        for position, index in enumerate(state.indices):
            self.readers[index] = state.backend.make_reader(position, self.readers[index].last_known)
        for position in range(len(state.indices), state.backend.gpu_count):
            index = len(self.readers)
            state.indices.append(index)
            self.readers.append(state.backend.make_reader(position, Gpu(Device(index))))
        self._threads.grow_to(len(self.readers))
