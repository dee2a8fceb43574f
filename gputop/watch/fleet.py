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

MAX_BUSY_S, PAUSE_S = 0.006, 0.001  # work pauses this often: a key takes several turns of the loop to be answered
REASONS_SHOWN = 3
SLOW_HOSTS_AWAITED_S = 2


class FleetWatch:
    """Reads samples from remote hosts, and adds each to the `Fleet` and to any export file. Create one with `start`."""

    def __init__(self, fleet: Fleet, batches: AsyncGenerator[list[Sample], None], notes: list[str]) -> None:
        self.fleet, self.notes, self.live_export = fleet, notes, LiveExport(notes)
        self._batches = batches
        self._first_batch: list[Sample] = []  # the first batch, until all of it has been added

    @classmethod
    async def start(cls, remote: FleetSource, make_fleet: Callable[[Origin], Fleet]) -> "FleetWatch":
        """Wait until one host answers, and return the watch. Raise SourceError if none does."""
        batches = remote.samples()
        try:
            first = await _first_answer(batches)
        except BaseException:
            await batches.aclose()
            raise
        watch = cls(make_fleet(remote.origin), batches, remote.notes)
        watch._first_batch = first
        return watch

    @property
    def is_complete(self) -> bool:
        """Whether the first batch of samples has been added, and no host is still connecting."""
        return not self._first_batch and all(
            member.host.status != "connecting" for member in self.fleet.sessions.values()
        )

    @property
    def is_under_way(self) -> bool:
        """Whether --follow has waited long enough for slow hosts, and should start to print reports without them."""
        return not self._first_batch and self.fleet.duration_s >= SLOW_HOSTS_AWAITED_S

    async def samples(self) -> AsyncGenerator[Sample, None]:
        """Yield each sample after adding it to the fleet.

        During a large batch it sleeps now and then, so that the event loop can handle key presses.
        """
        async with aclosing(self._batches):
            batch: list[Sample] | None = self._first_batch
            while batch is not None:
                pause_at = time.monotonic() + MAX_BUSY_S
                for sample in batch:
                    self.live_export.add(sample)
                    self.fleet.add(sample)
                    if sample is batch[-1]:
                        self._first_batch = []  # tells `is_complete` that all of it has been added
                    yield sample
                    if time.monotonic() > pause_at:
                        await asyncio.sleep(PAUSE_S)
                        pause_at = time.monotonic() + MAX_BUSY_S
                batch = await anext(self._batches, None)

    async def close(self) -> None:
        await self._batches.aclose()
        self.live_export.close()


async def _first_answer(batches: AsyncGenerator[list[Sample], None]) -> list[Sample]:
    """Wait for the first batch of samples in which some host is ok, and return it in order of time.

    Each host that is not in that batch is represented by its latest earlier sample, which carries its status. Raise
    SourceError if every host is lost first, or the batches end.
    """
    latest_by_host: dict[str | None, Sample] = {}
    async for batch in batches:
        if any(sample.host.status == "ok" for sample in batch):
            return _with_other_hosts(batch, latest_by_host.values())
        latest_by_host |= {sample.host.name: sample for sample in batch}
        if {sample.host.status for sample in latest_by_host.values()} == {"lost"}:
            break
    raise _unreachable([sample.host for sample in latest_by_host.values()])


def _with_other_hosts(batch: list[Sample], earlier: Iterable[Sample]) -> list[Sample]:
    """Return the batch, with the `earlier` samples of the hosts that it lacks, in order of time.

    Those samples' times are moved up to the batch's start, so that the wait to connect is not counted as time watched.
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
