"""All the GPUs. Each has one poll in flight at most, and a thread to spare, so one that hangs holds up no other.

While the driver is quick, one thread polls them all in turn: waking a thread for each costs as much as the polls.
"""

import contextlib
import time
from collections import deque
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING

from gputop.collectors.gpus.nvidia.polls import Driver, Poll, Wanted
from gputop.collectors.poller_thread import PollerThreads, wait
from gputop.errors import SourceError
from gputop.samples import Gpu, Placement

if TYPE_CHECKING:
    from gputop.collectors.gpus.nvidia.gpu import GpuReader

POLL_TIMEOUT_S = 0.9
FIRST_POLL_TIMEOUT_S = 10  # for a driver that is slow, so long as it goes on answering
TURN_S = 0.02  # no GPU waits longer than this for the others
RESTART_EVERY_S = 4.9  # while no GPU answers


def _reader(index: int, last_known: Gpu | None = None) -> "GpuReader":
    from gputop.collectors.gpus.nvidia.gpu import GpuReader  # a pool of no GPUs must work without pynvml

    return GpuReader(index, last_known)


class GpuPool:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.readers = [_reader(index) for index in range(driver.gpus)]
        self._lane = PollerThreads("gpu", driver.gpus)
        self._polls: dict[int, Poll | Exception | None] = {}  # None while it is queued or in flight
        self._listed: dict[int, list[Placement]] = {}
        self._restart: Future[Driver | None] | None = None
        self._restart_due = 0.0

    @property
    def listed(self) -> list[Placement]:
        return [placed for index in sorted(self._listed) for placed in self._listed[index]]

    def close(self) -> None:
        self._lane.close()

    async def poll(self, wanted: Wanted, first: bool) -> list[Poll]:
        """A poll that is late is not waited for again, and counts at the tick after it has ended."""
        if self._restart and not self._has_restarted(self._restart):
            return [
                Poll(reader.last_known._replace(status="lost")) for reader in self.readers if not reader.is_forbidden
            ]
        due = deque(index for index in range(len(self.readers)) if index not in self._polls)
        self._polls |= dict.fromkeys(due)
        poll_due = partial(self._poll_in_turn, due, wanted)
        rounds = [self._lane.run(poll_due) for _ in range(len(due) if first else bool(due))]  # first polls are slow
        await wait(rounds, TURN_S)
        if not all(each.done() for each in rounds):
            rounds += [self._lane.run(poll_due) for _ in range(len(due))]
            await wait(rounds, POLL_TIMEOUT_S - TURN_S)
        if first:
            await self._wait_while_they_move(rounds)
        outcomes = zip(map(self._outcome, range(len(self.readers))), self.readers)
        polls = [poll for poll, reader in outcomes if not reader.is_forbidden]
        if first and self.readers and not polls:
            raise SourceError("no-permission", "No permission to open any GPU. Check the mode of /dev/nvidia0.")
        if polls and all(poll.gpu.status == "lost" for poll in polls) and time.monotonic() >= self._restart_due:
            from gputop.collectors.gpus.nvidia.driver import restart_driver

            self._restart = self._lane.run(restart_driver)
        return polls

    def _poll_in_turn(self, due: deque[int], wanted: Wanted) -> None:
        with contextlib.suppress(IndexError):  # other threads may take the rest
            while True:
                index = due.popleft()
                try:
                    self._polls[index] = self.readers[index].poll(wanted)
                except Exception as error:
                    self._polls[index] = error

    async def _wait_while_they_move(self, rounds: list[Future[None]]) -> None:
        limit = time.monotonic() + FIRST_POLL_TIMEOUT_S
        while late := [self.readers[index] for index, poll in self._polls.items() if poll is None]:
            left_s = min(max(reader.calls.began_at for reader in late) + POLL_TIMEOUT_S, limit) - time.monotonic()
            if left_s <= 0:
                return
            await wait(rounds, left_s)

    def _outcome(self, index: int) -> Poll:
        poll = self._polls[index] and self._polls.pop(index)
        if isinstance(poll, Exception):
            raise poll
        poll = poll or Poll(self.readers[index].last_known._replace(status="stale"))
        if poll.listed is not None:
            self._listed[index] = poll.listed
        elif poll.gpu.status != "ok":  # its processes are still there, but their figures are no longer known
            self._listed[index] = [p._replace(memory_bytes=None, util_pct=None) for p in self._listed.get(index, ())]
        return poll

    def _has_restarted(self, restart: Future[Driver | None]) -> bool:
        """Even if it failed, no handle from before may be used. A GPU that is no longer counted stays, as lost."""
        if not restart.done():
            return False
        self._restart, self._restart_due = None, time.monotonic() + RESTART_EVERY_S
        self.driver = restart.result() or self.driver
        self.readers = [_reader(index, reader.last_known) for index, reader in enumerate(self.readers)]
        self.readers += map(_reader, range(len(self.readers), self.driver.gpus))
        self._lane.widen(len(self.readers))
        return True
