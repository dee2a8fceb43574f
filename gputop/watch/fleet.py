"""A live fleet: each sample is recorded and folded."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from gputop.advisor.fleet.fleet import Fleet
from gputop.collectors.fleet_source import Remote
from gputop.errors import SourceError
from gputop.recording.live_export import LiveExport
from gputop.samples import Origin, Sample

WORK_SLICE_S = 0.006  # folding pauses this often: a key takes several turns of the loop to be answered
REASONS_TOLD = 3
SLOW_HOSTS_AWAITED_S = 2


class FleetWatch:
    def __init__(self, fleet: Fleet, arrivals: AsyncGenerator[list[Sample], None], notes: list[str]) -> None:
        self.fleet, self.notes, self.live_export = fleet, notes, LiveExport(notes)
        self._arrivals = arrivals
        self._first: list[Sample] = []

    @classmethod
    async def start(cls, remote: Remote, fleet_of: Callable[[Origin], Fleet]) -> "FleetWatch":
        """Waits for one host to answer. If none does, that is reported before anything else begins."""
        arrivals, latest, first = remote.samples(), dict[str | None, Sample](), list[Sample]()
        try:
            async for samples in arrivals:
                latest |= {sample.host.name: sample for sample in samples}
                if any(sample.host.status == "ok" for sample in samples):  # a source may begin with its recent past
                    names = {sample.host.name for sample in samples}
                    began_s = min(sample.time_s for sample in samples)  # the wait until now is not part of the watch
                    others = (each for name, each in latest.items() if name not in names)
                    first = [*(each._replace(time_s=max(each.time_s, began_s)) for each in others), *samples]
                if first or {each.host.status for each in latest.values()} == {"lost"}:
                    break
            if not first:
                raise _unreachable(list(latest.values()))
        except BaseException:
            await arrivals.aclose()
            raise
        watch = cls(fleet_of(remote.origin), arrivals, remote.notes)
        watch._first = sorted(first, key=lambda sample: sample.time_s)
        return watch

    @property
    def is_complete(self) -> bool:
        """Whether every host has answered, or has been given up for now."""
        return not self._first and all(each.host.status != "connecting" for each in self.fleet.sessions.values())

    @property
    def is_under_way(self) -> bool:
        """Whether a stream of reports has waited long enough for the hosts that are slow to answer."""
        return not self._first and self.fleet.duration_s >= SLOW_HOSTS_AWAITED_S

    async def samples(self) -> AsyncGenerator[Sample, None]:
        """Each after it has been folded."""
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
                        await asyncio.sleep(0.001)
                        pause_at = time.monotonic() + WORK_SLICE_S
                arrived = await anext(self._arrivals, None)

    async def close(self) -> None:
        await self._arrivals.aclose()
        self.live_export.close()


def _unreachable(samples: list[Sample]) -> SourceError:
    by_reason: dict[str, list[str]] = {}
    for host in (sample.host for sample in samples):
        by_reason.setdefault((host.reason or "no answer").rstrip("."), []).append(host.name or "")
    told = [
        f"{first} and {len(others)} more: {reason}." if others else f"{first}: {reason}."
        for reason, (first, *others) in list(by_reason.items())[:REASONS_TOLD]
    ]
    return SourceError("unreachable", " ".join(["No host can be read.", *told]))
