"""Watch one host live: each sample is narrowed to the user's scope, recorded, and added to the session."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing

from gputop.advisor.session.session import Session
from gputop.collectors.first_sample import FirstSample
from gputop.collectors.jobs.control import is_alive
from gputop.recording.live_export import LiveExport
from gputop.recording.recording import TICK_S
from gputop.samples import Event, Sample
from gputop.samples.progress import JobProgress
from gputop.scope import Scope


class HostWatch:
    """Reads this machine's samples, and adds each to the `Session` that analyses them and to any export file."""

    def __init__(self, startup: FirstSample, scope: Scope, session: Session) -> None:
        self.session = session
        self.notes = [*scope.notes_on(startup.first), *startup.notes]
        self.live_export = LiveExport(self.notes)
        self.opened_job_id: str | None = None  # set by the monitor while a job's page is open
        self.job_ended = self._has_succeeded = False
        self._collector, self._scope, self._first = startup.collector, scope, scope.narrow(startup.first)

    def begin(self) -> None:
        """Add the first sample to the session, once, so that a frame can be drawn before `samples` is iterated."""
        if not self.session.samples:
            self._add(self._first)

    async def samples(self, interval_s: float, duration_s: float = math.inf) -> AsyncGenerator[Sample, None]:
        """Yield each sample after adding it to the session, until the duration is over or the watched job ends.

        The end of the job is recorded as one more sample, without GPUs.
        """
        self.begin()
        sample = self._first
        yield sample
        pid = self.session.origin.attached_pid
        late_events: list[Event] = []  # of the samples after the job's end, such as the kill that ended it
        async with aclosing(self._collector.samples(interval_s, duration_s)) as samples:
            async for sample in samples:
                sample = self._scope.narrow(sample)
                is_exiting = any(record.is_exiting for record in sample.progress)
                if pid is not None and not (self._scope.job_running or is_exiting or is_alive(pid)):
                    late_events += sample.without_gpus().events
                    # The loop runs once more, so that the last step timings from inside the job are collected.
                    self.end_job(self._has_succeeded)
                else:
                    yield self._add(sample)
        if self.job_ended:
            last = sample.without_gpus()._replace(time_s=round(sample.time_s + TICK_S, 3), events=tuple(late_events))
            yield self._add(last._replace(progress=tuple(map(self._with_known_success, last.progress))))

    def _with_known_success(self, record: JobProgress) -> JobProgress:
        """Count a job that stopped before its last step as finished, if its command is known to have succeeded."""
        has_stopped_early = self._has_succeeded and record.ending == "stopped-short"
        return record._replace(ending="finished") if has_stopped_early else record

    @property
    def has_nothing_to_watch(self) -> bool:
        """Whether there is no GPU, no inference server, no running job, and no job about to report its steps."""
        collector = self._collector
        return not (collector.gpus.readers or collector.servers or self.session.jobs or collector.expects_probe(None))

    def end_job(self, has_succeeded: bool = False) -> None:
        """Record that the job which gputop was asked to watch has ended, and stop collecting."""
        self.job_ended, self._has_succeeded = True, has_succeeded
        self.stop()

    def stop(self) -> None:
        self._collector.stop()

    def _add(self, sample: Sample) -> Sample:
        """Add the sample to the export and the session, and return it."""
        self.live_export.add(sample)
        self.session.add(sample)
        self.notes += self._collector.inspector.take_notes()
        opened_job_ids = {self.opened_job_id} if self.opened_job_id else set()
        self._collector.inspector.opened_job_ids = opened_job_ids | self.session.stopped_job_ids
        return sample
