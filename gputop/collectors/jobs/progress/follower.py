"""Follow one job: find its outputs, read them when they are due, and make its record."""

import contextlib
from collections.abc import Set
from typing import TYPE_CHECKING

from gputop.collectors.jobs.progress.discovery import Search
from gputop.collectors.jobs.progress.ending import judge_ending
from gputop.collectors.jobs.progress.exit_status import ExitWatch, has_ended
from gputop.collectors.jobs.progress.program import describe_program
from gputop.collectors.jobs.watched_job import WatchedJob
from gputop.samples.progress import JobProgress

if TYPE_CHECKING:
    from gputop.collectors.jobs.progress.counter import StepCounter
    from gputop.collectors.jobs.progress.log import Log

MAX_LOGS = 12
READ_EVERY_S = 9.5  # for a job that the user has not opened. An opened one is read at every call
# The search for outputs is repeated for logs that the job opens later, at first soon and then ever more seldom.
FIRST_SEARCH_AFTER_S, LONGEST_SEARCH_AFTER_S, OPENED_SEARCH_AFTER_S = 4, 300, 10
STALE_AFTER_S = 60  # a log that is this far behind another, and three times its usual gap, is no longer written
UNLISTED_S = 120  # a job that has left its GPU is followed for this long, since it may be about to exit
LAUNCHER_EXIT_S = 10  # how long the launcher is waited for after its ranks have ended
LATE_LINES_S = 3  # a shell writes "Killed" after the process has gone
RECORD_KEPT_S = 15  # after that, so that a reader of every tenth sample still gets it
RANKS_END_WITHIN_S = 60  # a rank that ended longer before the last one has nothing to do with the job's end

Identity = tuple[int, int]  # a file's device and inode


