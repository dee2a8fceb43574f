"""What the rules read: one job on its GPUs, or one GPU where no single job is known, or a probed job alone."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from gputop import commandline
from gputop.advisor.accounting.billing import billing
from gputop.advisor.session.history import mean
from gputop.advisor.session.job import Job
from gputop.advisor.session.phases import STABLE, Gaps, PhaseName
from gputop.advisor.session.steps import Rank, Step, pace_of
from gputop.advisor.session.track import GpuTrack
from gputop.catalog import Card, Catalog
from gputop.config import Config
from gputop.samples import FAULT_SLOWDOWN, Host, HostLoad, Origin, ProbeFacts
from gputop.units import GIB, length, percent

if TYPE_CHECKING:
    from gputop.advisor.serving.log import ServerLog
    from gputop.estimate.speed import Workload

T = TypeVar("T")
SATURATED_PCT = 90  # from here on, doubling the batch gained 11% at most in published runs
# The longer a job has run, the longer a new level must hold before it counts: evaluation is not the job's real load.
SETTLE_SHARE, SETTLE_MAX_S = 0.25, 120
SETTLE_SAMPLES = 24  # 5 s of the driver's own samples, but two minutes of a log at 5 s
LEAST_STEPS = 8  # timed by the probe
SAME_LEVEL_PCT = 15
PREALLOCATED_SHARE = 0.85
DESKTOP_BYTES, DESKTOP_PCT = 1.5 * GIB, 50
BANDWIDTH_BOUND_SHARE = 0.7  # of the SMs' activity, where the FP32 units may be busy unseen
DECODING_DRAM_SHARE, DECODING_ARITHMETIC_SHARE = 0.5, 0.3
_LEAST_SETTLED_FIRST: tuple[PhaseName, ...] = (
    "stalled",
    "unknown",
    "warming",
    "erratic",
    "drifting",
    "periodic",
    "steady",
    "idle",
)


def joint_phase(tracks: Sequence[GpuTrack]) -> PhaseName:
    return min((track.phase.name for track in tracks), key=_LEAST_SETTLED_FIRST.index, default="unknown")


def _between_pauses(track: GpuTrack, metric: str, start_s: float) -> float | None:
    times = track.history.times
    first = bisect_left(times, start_s)
    values = track.history.columns[metric][first:]
    pauses, low_since_s = track.activity.pauses, track.activity.low_since_s
    if pauses and low_since_s and low_since_s > pauses[-1].end_s > start_s:  # the next one has begun
        del values[bisect_left(times, low_since_s, first) - first :]
    for pause in reversed(pauses):
        if pause.end_s <= start_s:
            break
        del values[bisect_left(times, pause.start_s, first) - first : bisect_left(times, pause.end_s, first) - first]
    return mean(values)


class Surroundings(NamedTuple):
    """The rest of the host."""

    host: Host
    tracks: Sequence[GpuTrack]
    recent_loads: Sequence[HostLoad]
    ended_jobs: Sequence[Job]
    unplaced_server: str | None = None  # the engine of one that runs here, on GPUs that are not known

    def load(self, field: str) -> float | None:
        return mean([value for load in self.recent_loads if (value := getattr(load, field)) is not None])


class Observation:
    def __init__(
        self,
        time_s: float,
        tracks: Sequence[GpuTrack],
        ranks: Sequence[GpuTrack],  # the same; or, where no process is known, the GPUs that may share this one's job
        in_use: bool,
        job: Job | None,
        neighbours: Sequence[Job],  # the other jobs on these GPUs
        around: Surroundings,
        origin: Origin,
        config: Config,
        catalog: Catalog,
        served: "ServerLog | None" = None,
    ) -> None:
        self.time_s, self.tracks, self.ranks, self.in_use = time_s, tracks, ranks, in_use
        self.job, self.neighbours, self.served, self.around = job, neighbours, served, around
        self.origin, self.config, self.catalog = origin, config, catalog
        self._means: dict[str, float | None] = {}

    @cached_property
    def phase(self) -> PhaseName:
        return joint_phase(self.tracks)

    @property
    def phases_on_host(self) -> list[PhaseName]:
        return [track.phase.name for track in self.around.tracks]

    @cached_property
    def working(self) -> Sequence[GpuTrack]:
        """A job may hold a context on GPUs that it never uses."""
        return [track for track in self.tracks if track.phase.name != "idle"] or self.tracks

    @cached_property
    def window_s(self) -> float:
        """How long the stable phase has been seen for."""
        starts_s = (track.phase.window_start_s for track in self.working)
        return min(0 if start_s is None else self.time_s - start_s for start_s in starts_s)

    @cached_property
    def readings(self) -> int:
        """In that window."""
        times = self.working[0].history.times
        return len(times) - bisect_left(times, self.time_s - self.window_s - 0.001)

    @cached_property
    def settled(self) -> bool:
        if self.phase not in STABLE or self.window_s < min(SETTLE_SHARE * self.watched_s, SETTLE_MAX_S):
            return False
        history, readings = self.working[0].history, self.readings
        return readings >= SETTLE_SAMPLES or sum(map(len, history.util_samples[-readings:])) >= SETTLE_SAMPLES

    def mean(self, metric: str) -> float | None:
        """Over the stable phase and the job's GPUs, without its pauses."""
        if metric not in self._means:
            means = (_between_pauses(track, metric, self.time_s - self.window_s) for track in self.working)
            self._means[metric] = mean([value for value in means if value is not None])
        return self._means[metric]

    @cached_property
    def decodes(self) -> bool:
        """Whether counters show what LLM decoding does: busy SMs stream weights, and do next to no arithmetic."""
        sm_pct, dram_pct, tensor_pct = map(self.mean, ("sm_active_pct", "dram_pct", "tensor_pct"))
        if not sm_pct or dram_pct is None or tensor_pct is None:
            return False
        fp32_pct = self.mean("fp32_pct")
        arithmetic_pct = max(tensor_pct, fp32_pct or 0)
        share = DECODING_DRAM_SHARE if arithmetic_pct >= 1 or fp32_pct is not None else BANDWIDTH_BOUND_SHARE
        return dram_pct >= share * sm_pct and arithmetic_pct <= DECODING_ARITHMETIC_SHARE * dram_pct

    @cached_property
    def probed_ranks(self) -> Sequence[Rank]:
        return self.job.steps.recent() if self.job and self.job.steps else ()

    @property
    def probe(self) -> ProbeFacts | None:
        return self.probed_ranks[0].facts if self.probed_ranks else None

    @cached_property
    def step(self) -> Step | None:
        """The recent mean, once there are enough steps to judge by."""
        pace = pace_of(self.probed_ranks)
        return pace.step if pace and pace.step.steps >= LEAST_STEPS else None

    @cached_property
    def recent_util_pct(self) -> float | None:
        """While those steps were taken."""
        start_s = self.time_s - (self.step.steps * self.step.step_s if self.step else 0)
        means = (_between_pauses(track, "util_pct", start_s) for track in self.working)
        return mean([value for value in means if value is not None])

    @property
    def cores_per_rank(self) -> float:
        host = self.job.host_use if self.job else None
        if host and host.cores:
            return host.cores
        allowed = [usage.cores for usage in self.job.usage.values() if usage.cores] if self.job else []
        return min(allowed, default=self.around.host.cpus or 1) / max(len(self.probed_ranks), 1)

    @cached_property
    def batch(self) -> int | None:
        option = self.from_commands(commandline.batch_option)
        return (self.probe and self.probe.batch_size) or self.origin.batch_size or (option[1] if option else None)

    @cached_property
    def workload(self) -> "Workload":
        from gputop.estimate.speed import Workload

        trains, infers = map(self.from_commands, (commandline.says_training, commandline.says_inference))
        if self.probe and self.probe.workload:
            trains, infers = self.probe.workload == "train", self.probe.workload == "infer"
        return Workload(
            kind="train" if trains else "llm-decode" if self.decodes else "infer" if infers else None,
            precision=self.stated_precision,
            batch=self.batch,
            util_pct=self.util_pct,
            sm_active_pct=self.mean("sm_active_pct"),
            tensor_pct=self.mean("tensor_pct"),
            dram_pct=self.mean("dram_pct"),
            memory_bus_pct=self.mean("memory_bus_pct"),
            power_w=self.mean("power_w"),
            memory_bytes=self.memory_peak_bytes,
        )

    @property
    def has_counters(self) -> bool:
        return self.mean("sm_active_pct") is not None

    @property
    def watched_s(self) -> float:
        """How long this job has been seen on all of its GPUs."""
        return self.time_s - max(track.since_s for track in self.tracks)

    @cached_property
    def util_pct(self) -> float | None:
        return self.mean("util_pct")

    @cached_property
    def gaps(self) -> Gaps | None:
        """The median GPU's: one rank that rests while the others work is saving, not starved."""
        found = sorted((track.phase.gaps for track in self.working), key=lambda gaps: gaps.share if gaps else 0)
        return found[(len(found) - 1) // 2]

    @cached_property
    def is_usual_load(self) -> bool:
        """Whether most of the job's past was like the present phase, which may be a long evaluation."""
        history = self.working[0].history
        past = history.since("util_pct", self.working[0].working_since_s)
        size = max(len(history.since("util_pct", self.time_s - self.window_s)), 1)
        levels = [sum(past[end - size : end]) / size for end in range(len(past), size - 1, -size)]
        return 2 * sum(abs(level - levels[0]) <= SAME_LEVEL_PCT for level in levels) >= len(levels)

    def held_by_others_bytes(self, track: GpuTrack) -> int:
        placements = (placed for job in self.neighbours for placed in job.placements)
        return sum(placed.memory_bytes or 0 for placed in placements if placed.gpu == track.index)

    @cached_property
    def memory_peak_bytes(self) -> float | None:
        """On the fullest GPU since the job was first seen, evaluation included, and less what others hold now."""
        peaks = [
            t.memory_peak_bytes - self.held_by_others_bytes(t) for t in self.tracks if t.memory_peak_bytes is not None
        ]
        return max(*peaks, self.job.memory_peak_bytes if self.job else 0) if peaks else None

    @property
    def available_bytes(self) -> float | None:
        """To this job, on its tightest GPU. A log without a total gets the catalog's."""
        capacities = [
            (track.capacity_bytes or (track.card and track.card.usable_bytes), track) for track in self.tracks
        ]
        return min((size - self.held_by_others_bytes(track) for size, track in capacities if size), default=None)

    @property
    def card(self) -> Card | None:
        cards = {track.card for track in self.tracks}
        return cards.pop() if len(cards) == 1 else None

    @property
    def compute_capability(self) -> float | None:
        return self.tracks[0].gpu.device.compute_capability or (self.card.compute_capability if self.card else None)

    @property
    def slowed(self) -> bool:
        """By heat or a hardware brake. The speed seen is then not the card's own."""
        return any((track.last_reading.throttle_mask or 0) & FAULT_SLOWDOWN for track in self.tracks)

    def from_commands(self, read: Callable[[str], T | None]) -> T | None:
        return self.job.from_commands(read) if self.job else None

    @cached_property
    def stated_precision(self) -> str | None:
        return self.measured_precision or self.origin.precision or self.from_commands(commandline.stated_precision)

    @property
    def measured_precision(self) -> str | None:
        return self.probe.precision if self.probe and self.probe.precision in commandline.PRECISIONS else None

    @cached_property
    def server(self) -> str | None:
        if self.served:
            return self.served.name
        unplaced = self.around.unplaced_server
        may_be_it = unplaced and self.tracks and not (self.job and self.job.commands) and self.may_serve
        return unplaced if may_be_it else self.from_commands(commandline.inference_server)

    @property
    def is_shared(self) -> bool:
        return any(len(track.tenants) > 1 for track in self.tracks)

    @property
    def may_serve(self) -> bool:
        """Whether it could be a server that was not recognised: those take most of the memory at their start."""
        if self.probe and self.probe.workload == "train":
            return False
        if self.job and self.job.commands:
            return bool(self.from_commands(commandline.says_serving))
        return (self.memory_peak_bytes or 0) >= PREALLOCATED_SHARE * (self.available_bytes or inf)

    @property
    def may_be_desktop(self) -> bool:
        """A log does not say that all it shows is a browser."""
        track = self.tracks[0]
        can_draw = track.card.desktop if track.card else track.gpu.device.name is None
        small = (track.memory_peak_bytes or inf) < DESKTOP_BYTES and track.activity.level_pct < DESKTOP_PCT
        return track.only_graphics or (not track.tenants and can_draw and small)

    @property
    def is_other_program(self) -> bool:
        """Known not to be Python, as a simulation or a renderer is: it has no batch, loader or autocast."""
        named = bool(self.job and self.job.commands)
        return named and not self.probe and not self.from_commands(commandline.is_python)

    @property
    def billing(self) -> str:
        return billing(self.config, self.tracks, bool(self.job and self.job.slurm_job))

    def length(self, seconds: float) -> str:
        return length(seconds, self.origin.interval_unknown)

    @property
    def load_seen(self) -> str:
        return f"utilization {percent(self.util_pct)}, {self.phase} over {self.length(self.window_s)}"
