"""Sample the stacks of the opened jobs, within a fixed budget of CPU time however many processes they have."""

import os
import re
import resource
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count

from gputop.collectors.host.procfs import clock_step_s, read_whole
from gputop.collectors.jobs.proctree import LOADER_WORKER_NAME, LocalProcess
from gputop.collectors.jobs.stacks.places import PlaceFinder
from gputop.collectors.jobs.stacks.probe_file import read_probe_traces
from gputop.collectors.jobs.stacks.py_spy import Recording, RefusedError
from gputop.collectors.jobs.stacks.trace import Trace, records_of
from gputop.collectors.jobs.watched_job import WatchedJob
from gputop.commandline import is_python
from gputop.samples.stacks import JobStacks, Refusal

CPU_BUDGET = 0.028  # of a core, for py-spy and for reading its output. With the monitor, that stays under 5%
FIRST_RATE_HZ, MIN_RATE_HZ, MAX_RATE_HZ = 70, 10, 100
RECORDING_S = 3  # py-spy takes about 20 ms to start, and gives its samples only when it ends
FIRST_RECORDING_S, FIRST_RECORDINGS = 2, 3  # shorter, since the user waits for the first advice
SHORT_RECORDING_S = 1  # for ranks that stand still, so that all of them are soon seen
IDLE_WAIT_S = 0.5  # also the wait before the first recording, which spares a command that takes only one sample
RETRY_AFTER_S = 60
LOADER_WAIT_SHARE = 0.1  # a rank's workers are sampled while it waits for them for this share of its time
RECORDS_KEPT = 256  # until they are taken


class _Rank:
    """One process that does a job's work, and what its latest stacks showed."""

    def __init__(self, process: LocalProcess) -> None:
        self.process = process
        self.finder = PlaceFinder(process.pid)
        self.waits_for_loader = self.stands_still = False
        self.last_start_s = {False: 0.0, True: 0.0}  # of its latest trace, by whether that is of a worker
        self.has_probe = False
        self.recordings = 0


