"""Work out which local processes are on which GPUs.

On a plain host the driver's list says so. In a container the driver may give the host's pids, or list nothing.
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
UNLISTED_ON_HOST_BYTES = 1024 * MIB  # higher, since there it is rare, and some drivers count their reserve as used
REINFER_EVERY_S = 20  # inference opens every process's descriptors, which is slow

PossibleGpus = dict[int, list[int]]  # by pid, the indices of the GPUs that a local process may be on


class Attribution(NamedTuple):
    """Which local processes are on which GPUs, and the entries in the driver's process list that match none of them."""

    local: list[Placement]
    unmatched: list[Placement]


class Attributor:
    """Matches the entries in the driver's process list to local processes, and remembers the matches between calls."""

    def __init__(self, tree: ProcessTree, in_container: bool, attached_pid: int | None) -> None:
        self._tree = tree
        self._in_container = in_container
        self._holders = DeviceHolders(tree, attached_pid)
        self._process_by_entry: dict[tuple[int, int], LocalProcess | None] = {}  # by the driver's pid and GPU
        self._guesses: PossibleGpus = {}
        self._guesses_inputs: object = None  # what `_guesses` was worked out from

    def attribute(
        self, gpus: Sequence[Gpu], driver_entries: Sequence[Placement], reported_uuids: Mapping[int, str | None]
    ) -> Attribution:
        """Return which local processes are on which GPUs, and the driver's entries that match no local process.

        In a container the driver may list the host's pids, or nothing. The GPU of a process that it does not list is
        then guessed, unless gputop's probe inside that process has reported it. `reported_uuids` has those reports: by
        pid, the GPU's UUID, or None for a process that runs on the CPU.
        """
        local, unmatched = self._split_by_pid(gpus, driver_entries)
        unlisted_pids = reported_uuids.keys() - {placement.pid for placement in local}
        reported_gpus = {pid: gpu_index_of(reported_uuids[pid], gpus) for pid in unlisted_pids}
        guesses = self._guess_gpus(gpus, local, unmatched)
        all_use_is_explained = guesses is None
        if all_use_is_explained and all(index is None for index in reported_gpus.values()):
            return Attribution(local, [])
        inferred, unmatched = _place_processes(
            _prefer_reported_gpus(guesses or {}, reported_gpus, unmatched), unmatched
        )
        for placement in inferred:
            local.append(placement._replace(attribution="probe") if placement.pid in reported_gpus else placement)
        return Attribution(local, unmatched)

    def _split_by_pid(self, gpus: Sequence[Gpu], driver_entries: Sequence[Placement]) -> Attribution:
        """Split the entries in the driver's process list into those of local processes and those that match none.

        An entry for a local process that has ended is dropped.
        """
        # A pid that is not here, and never was, shows that the driver gives the host's pids and not this container's.
        has_host_pids = any(
            entry.pid not in self._tree.by_pid and not self._process_by_entry.get((entry.pid, entry.gpu))
            for entry in driver_entries
        )
        self._process_by_entry = {
            (entry.pid, entry.gpu): self._match(entry, gpus, has_host_pids) for entry in driver_entries
        }
        local, unmatched = [], []
        for entry in driver_entries:
            process = self._process_by_entry[entry.pid, entry.gpu]
            if process is None:
                unmatched.append(entry)
            elif process is self._tree.by_pid.get(entry.pid):
                local.append(entry)
        return Attribution(local, unmatched)

    def _match(self, entry: Placement, gpus: Sequence[Gpu], has_host_pids: bool) -> LocalProcess | None:
        """Return the local process, running or ended, that an entry in the driver's process list is about, or None.

        An equal pid is not proof. The driver lists a process for a while after its end, when the pid may be reused. And
        in a container, a pid of the host may equal that of an unrelated local process. In doubt, the process must have
        the GPU's device file open. `has_host_pids` says that other entries are known to have the host's pids.
        """
        same_pid, previous_match = self._tree.by_pid.get(entry.pid), self._process_by_entry.get((entry.pid, entry.gpu))
        if same_pid is None:
            return previous_match
        pid_is_trusted = same_pid.started_s == previous_match.started_s if previous_match else not self._in_container
        if pid_is_trusted:
            return same_pid
        open_minors = self._holders.open_minors(entry.pid)
        if open_minors is None:  # its open files cannot be seen
            return previous_match if previous_match or has_host_pids else same_pid
        has_gpu_open = any(gpu.device.minor in open_minors for gpu in gpus if gpu.device.index == entry.gpu)
        return same_pid if has_gpu_open else previous_match

    def _guess_gpus(
        self, gpus: Sequence[Gpu], local: list[Placement], unmatched: list[Placement]
    ) -> PossibleGpus | None:
        """Return, by pid, the GPUs that local processes may be on, among the GPUs whose use is unexplained.

        A GPU's use is unexplained if the driver lists a pid on it that matches no local process, or if
        its memory is in use and no local process is listed. Return None if there is no such GPU. Guessing is slow, so
        the result is reused until the inputs change or REINFER_EVERY_S passes.
        """
        unexplained = {entry.gpu for entry in unmatched}
        # Some drivers list nothing in a container. On a host, a killed job's workers can keep its memory unlisted.
        least_bytes = UNLISTED_MEMORY_BYTES if self._in_container else UNLISTED_ON_HOST_BYTES
        in_use = {
            gpu.device.index for gpu in gpus if gpu.reading and (gpu.reading.memory_used_bytes or 0) > least_bytes
        }
        unexplained |= in_use - {placement.gpu for placement in local}
        if not unexplained:
            return None
        inputs = unexplained, {entry.pid for entry in unmatched}, time.monotonic() // REINFER_EVERY_S
        if inputs != self._guesses_inputs:
            self._guesses_inputs = inputs
            self._guesses = self._holders.possible_gpus(gpus, unexplained, {placement.pid for placement in local})
        return {pid: indices for pid, indices in self._guesses.items() if pid in self._tree.by_pid}


