"""Work out which local processes are on which GPUs.

On a plain host the driver's list says so. In a container the driver may give the host's pids, or list nothing. An
entry of the driver's that matches no local process is called foreign here.
"""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gputop.collectors.jobs.holders import DeviceHolders
from gputop.collectors.jobs.process_list import gpu_index_of
from gputop.collectors.jobs.proctree import LocalProcess, ProcessTree
from gputop.samples import Gpu, Placement
from gputop.units import MIB

UNLISTED_MEMORY_BYTES = 300 * MIB  # about one CUDA context: with more in use, a GPU has a process, listed or not
REINFER_EVERY_S = 20  # inference opens every process's descriptors, which is slow

PossibleGpus = dict[int, list[int]]  # by pid, the indices of the GPUs that a local process may be on


class Attribution(NamedTuple):
    """The placements of local processes, and the driver's entries that match none."""

    local: list[Placement]
    foreign: list[Placement]


class Attributor:
    """Matches the driver's entries to local processes, and remembers the matches from one call to the next."""

    def __init__(self, tree: ProcessTree, in_container: bool, attached_pid: int | None) -> None:
        self._tree = tree
        self._in_container = in_container
        self._holders = DeviceHolders(tree, attached_pid)
        self._matches: dict[tuple[int, int], LocalProcess | None] = {}  # by the pid and the GPU that the driver gives
        self._guesses: PossibleGpus = {}
        self._guesses_inputs: object = None  # what `_guesses` was worked out from

    def attribute(
        self, gpus: Sequence[Gpu], listed: Sequence[Placement], probe_uuids: Mapping[int, str | None]
    ) -> Attribution:
        """Return the placements of local processes, and the entries of `listed` that remain foreign.

        `probe_uuids` has, by pid, the UUID of the GPU that a probe says it uses, or None if it is on the CPU.
        """
        local, foreign = self._split_by_pid(gpus, listed)
        unlisted_pids = probe_uuids.keys() - {placement.pid for placement in local}
        probe_gpus = {pid: gpu_index_of(probe_uuids[pid], gpus) for pid in unlisted_pids}
        guesses = self._guess(gpus, local, foreign)
        if guesses is None and all(index is None for index in probe_gpus.values()):
            return Attribution(local, [])
        inferred, foreign = _pair(_with_probes(guesses or {}, probe_gpus, foreign), foreign)
        for placement in inferred:
            local.append(placement._replace(attribution="probe") if placement.pid in probe_gpus else placement)
        return Attribution(local, foreign)

    def _split_by_pid(self, gpus: Sequence[Gpu], listed: Sequence[Placement]) -> Attribution:
        """Sort the driver's entries by whether their pids are local. Those of processes that have ended are dropped."""
        has_host_pids = any(
            entry.pid not in self._tree.by_pid and not self._matches.get((entry.pid, entry.gpu)) for entry in listed
        )
        self._matches = {(entry.pid, entry.gpu): self._match(entry, gpus, has_host_pids) for entry in listed}
        local, foreign = [], []
        for entry in listed:
            process = self._matches[entry.pid, entry.gpu]
            if process is None:
                foreign.append(entry)
            elif process is self._tree.by_pid.get(entry.pid):
                local.append(entry)
        return Attribution(local, foreign)

    def _match(self, entry: Placement, gpus: Sequence[Gpu], has_host_pids: bool) -> LocalProcess | None:
        """Return the local process, running or ended, that one of the driver's entries is about, or None.

        An equal pid is not proof. The driver lists a process for a while after its end, when the pid may be reused.
        And in a container, a pid of the host may equal that of an unrelated local process.
        """
        current, earlier = self._tree.by_pid.get(entry.pid), self._matches.get((entry.pid, entry.gpu))
        if current is None:
            return earlier
        is_trusted = current.started_s == earlier.started_s if earlier else not self._in_container
        if is_trusted:
            return current
        open_minors = self._holders.open_minors(entry.pid)
        if open_minors is None:  # its open files cannot settle it
            return earlier if earlier or has_host_pids else current
        has_gpu_open = any(gpu.device.minor in open_minors for gpu in gpus if gpu.device.index == entry.gpu)
        return current if has_gpu_open else earlier

    def _guess(self, gpus: Sequence[Gpu], local: list[Placement], foreign: list[Placement]) -> PossibleGpus | None:
        """Guess which local processes are on the GPUs whose use is unexplained, or return None if all is explained."""
        unexplained = {entry.gpu for entry in foreign}
        if self._in_container:  # some drivers list nothing there
            in_use = {gpu.device.index for gpu in gpus if _has_memory_in_use(gpu)}
            unexplained |= in_use - {placement.gpu for placement in local}
        if not unexplained:
            return None
        inputs = unexplained, {entry.pid for entry in foreign}, time.monotonic() // REINFER_EVERY_S
        if inputs != self._guesses_inputs:
            self._guesses_inputs = inputs
            self._guesses = self._holders.possible_gpus(gpus, unexplained, {placement.pid for placement in local})
        return {pid: indices for pid, indices in self._guesses.items() if pid in self._tree.by_pid}