class StackSampler:
    """Reads the probe's stacks where a process has the probe, and otherwise runs py-spy on one process at a time."""

    def __init__(self) -> None:
        self._jobs: Sequence[WatchedJob] = ()
        self._ranks: dict[int, _Rank] = {}  # by pid
        self._records: deque[tuple[float, JobStacks]] = deque(maxlen=RECORDS_KEPT)  # each with its start time
        self._refusals: dict[str, tuple[Refusal, float]] = {}  # by job, with the monotonic time for another try
        self._rate_hz: float = FIRST_RATE_HZ
        self._recording: Recording | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._record_until_closed, name="py-spy", daemon=True).start()

    def take_records(self, jobs: Sequence[WatchedJob], time_s: float) -> tuple[JobStacks, ...]:
        """Sample these jobs from now on, and return their records since the last call, for the sample of `time_s`."""
        ranks = {}
        for job in jobs:
            for process in filter(_runs_python, job.ranks):
                rank = ranks[process.pid] = self._ranks.get(process.pid) or _Rank(process)
                self._read_probe(job.id, rank)
        self._jobs, self._ranks = jobs, ranks
        now_s = time_s + clock_step_s()  # by the system clock, which the samples' times do not follow
        timed_records = [self._records.popleft() for _ in range(len(self._records))]
        records = [record._replace(age_ms=max(round(1000 * (now_s - start_s)), 0)) for start_s, record in timed_records]
        for job in jobs:
            has_probe = any(ranks[process.pid].has_probe for process in job.ranks if process.pid in ranks)
            if not has_probe and (refused := self._refusals.get(job.id)):
                records.append(JobStacks(job.id, refusal=refused[0]))
        return tuple(records)

    def close(self) -> None:
        self._closed.set()
        if (recording := self._recording) and recording.child.returncode is None:
            recording.child.signal_group(signal.SIGKILL)

    def _read_probe(self, job_id: str, rank: _Rank) -> None:
        """Add the new traces of gputop's probe in a rank and in its workers, if it has the probe."""
        for is_worker in (False, True):
            traces = read_probe_traces(rank.process, is_worker)
            if not is_worker:
                rank.has_probe = bool(traces)
            for trace in traces:
                if trace.started_s > rank.last_start_s[is_worker]:
                    self._add(job_id, rank, trace, is_worker)

    def _add(self, job_id: str, rank: _Rank, trace: Trace, is_worker: bool) -> None:
        """Keep the records of a trace, and note what they mean for the next recordings."""
        pid, rank.last_start_s[is_worker] = rank.process.pid, trace.started_s
        blank = JobStacks(job_id, pid, is_worker, wakeups=None if is_worker else _wakeups(pid))
        timed_records = list(records_of(trace, rank.finder, blank))
        self._records.extend(timed_records)
        spans = [span for _, record in timed_records for span in record.spans]
        if spans and not is_worker:
            waiting_s = sum(span_s for place, span_s in spans if place.activity == "loader-wait")
            rank.waits_for_loader = waiting_s >= LOADER_WAIT_SHARE * sum(span_s for _, span_s in spans)
            rank.stands_still = len(spans) == 1

    def _record_until_closed(self) -> None:
        """Give each opened job its turns with py-spy."""
        while not self._closed.wait(IDLE_WAIT_S):
            for job, rank, worker in self._turns():
                if self._closed.is_set():
                    return
                self._record(job, rank, worker)

    def _turns(self) -> Iterator[tuple[WatchedJob, _Rank, LocalProcess | None]]:
        """Yield the job and rank to record next, with a worker if it is a worker's turn, while there are any.

        The first rank often does more than the others, such as logging. So it gets every second turn of its job, unless
        it stands still.
        """
        for round_number in count():
            jobs = [job for job in self._jobs if self._ranks_to_record(job)]
            if not jobs:
                return
            for job in jobs:
                ranks = self._ranks_to_record(job)
                if len(ranks) > 1 and not ranks[0].stands_still:
                    ranks = [ranks[0], ranks[1 + round_number % (len(ranks) - 1)]]
                for rank in ranks:
                    yield job, rank, None
                    if rank.waits_for_loader and (workers := _loader_workers(job, rank)):
                        yield job, rank, workers[round_number % len(workers)]

    def _ranks_to_record(self, job: WatchedJob) -> list[_Rank]:
        """Return the job's ranks that need py-spy. There are none while a refusal is recent."""
        _, retry_at = self._refusals.get(job.id, (None, 0))
        ranks = [self._ranks.get(process.pid) for process in job.ranks] if time.monotonic() >= retry_at else []
        return [rank for rank in ranks if rank and not rank.has_probe and not rank.process.has_ended()]

    def _record(self, job: WatchedJob, rank: _Rank, worker: LocalProcess | None) -> None:
        """Record a rank or its worker for a few seconds, and then bring the CPU time back within the budget."""
        if rank not in self._ranks_to_record(job):
            return
        is_short = worker or (len(job.ranks) > 1 and any(other.stands_still for other in self._ranks_to_record(job)))
        rate_hz = MIN_RATE_HZ if is_short and not worker else round(self._rate_hz)
        usual_s = FIRST_RECORDING_S if rank.recordings < FIRST_RECORDINGS else RECORDING_S
        rank.recordings += 1
        began_at, cpu_before_s = time.monotonic(), _cpu_s()
        try:
            pid = (worker or rank.process).pid
            self._recording = Recording(pid, rate_hz, SHORT_RECORDING_S if is_short else usual_s)
            trace = self._recording.finish()
        except RefusedError as error:
            if not (worker or rank.process.has_ended()):
                self._refusals[job.id] = error.refusal, time.monotonic() + RETRY_AFTER_S
            return
        self._refusals.pop(job.id, None)
        if not rank.has_probe:
            self._add(job.id, rank, trace, is_worker=worker is not None)
        cpu_s, took_s = _cpu_s() - cpu_before_s, time.monotonic() - began_at
        if not is_short:
            affordable_hz = self._rate_hz * CPU_BUDGET * took_s / max(cpu_s, 0.001)
            self._rate_hz = min(max(affordable_hz, MIN_RATE_HZ), MAX_RATE_HZ)
        if is_short or self._rate_hz == MIN_RATE_HZ:
            self._closed.wait(cpu_s / CPU_BUDGET - took_s)


def _cpu_s() -> float:
    """Return the CPU time of this thread, and of all the child processes that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.thread_time() + children.ru_utime + children.ru_stime


def _runs_python(process: LocalProcess) -> bool:
    """Return whether a process is Python. The executable of another user's is hidden, so its command line decides."""
    is_executable_hidden = not os.path.exists(f"/proc/{process.pid}/exe")
    return bool(is_python(" ".join(process.argv))) if is_executable_hidden else process.is_python()


def _loader_workers(job: WatchedJob, rank: _Rank) -> list[LocalProcess]:
    """Return a rank's DataLoader workers or, with a torch that does not name them, its Python descendants."""
    descendants = [process for process in job.workers.get(rank.process.pid, ()) if process.is_python()]
    return [process for process in descendants if process.stat.name == LOADER_WORKER_NAME] or descendants


def _wakeups(pid: int) -> int | None:
    """Return how often a process's main thread has gone to sleep and woken again, or None if it has ended."""
    match = re.search(rb"^voluntary_ctxt_switches:\s*(\d+)", read_whole(f"/proc/{pid}/status"), re.MULTILINE)
    return int(match[1]) if match else None