def _prefer_reported_gpus(
    guesses: PossibleGpus, reported_gpus: Mapping[int, int | None], unmatched: list[Placement]
) -> PossibleGpus:
    """Return each process's possible GPUs, with the GPU that a process reported itself in place of any guess.

    `reported_gpus` comes from gputop's probe inside each process, and has None where no known GPU is named. `unmatched`
    are the driver's entries that match no local pid. If as many processes report a GPU as it has such entries, they
    account for all of its use, so that GPU is removed from the guesses for other processes.
    """
    certain = {pid: [index] for pid, index in reported_gpus.items() if index is not None}
    report_counts, entry_counts = Counter(reported_gpus.values()), Counter(entry.gpu for entry in unmatched)
    explained = {index for index, count in report_counts.items() if index is not None and count >= entry_counts[index]}
    remaining = {}
    for pid, indices in guesses.items():
        if pid not in reported_gpus:
            remaining[pid] = [index for index in indices if index not in explained]
    return remaining | certain


def _place_processes(possible_gpus: PossibleGpus, unmatched: list[Placement]) -> Attribution:
    """Place local processes on their possible GPUs, and return the placements and the entries still unmatched.

    `unmatched` are the entries in the driver's process list whose pids match no local process. A placement is only a
    "candidate" if the process may be on several GPUs, or more processes may be on its GPU than the driver lists there.
    Otherwise it is "inferred".
    """
    entry_counts = Counter(entry.gpu for entry in unmatched)
    possible_gpus = _without_full_gpus(possible_gpus, entry_counts)
    process_counts = Counter(index for indices in possible_gpus.values() for index in indices)
    placements = []
    for pid, indices in possible_gpus.items():
        if len(indices) != 1 or process_counts[indices[0]] > max(entry_counts[indices[0]], 1):
            placements += [Placement(pid, index, attribution="candidate") for index in indices]
            continue
        (index,) = indices
        if entry_counts[index] == 1:  # one process and one entry, so the entry's figures are this process's
            (entry,) = (entry for entry in unmatched if entry.gpu == index)
            placements.append(entry._replace(pid=pid, attribution="inferred"))
            unmatched = [other for other in unmatched if other is not entry]
        else:
            placements.append(Placement(pid, index, attribution="inferred"))
    return Attribution(placements, unmatched)


def _without_full_gpus(possible_gpus: PossibleGpus, entry_counts: Counter[int]) -> PossibleGpus:
    """Narrow each process's possible GPUs, by ruling out the GPUs that other processes fully account for.

    `entry_counts` has the number of unidentified processes that the driver lists on each GPU. A GPU is full if at least
    that many processes can be on no other GPU.
    """
    certain_counts = Counter(indices[0] for indices in possible_gpus.values() if len(indices) == 1)
    full = {index for index, count in certain_counts.items() if count >= entry_counts[index]}
    return {
        pid: indices if len(indices) == 1 else [index for index in indices if index not in full]
        for pid, indices in possible_gpus.items()
    }
