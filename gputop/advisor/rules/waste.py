"""What the rules about stopped GPUs share: the cost of that time, and where to look."""

from collections.abc import Sequence

from gputop.advisor.observation import Observation
from gputop.advisor.session.track import GpuTrack
from gputop.samples import Process
from gputop.units import dollars, watt_hours


def burnt(seen: Observation, tracks: Sequence[GpuTrack], seconds: float, share: float = 1) -> str:
    """`share` is how much of the time to come goes the same way."""
    subject = "on each GPU this has" if len(tracks) < len(seen.ranks) and len(seen.tracks) == 1 else "this has"
    prices = [track.price for track in tracks if track.price]
    if seen.billing == "rented" and len(prices) == len(tracks):
        rate, mark = sum(price.usd_per_hour for price in prices), "~" * any(price.is_list_price for price in prices)
        cost = f"{mark}{dollars(rate * seconds / 3600)} so far, and {mark}{dollars(24 * rate * share)} a day"
        return f"{subject} cost {cost}" + " at list prices" * bool(mark)
    power_w = sum(track.last_reading.power_w or 0 for track in tracks)
    energy = f" and ~{watt_hours(power_w * seconds)}" if power_w else ""
    return f"{subject} taken {len(tracks) * seconds / 3600:.2f} GPU-hours{energy} so far"


def stack_dumps(seen: Observation, first: Sequence[GpuTrack] = ()) -> str | None:
    """A line for each Python process of the job that is on a GPU."""
    if seen.job is None or seen.is_other_program:
        return None
    lines = {
        process.pid: f"py-spy dump --pid {process.pid}" + f"  # GPU {track.index}" * (len(seen.tracks) > 1)
        for track in dict.fromkeys((*first, *seen.tracks))
        for process in seen.job.processes_on(track.index)
        if process.command
    }
    return "\n".join(lines.values()) or None


def profiler(seen: Observation, process: Process | None = None) -> str | None:
    if process is None or not process.command or seen.is_other_program:
        return None
    return f"py-spy top --subprocesses --pid {process.pid}"