def _has_memory_in_use(gpu: Gpu) -> bool:
    """Return whether so much of the GPU's memory is in use that a process must be on it."""
    return gpu.reading is not None and (gpu.reading.memory_used_bytes or 0) > UNLISTED_MEMORY_BYTES


def _with_probes(guesses: PossibleGpus, probe_gpus: Mapping[int, int | None], foreign: list[Placement]) -> PossibleGpus:
    """Combine guesses with the GPU that each probe names, which takes precedence.

    No guess is kept for a process that has a probe, nor for a GPU that has as many probes as foreign entries.
    """
    certain = {pid: [index] for pid, index in probe_gpus.items() if index is not None}
    probe_counts, entry_counts = Counter(probe_gpus.values()), Counter(entry.gpu for entry in foreign)
    explained = {index for index, count in probe_counts.items() if index is not None and count >= entry_counts[index]}
    remaining = {}
    for pid, indices in guesses.items():
        if pid not in probe_gpus:
            remaining[pid] = [index for index in indices if index not in explained]
    return remaining | certain


def _pair(possible_gpus: PossibleGpus, foreign: list[Placement]) -> Attribution:
    """Place local processes on the GPUs that they may be on, and pair them with foreign entries where that is sure.

    A process is only a candidate if it may be on several GPUs, or its GPU has more such processes than entries.
    """
    entry_counts = Counter(entry.gpu for entry in foreign)
    possible_gpus = _without_full_gpus(possible_gpus, entry_counts)
    claim_counts = Counter(index for indices in possible_gpus.values() for index in indices)
    placements = []
    for pid, indices in possible_gpus.items():
        if len(indices) != 1 or claim_counts[indices[0]] > max(entry_counts[indices[0]], 1):
            placements += [Placement(pid, index, attribution="candidate") for index in indices]
            continue
        (index,) = indices
        if entry_counts[index] == 1:  # one process and one entry, so the entry's figures are this process's
            (entry,) = (entry for entry in foreign if entry.gpu == index)
            placements.append(entry._replace(pid=pid, attribution="inferred"))
            foreign = [other for other in foreign if other is not entry]
        else:
            placements.append(Placement(pid, index, attribution="inferred"))
    return Attribution(placements, foreign)


def _without_full_gpus(possible_gpus: PossibleGpus, entry_counts: Counter[int]) -> PossibleGpus:
    """Where a process has several possible GPUs, rule out those that are filled by processes which have only one."""
    certain_counts = Counter(indices[0] for indices in possible_gpus.values() if len(indices) == 1)
    full = {index for index, count in certain_counts.items() if count >= entry_counts[index]}
    return {
        pid: indices if len(indices) == 1 else [index for index in indices if index not in full]
        for pid, indices in possible_gpus.items()
    }
