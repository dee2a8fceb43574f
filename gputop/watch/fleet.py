"""Watch several hosts live: each sample is recorded and added to the fleet."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing

from gputop.advisor.fleet.fleet import Fleet
from gputop.collectors.fleet_source import FleetSource
from gputop.errors import SourceError
from gputop.recording.live_export import LiveExport
from gputop.samples import Host, Origin, Sample

WORK_SLICE_S, YIELD_S = 0.006, 0.001  # work pauses this often: a key takes several turns of the loop to be answered
REASONS_SHOWN = 3
SLOW_HOSTS_AWAITED_S = 2


class FleetWatch:
    """Feeds a fleet, and the export if there is one, from a remote source. Create one with `start`."""

    def __init__(self, fleet: Fleet, arrivals: AsyncGenerator[list[Sample], None], notes: list[str]) -> None:
        self.fleet, self.notes, self.live_export = fleet, notes, LiveExport(notes)
        self._arrivals = arrivals
        self._first: list[Sample] = []  # the first batch, until all of it has been added

    @classmethod
    async def start(cls, remote: FleetSource, fleet_of: Callable[[Origin], Fleet]) -> "FleetWatch":
        """Wait until one host answers, and return the watch. Raise SourceError if none does."""
        arrivals = remote.samples()
        try:
            first = await _first_answer(arrivals)
        except BaseException:
            await arrivals.aclose()
            raise
        watch = cls(fleet_of(remote.origin), arrivals, remote.notes)
        watch._first = first
        return watch

    @property
    def is_complete(self) -> bool:
        """Whether every host has answered, or has been given up for now."""
        return not self._first and all(member.host.status != "connecting" for member in self.fleet.sessions.values())

    @property
    def is_under_way(self) -> bool:
        """Whether a stream of reports has waited long enough for the hosts that are slow to answer."""
        return not self._first and self.fleet.duration_s >= SLOW_HOSTS_AWAITED_S

    async def samples(self) -> AsyncGenerator[Sample, None]:
        """Yield each sample after adding it to the fleet. A large batch pauses now and then, to let keys through."""
        async with aclosing(self._arrivals):
            arrived: list[Sample] | None = self._first
            while arrived is not None:
                pause_at = time.monotonic() + WORK_SLICE_S
                for sample in arrived:
                    self.live_export.add(sample)
                    self.fleet.add(sample)
                    if sample is arrived[-1]:
                        self._first = []
                    yield sample
                    if time.monotonic() > pause_at:
                        await asyncio.sleep(YIELD_S)
                        pause_at = time.monotonic() + WORK_SLICE_S
                arrived = await anext(self._arrivals, None)

    async def close(self) -> None:
        await self._arrivals.aclose()
        self.live_export.close()


async def _first_answer(arrivals: AsyncGenerator[list[Sample], None]) -> list[Sample]:
    """Return the first batch in which a host is ok, with the latest status of each other host, in order of time.

    Raise SourceError if every host is lost first, or the source ends.
    """
    latest_by_host: dict[str | None, Sample] = {}
    async for batch in arrivals:
        if any(sample.host.status == "ok" for sample in batch):
            return _with_other_hosts(batch, latest_by_host.values())
        latest_by_host |= {sample.host.name: sample for sample in batch}
        if {sample.host.status for sample in latest_by_host.values()} == {"lost"}:
            break
    raise _unreachable([sample.host for sample in latest_by_host.values()])


def _with_other_hosts(batch: list[Sample], earlier: Iterable[Sample]) -> list[Sample]:
    """Return the batch with the `earlier` samples of the hosts that it lacks, in order of time.

    Those are moved up to the batch's start, because the wait for a first answer is not part of the watch.
    """
    names = {sample.host.name for sample in batch}
    began_s = min(sample.time_s for sample in batch)  # a source may begin with its recent past
    others = [
        sample._replace(time_s=max(sample.time_s, began_s)) for sample in earlier if sample.host.name not in names
    ]
    return sorted([*others, *batch], key=lambda sample: sample.time_s)


def _unreachable(hosts: list[Host]) -> SourceError:
    """Return the error that no host can be read, with the first few reasons and the hosts that each applies to."""
    names_by_reason: dict[str, list[str]] = {}
    for host in hosts:
        names_by_reason.setdefault((host.reason or "no answer").rstrip("."), []).append(host.name or "")
    sentences = [
        f"{first} and {len(others)} more: {reason}." if others else f"{first}: {reason}."
        for reason, (first, *others) in list(names_by_reason.items())[:REASONS_SHOWN]
    ]
    return SourceError("unreachable", " ".join(["No host can be read.", *sentences]))
