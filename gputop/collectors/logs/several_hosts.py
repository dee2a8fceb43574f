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

from gputop.collectors.logs.clock import Clock
from gputop.collectors.logs.lines import Ledger, batches
from gputop.collectors.logs.log import SWEEPS_SURVEYED, name_notes, origin_of
from gputop.collectors.logs.sweeps import Format, Sweep
from gputop.errors import GputopError
from gputop.recording.snapshot.fleet import MAX_GPUS_IN_ALL
from gputop.samples import Sample

SWEEPS_A_CHUNK = 32  # a pass holds one chunk of each host in memory


class HostSweeps:
    """One host's sweeps: where its full chunks lie in the temporary file, and the rest."""

    def __init__(self) -> None:
        self.chunks: list[tuple[int, int]] = []  # the offset and size of each
        self.rest: list[Sweep] = []
        self.first_stamps: list[float | None] = []
        self.count = self.gpus = 0


class SeveralHosts:
    def __init__(self, log: Format) -> None:
        self._log = log
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._hosts: dict[str | None, HostSweeps] = defaultdict(HostSweeps)
        self._read = 0
        self._end_s: float | None = None
        ledger = Ledger(log.source.name)
        self._parse(ledger)
        self._clocks = {name: Clock(log, host.first_stamps) for name, host in self._hosts.items()}
        self.origin = origin_of(log, list(self._clocks.values()))._replace(fleet=len(self._hosts) > 1)
        notes = [
            *(note for clock in self._clocks.values() for note in clock.notes),
            *log.times.notes.values(),
            *log.notes,
            *(note for host in self._hosts.values() for note in name_notes(host.rest)),
            *ledger.notes,
        ]
        self.notes = self._notes_of_parsing = list(dict.fromkeys(notes))

    def _parse(self, ledger: Ledger) -> None:
        source = self._log.source
        for sweep in self._log.sweeps(batches(source, ledger), ledger):
            stamp_s, facts, gpus, _ = sweep
            host = self._hosts[facts.name]
            if len(host.rest) == SWEEPS_A_CHUNK:
                self._store(host)
            host.rest.append(sweep)
            host.count += 1
            if host.count <= SWEEPS_SURVEYED:
                host.first_stamps.append(stamp_s)
            if len(gpus) > host.gpus:
                host.gpus = len(gpus)
                if sum(each.gpus for each in self._hosts.values()) > MAX_GPUS_IN_ALL:
                    raise GputopError("too-large", f"{source.name} has over {MAX_GPUS_IN_ALL:,} GPUs.")
            if source.is_live and self._has_lasted_long_enough(host, stamp_s):
                return

    def _has_lasted_long_enough(self, host: HostSweeps, stamp_s: float | None) -> bool:
        """A pipe from a tool that is still watching has no end but --duration."""
        hints, first_s = self._log.hints, host.first_stamps[0]
        lasted_s = host.count * (hints.interval_s or 1) if stamp_s is None or first_s is None else stamp_s - first_s
        return hints.duration_s is not None and lasted_s > hints.duration_s

    def _store(self, host: HostSweeps) -> None:
        chunk = pickle.dumps(host.rest)
        host.chunks.append((self._file.tell(), len(chunk)))
        host.rest = []
        try:
            self._file.write(chunk)
            self._file.flush()
        except OSError as error:
            problem = f"A log of several hosts is sorted in {tempfile.gettempdir()}: {error.strerror}."
            raise GputopError("cannot-read", f"{problem} Set TMPDIR, or choose one host with --host.") from None

    def _sweeps_of(self, host: HostSweeps) -> Iterator[Sweep]:
        for offset, size in host.chunks:
            yield from pickle.loads(os.pread(self._file.fileno(), size, offset))
        yield from host.rest

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        ledger = Ledger(self._log.source.name)
        streams = [self._clocks[name].samples(self._sweeps_of(host), ledger, -1) for name, host in self._hosts.items()]
        for self._read, sample in enumerate(heapq.merge(*streams, key=attrgetter("time_s")), 1):
            if sample.time_s > after_s:
                yield sample
        self._end_s = sample.time_s
        self.notes = [*self._notes_of_parsing, *ledger.notes]

    def read_share(self) -> float:
        return self._read / sum(host.count for host in self._hosts.values())

    def end_s(self) -> float:
        if self._end_s is None:
            deque(self.samples(), maxlen=0)
        return self._end_s or 0