class JobFollower:
    """One job's outputs and processes."""

    def __init__(self, job: WatchedJob) -> None:
        self.logs: dict[Identity, Log] = {}
        self.record: JobProgress | None = None
        self._job = job
        self._program = describe_program(job.ranks[0], has_several_ranks=len(job.processes) > 1)
        self._ranks: dict[int, ExitWatch] = {}  # by pid
        self._launchers = [process for process in job.processes if process not in job.ranks]
        self._with_other_writers: set[Identity] = set()
        self._listed_at_s = self._read_at_s = self._searched_at_s = 0.0
        self._search_after_s = 0.0
        self._ended_s: float | None = None

    @property
    def is_running(self) -> bool:
        return self._ended_s is None

    def is_done(self, time_s: float) -> bool:
        """Return whether there is no more to learn or to tell about the job."""
        if self._ended_s is None:
            return time_s - self._listed_at_s > UNLISTED_S
        return time_s - max(self._listed_at_s, self._ended_s) > LAUNCHER_EXIT_S + RECORD_KEPT_S

    def update(self, job: WatchedJob | None, search: Search, time_s: float) -> None:
        """Take the job's present processes, or None if it is no longer listed, and look for new outputs if due."""
        is_changed = job is None or job.ranks != self._job.ranks or not self._ranks
        if job:
            self._job, self._listed_at_s = job, time_s
        if is_changed or self._job.is_opened or time_s - self._read_at_s >= READ_EVERY_S:
            self._check_ranks(time_s)
        after_s = min(self._search_after_s, OPENED_SEARCH_AFTER_S) if self._job.is_opened else self._search_after_s
        if job and self.is_running and time_s - self._searched_at_s >= after_s:
            self._searched_at_s = time_s
            self._search_after_s = min(max(2 * self._search_after_s, FIRST_SEARCH_AFTER_S), LONGEST_SEARCH_AFTER_S)
            self._find_logs(search)

    def _check_ranks(self, time_s: float) -> None:
        """Note which of the job's ranks have ended, and whether all have."""
        for process in self._job.ranks:
            if process.pid not in self._ranks:
                self._ranks[process.pid] = ExitWatch(process)
        for watch in self._ranks.values():
            watch.poll(time_s)
        if any(watch.ended_s is None for watch in self._ranks.values()):
            self._ended_s = None
            recent_s = time_s - RANKS_END_WITHIN_S
            self._ranks = {pid: watch for pid, watch in self._ranks.items() if (watch.ended_s or time_s) >= recent_s}
        elif self._ended_s is None:
            self._ended_s = time_s

    def _find_logs(self, search: Search) -> None:
        """Open the outputs that are new, and close those that the job has stopped using and that show no steps."""
        has_text_steps = any(log.counter and log.is_text for log in self.logs.values())
        found_by_identity = {found.identity: found for found in search.outputs_of(self._job, not has_text_steps)}
        unused = [identity for identity in self.logs if identity not in found_by_identity]
        for identity in unused[: max(len(self.logs) + 1 - MAX_LOGS, 0)]:
            self.logs.pop(identity).output.close()
        for identity, found in found_by_identity.items():
            if identity not in self.logs and len(self.logs) < MAX_LOGS:
                from gputop.collectors.jobs.progress.log import Log  # its patterns take 15 ms to compile

                with contextlib.suppress(OSError):
                    if output := found.open():
                        self.logs[identity] = Log(output, self._program)
        if self._job.is_opened:  # the other jobs on GPUs are all followed, but those on no GPU have to be looked for
            self._with_other_writers = {
                identity
                for identity, found in found_by_identity.items()
                if identity in self.logs and search.has_other_writer(self._job, found)
            }

    def read(self, shared: Set[Identity], time_s: float) -> None:
        """Read the outputs if that is due, and update the record. Nothing is taken from those that are `shared`."""
        is_exiting = self._is_exiting(time_s)
        if self._ended_s is None:
            is_due = self._job.is_opened or time_s - self._read_at_s >= READ_EVERY_S
        else:
            was_exiting = self.record is None or self.record.is_exiting or not self.record.ending
            is_due = was_exiting or time_s - self._ended_s <= LATE_LINES_S
        if not is_due:
            return
        self._read_at_s = time_s
        for identity, log in self.logs.items():
            log.read(time_s)
            if identity in shared or identity in self._with_other_writers:
                log.forget()
        self.record = self._steps()
        if self._ended_s is not None:
            ending, error = self._judge_ending(self._ended_s)
            record = self.record or JobProgress(self._job.id)
            self.record = record._replace(ending=ending, error=error, is_exiting=is_exiting)

    def _is_exiting(self, time_s: float) -> bool:
        """Return whether the ranks have just ended, and their launcher has not."""
        is_recent = self._ended_s is not None and time_s - self._ended_s < LAUNCHER_EXIT_S
        return is_recent and not all(map(has_ended, self._launchers))

    def _best_counter(self) -> "tuple[Log, StepCounter] | None":
        """Return the log that tells most about the job's steps, with its counter."""
        candidates = [(log, counter) for log in self.logs.values() if (counter := log.counter)]
        latest_s = max((counter.stepped_at_s or 0 for _, counter in candidates), default=0)

        def merit(candidate: "tuple[Log, StepCounter]") -> tuple[bool, ...]:
            log, counter = candidate
            is_fresh = latest_s - (counter.stepped_at_s or 0) <= STALE_AFTER_S + 3 * (counter.longest_gap_s or 0)
            has_total, has_rate = counter.total_steps is not None, counter.meter.has_rate
            return is_fresh, has_rate, has_total, counter.says_training, log.is_text, not log.output.is_screen

        return max(candidates, key=merit, default=None)

    def _steps(self) -> JobProgress | None:
        """Return the record of the job's steps, or None if no output shows any."""
        best = self._best_counter()
        if best is None:
            return None
        log, counter = best
        rate, logs = counter.meter.rate(), self.logs.values()
        return JobProgress(
            self._job.id,
            source=log.output.name,
            step=counter.step,
            total_steps=counter.total_steps,
            counts=counter.counts,
            stepped_at_s=_rounded(counter.stepped_at_s),
            steps_per_s=float(f"{rate.steps_per_s:.4g}") if rate else None,
            rate_error_pct=rate.error_pct if rate else None,
            is_rate_measured=bool(rate and rate.is_measured),
            longest_gap_s=_rounded(counter.usual_gap_s),
            wrote_at_s=_rounded(max(other.wrote_at_s or 0 for other in logs)),
            nan_since_step=next((other.nan_since_step for other in logs if other.nan_since_step is not None), None),
        )

    def _judge_ending(self, ended_s: float) -> tuple[str, str | None]:
        """Return how the job ended, and its error line."""
        reached_total = None
        if best := self._best_counter():
            log, counter = best
            if counter.total_steps and log.is_readable and log.is_text:
                reached_total = counter.step + 2 * counter.stride >= counter.total_steps
        statuses = [watch.status for watch in self._ranks.values() if watch.status is not None]
        if len(statuses) < len(self._ranks) and not any(statuses):  # the rank that failed may be among the unknown
            statuses = []
        return judge_ending([log.last_words for log in self.logs.values()], statuses, reached_total, ended_s)

    def close(self) -> None:
        for log in self.logs.values():
            log.output.close()
        for watch in self._ranks.values():
            watch.close()


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 3)
