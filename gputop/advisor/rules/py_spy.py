"""The py-spy commands that advice offers, to see where a job's Python processes spend their time."""

from collections.abc import Sequence

from gputop.advisor.observation import Observation
from gputop.advisor.session.track import GpuTrack
from gputop.samples import Process


def stack_dump_commands(observation: Observation, first: Sequence[GpuTrack] = ()) -> str | None:
    """Return a `py-spy dump` line for each of the job's GPU processes, beginning with those on the GPUs `first`."""
    if observation.job is None or observation.is_not_python:
        return None
    lines_by_pid = {}
    for track in dict.fromkeys((*first, *observation.tracks)):
        comment = f"  # GPU {track.index}" if len(observation.tracks) > 1 else ""
        for process in observation.job.processes_on(track.index):
            if process.command:
                lines_by_pid[process.pid] = f"py-spy dump --pid {process.pid}{comment}"
    return "\n".join(lines_by_pid.values()) or None


def profiler_command(observation: Observation, process: Process) -> str | None:
    """Return a `py-spy top` command for a process, or None if it is not visible here or is not Python."""
    if not process.command or observation.is_not_python:
        return None
    return f"py-spy top --subprocesses --pid {process.pid}"
