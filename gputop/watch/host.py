"""A live session: each sample is narrowed to the user's scope, recorded, and folded."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing

from gputop.advisor.session.session import Session
from gputop.collectors.jobs.control import is_alive
from gputop.collectors.opening import Opening
from gputop.recording.live_export import LiveExport
from gputop.samples import Sample
from gputop.scope import Scope

TICK_S = 0.001  # of the samples' clock


class HostWatch:
    def __init__(self, opening: Opening, scope: Scope, session: Session) -> None:
        self.session = session
        self.notes = [*scope.notes_on(opening.first), *opening.notes]
        self.live_export = LiveExport(self.notes)
        self.job_ended = False
        self._collector, self._scope, self._first = opening.collector, scope, scope.narrow(opening.first)

    def begin(self) -> None:
        """Folds the first of the `samples` ahead, for a first frame."""
        if not self.session.samples:
            self._fold(self._first)

    async def samples(self, interval_s: float, duration_s: float = math.inf) -> AsyncGenerator[Sample, None]:
        """Each after it has been folded. They end with the duration, or with the job that was attached to."""
        self.begin()
        yield (sample := self._first)
        pid = self.session.origin.attached_pid
        async with aclosing(self._collector.samples(interval_s, duration_s)) as samples:
            async for sample in samples:
                sample = self._scope.narrow(sample)
                if pid is not None and not self._scope.job_running and not is_alive(pid):
                    self.end_job()  # after one more look, for a probe's last report
                else:
                    yield self._fold(sample)
        if self.job_ended:
            yield self._fold(sample.without_gpus()._replace(time_s=round(sample.time_s + TICK_S, 3)))

    @property
    def is_spent(self) -> bool:
        """There is no GPU or server, and the jobs with a probe have ended."""
        collector = self._collector
        return not (collector.gpus.readers or collector.servers or self.session.jobs or collector.expects_probe(None))

    def end_job(self) -> None:
        self.job_ended = True
        self.stop()

    def stop(self) -> None:
        self._collector.stop()

    def _fold(self, sample: Sample) -> Sample:
        self.live_export.add(sample)
        self.session.add(sample)
        return sample
