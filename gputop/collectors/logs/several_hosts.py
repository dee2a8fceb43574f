"""A log of several hosts as a fleet's recording.

The hosts' rows may be interleaved, or follow one another as after `cat node*.csv`. So the log is parsed once into a
temporary file, host by host, and each pass merges the hosts by time.
"""

import heapq
import os
import pickle
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterator
from operator import attrgetter

from gputop.collectors.logs.clock import SampleClock
from gputop.collectors.logs.lines import Diagnostics, batches
from gputop.collectors.logs.log import FIRST_SAMPLES_READ, origin_of, unnamed_gpu_notes
from gputop.collectors.logs.records import LogFormat, RawSample
from gputop.errors import GputopError
from gputop.recording.snapshot.fleet import MAX_GPUS_IN_ALL
from gputop.samples import Sample

SAMPLES_PER_CHUNK = 32  # a pass holds one chunk of each host in memory


class StoredHost:
    """One host's raw samples. Full chunks are in the temporary file, and the latest ones are in memory."""

    def __init__(self) -> None:
        self.chunks: list[tuple[int, int]] = []  # the offset and size of each
        self.latest: list[RawSample] = []
        self.first_timestamps: list[float | None] = []
        self.sample_count = self.gpu_count = 0


class FleetLog:
    """The recording of a log that has several hosts."""

    def __init__(self, log: LogFormat) -> None:
        """Parse the whole log now, and work out how each host keeps time."""
        self._log = log
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._hosts: dict[str | None, StoredHost] = defaultdict(StoredHost)
        self._samples_read = 0
        self._end_s: float | None = None
        diagnostics = Diagnostics(log.source.name)
        self._parse(diagnostics)
        self._clocks = {name: SampleClock(log, host.first_timestamps) for name, host in self._hosts.items()}
        self.origin = origin_of(log, list(self._clocks.values()))._replace(fleet=len(self._hosts) > 1)
        notes = [
            *(note for clock in self._clocks.values() for note in clock.notes),
            *log.times.notes.values(),
            *log.notes,
            *(note for host in self._hosts.values() for note in unnamed_gpu_notes(host.latest)),
            *diagnostics.notes,
        ]
        self.notes = self._notes_of_parsing = list(dict.fromkeys(notes))

    def _parse(self, diagnostics: Diagnostics) -> None:
        """Read the log once, and store each host's raw samples."""
        source = self._log.source
        for raw_sample in self._log.raw_samples(batches(source, diagnostics), diagnostics):
            timestamp_s, host_record, gpus, _ = raw_sample
            host = self._hosts[host_record.name]
            if len(host.latest) == SAMPLES_PER_CHUNK:
                self._store(host)
            host.latest.append(raw_sample)
            host.sample_count += 1
            if host.sample_count <= FIRST_SAMPLES_READ:
                host.first_timestamps.append(timestamp_s)
            if len(gpus) > host.gpu_count:
                host.gpu_count = len(gpus)
                if sum(other.gpu_count for other in self._hosts.values()) > MAX_GPUS_IN_ALL:
                    raise GputopError("too-large", f"{source.name} has over {MAX_GPUS_IN_ALL:,} GPUs.")
            if source.is_live and self._has_lasted_long_enough(host, timestamp_s):
                return

    def _has_lasted_long_enough(self, host: StoredHost, timestamp_s: float | None) -> bool:
        """Return whether the host's samples cover --duration. A live pipe never ends, so reading it stops there."""
        hints, first_s = self._log.hints, host.first_timestamps[0]
        if hints.duration_s is None:
            return False
        if timestamp_s is None or first_s is None:
            return host.sample_count * (hints.interval_s or 1) > hints.duration_s
        return timestamp_s - first_s > hints.duration_s

    def _store(self, host: StoredHost) -> None:
        """Move the host's latest raw samples from memory to the end of the temporary file."""
        chunk = pickle.dumps(host.latest)
        host.chunks.append((self._file.tell(), len(chunk)))
        host.latest = []
        try:
            self._file.write(chunk)
            self._file.flush()
        except OSError as error:
            problem = f"A log of several hosts is sorted in {tempfile.gettempdir()}: {error.strerror}."
            raise GputopError("cannot-read", f"{problem} Set TMPDIR, or choose one host with --host.") from None

    def _raw_samples_of(self, host: StoredHost) -> Iterator[RawSample]:
        """Yield the host's raw samples in order: those in the temporary file, and then those in memory."""
        for offset, size in host.chunks:
            yield from pickle.loads(os.pread(self._file.fileno(), size, offset))
        yield from host.latest

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        """Yield the samples of all hosts that come after `after_s`, in order of time."""
        diagnostics = Diagnostics(self._log.source.name)
        streams = [
            self._clocks[name].samples(self._raw_samples_of(host), diagnostics, -1)
            for name, host in self._hosts.items()
        ]
        for self._samples_read, sample in enumerate(heapq.merge(*streams, key=attrgetter("time_s")), 1):
            if sample.time_s > after_s:
                yield sample
        self._end_s = sample.time_s
        self.notes = [*self._notes_of_parsing, *diagnostics.notes]

    def read_share(self) -> float:
        """Return the share of the samples that the latest pass has yielded, from 0 to 1."""
        return self._samples_read / sum(host.sample_count for host in self._hosts.values())

    def end_s(self) -> float:
        """Return the time of the last sample. The first call may take a pass over all the samples."""
        if self._end_s is None:
            deque(self.samples(), maxlen=0)
        return self._end_s or 0
