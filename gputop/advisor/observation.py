"""`Observation`, which is all that a rule can read about a job at one moment."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from gputop import commandline
from gputop.advisor.accounting.billing import billing
from gputop.advisor.capabilities import Capabilities, capabilities_of
from gputop.advisor.session.history import mean
from gputop.advisor.session.job import Job
from gputop.advisor.session.phases import STABLE, Gaps, PhaseName
from gputop.advisor.session.settings import Settings
from gputop.advisor.session.steps import Rank, Step, timing_of
from gputop.advisor.session.track import GpuTrack
from gputop.advisor.throttle_reasons import throttle_reasons
from gputop.catalog import Card, Catalog
from gputop.config import Config
from gputop.samples import Host, HostLoad, Origin, ProbeFacts
from gputop.samples.settings import JobSettings
from gputop.units import GIB, length, percent

if TYPE_CHECKING:
    from gputop.advisor.serving.log import ServerLog
    from gputop.advisor.training_model import TrainingModel
    from gputop.estimate.speed import Workload

T = TypeVar("T")
SATURATED_PCT = 90  # above this utilization, doubling the batch gained 11% at most in published runs
# A new level of load counts once it has held for this share of the time watched, or for this long at most. The wait
# grows with the job's age so that an evaluation is not taken for the job's real load.
SETTLE_SHARE, SETTLE_MAX_S = 0.25, 120
SETTLE_SAMPLES = 24  # 5 s of the driver's own samples, but two minutes of a log at 5 s
LEAST_STEPS = 8  # that the probe must have timed
SAME_LEVEL_PCT = 15  # two levels of utilization this close are the same load
PREALLOCATED_SHARE = 0.85  # of a GPU's memory: inference servers take about this much at their start
DESKTOP_BYTES, DESKTOP_PCT = 1.5 * GIB, 50  # a desktop with a browser stays below both
# LLM decoding keeps the memory busy for this share of the SMs' activity, and does this little arithmetic beside it.
DECODING_DRAM_SHARE, DECODING_ARITHMETIC_SHARE = 0.5, 0.3
BANDWIDTH_BOUND_SHARE = 0.7  # the stricter share, for when the FP32 units are not counted and may be busy
_LEAST_STABLE_FIRST: tuple[PhaseName, ...] = (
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
    """Return the one phase that describes several GPUs: the least stable, so that one stalled GPU decides it."""
    return min((track.phase.name for track in tracks), key=_LEAST_STABLE_FIRST.index, default="unknown")


def mean_between_pauses(tracks: Sequence[GpuTrack], metric: str, start_s: float) -> float | None:
    """Return the mean of a metric over these GPUs since `start_s`, leaving out pauses such as checkpoints."""
    means = (mean(_values_between_pauses(track, metric, start_s)) for track in tracks)
    return mean([value for value in means if value is not None])


def _values_between_pauses(track: GpuTrack, metric: str, start_s: float) -> Sequence[float]:
    """Return one GPU's readings of a metric since `start_s`, without those taken in its pauses."""
    times = track.history.times
    first = bisect_left(times, start_s)
    values = track.history.columns[metric][first:]
    pauses, low_since_s = track.activity.pauses, track.activity.low_since_s
    if pauses and low_since_s and low_since_s > pauses[-1].end_s > start_s:  # another pause has begun, and not ended
        del values[bisect_left(times, low_since_s, first) - first :]
    for pause in reversed(pauses):  # the latest first, so that deleting one does not move the others
        if pause.end_s <= start_s:
            break
        del values[bisect_left(times, pause.start_s, first) - first : bisect_left(times, pause.end_s, first) - first]
    return values


class Surroundings(NamedTuple):
    """The whole host on which an observed job runs."""

    host: Host
    tracks: Sequence[GpuTrack]  # all of its GPUs
    recent_loads: Sequence[HostLoad]
    ended_jobs: Sequence[Job]
    server_on_unknown_gpus: str | None = None  # the engine, such as "vLLM", of such an inference server on this host

    def mean_load(self, field: str) -> float | None:
        """Return the recent mean of one field of `HostLoad`, such as "cpu_pct"."""
        values = (getattr(load, field) for load in self.recent_loads)
        return mean([value for value in values if value is not None])


class Observation:
    """One job on its GPUs, or one GPU where no single job is known, or a probed job or a server without GPU readings.

    It lasts for one run of the rules, and computes each figure when a rule first asks for it.
    """

    def __init__(
        self,
        time_s: float,
        tracks: Sequence[GpuTrack],  # the observed GPUs, each with its history
        ranks: Sequence[GpuTrack],  # the same GPUs; or, where no process is known, all that may share this one's job
        in_use: bool,  # False for a GPU that no job uses
        job: Job | None,
        neighbours: Sequence[Job],  # the other jobs on these GPUs
        surroundings: Surroundings,
        origin: Origin,  # where the samples come from, and what the user stated about the job
        config: Config,
        catalog: Catalog,
        server_log: "ServerLog | None" = None,  # the job's metrics, if it is an inference server
    ) -> None:
        self.time_s, self.tracks, self.ranks, self.in_use = time_s, tracks, ranks, in_use
        self.job, self.neighbours, self.server_log, self.surroundings = job, neighbours, server_log, surroundings
        self.origin, self.config, self.catalog = origin, config, catalog
        self._means: dict[str, float | None] = {}

    # The load

    @cached_property
    def phase(self) -> PhaseName:
        """The pattern of the load, such as "steady" or "idle", on the least stable of the GPUs."""
        return joint_phase(self.tracks)

    @cached_property
    def working(self) -> Sequence[GpuTrack]:
        """The job's GPUs that are not idle, or all if every one is. A job may hold GPUs that it never uses."""
        return [track for track in self.tracks if track.phase.name != "idle"] or self.tracks

    @property
    def watched_s(self) -> float:
        """How long this job has been watched on all of its GPUs."""
        return self.time_s - max(track.since_s for track in self.tracks)

    @cached_property
    def window_s(self) -> float:
        """How long the load has been stable on all of the working GPUs, or 0 if on one of them it is not."""
        starts_s = (track.phase.window_start_s for track in self.working)
        return min(0 if start_s is None else self.time_s - start_s for start_s in starts_s)

    @property
    def window_start_s(self) -> float:
        """When the present period of stable load began."""
        return self.time_s - self.window_s

    @cached_property
    def window_readings(self) -> int:
        """The number of readings in the stable phase."""
        times = self.working[0].history.times
        return len(times) - bisect_left(times, self.window_start_s - 0.001)  # rounding must not lose the first

    @cached_property
    def settled(self) -> bool:
        """Whether the load has been stable for long enough, and for enough readings, to be judged.

        If the readings are too few, the driver's utilization samples count instead: one reading may carry several.
        """
        if self.phase not in STABLE or self.window_s < min(SETTLE_SHARE * self.watched_s, SETTLE_MAX_S):
            return False
        if self.window_readings >= SETTLE_SAMPLES:
            return True
        driver_samples = self.working[0].history.util_samples[-self.window_readings :]
        return sum(map(len, driver_samples)) >= SETTLE_SAMPLES

    def mean(self, metric: str) -> float | None:
        """Return the mean of a field of `Reading` over the stable phase and the job's GPUs, without its pauses."""
        if metric not in self._means:
            self._means[metric] = mean_between_pauses(self.working, metric, self.window_start_s)
        return self._means[metric]

    @cached_property
    def util_pct(self) -> float | None:
        return self.mean("util_pct")

    @property
    def has_counters(self) -> bool:
        """Whether the readings include profiling counters, such as SM and tensor activity."""
        return self.mean("sm_active_pct") is not None

    @cached_property
    def gaps(self) -> Gaps | None:
        """The recurring dips in utilization of the job's median GPU, or None if it has none.

        The median ignores a single rank that idles while the others work, as when it saves a checkpoint.
        """
        all_gaps = sorted((track.phase.gaps for track in self.working), key=lambda gaps: gaps.share if gaps else 0)
        return all_gaps[(len(all_gaps) - 1) // 2]

    @cached_property
    def is_usual_load(self) -> bool:
        """Whether at least half of the job's past was at the present utilization. If not, this may be an evaluation."""
        track = self.working[0]
        past = track.history.since("util_pct", track.working_since_s)
        # Cut the past into pieces as long as the present phase, the latest first.
        size = max(len(track.history.since("util_pct", self.window_start_s)), 1)
        levels = [sum(past[end - size : end]) / size for end in range(len(past), size - 1, -size)]
        return 2 * sum(abs(level - levels[0]) <= SAME_LEVEL_PCT for level in levels) >= len(levels)

    # The probe

    @cached_property
    def probed_ranks(self) -> Sequence[Rank]:
        """Each of the job's processes that has gputop's PyTorch probe inside it, with its recent mean step."""
        return self.job.steps.recent() if self.job and self.job.steps else ()

    @property
    def probe(self) -> ProbeFacts | None:
        """The set-up (batch, precision and so on) that gputop's probe saw in the job's first rank, or None."""
        return self.probed_ranks[0].facts if self.probed_ranks else None

    @cached_property
    def step(self) -> Step | None:
        """The mean times of the recent steps, or None until gputop's probe in the job has timed enough of them."""
        timing = timing_of(self.probed_ranks)
        return timing.step if timing and timing.step.steps >= LEAST_STEPS else None

    @property
    def steps_start_s(self) -> float:
        """When the recent steps that `step` averages began, or the present time if none were timed."""
        return self.time_s - (self.step.steps * self.step.step_s if self.step else 0)

    @cached_property
    def recent_util_pct(self) -> float | None:
        """The mean utilization during the recent steps that gputop's probe in the job timed, without pauses."""
        return mean_between_pauses(self.working, "util_pct", self.steps_start_s)

    @property
    def cores_per_rank(self) -> float:
        """The CPU cores that each of the job's processes may use.

        Until its CPU use has been measured, the ranks are taken to share the job's allowed cores, or else the host's.
        """
        host_use = self.job.host_use if self.job else None
        if host_use and host_use.cores:
            return host_use.cores
        allowed = [usage.cores for usage in self.job.usage.values() if usage.cores] if self.job else []
        return min(allowed, default=self.surroundings.host.cpus or 1) / max(len(self.probed_ranks), 1)

    # The memory

    def held_by_others_bytes(self, track: GpuTrack) -> int:
        """Return the memory that other jobs hold on this GPU."""
        placements = (placement for job in self.neighbours for placement in job.placements)
        return sum(placement.memory_bytes or 0 for placement in placements if placement.gpu == track.index)

    @cached_property
    def memory_peak_bytes(self) -> float | None:
        """The job's highest memory use on any one GPU since it was first seen, less what other jobs hold there now."""
        peaks = [
            track.memory_peak_bytes - self.held_by_others_bytes(track)
            for track in self.tracks
            if track.memory_peak_bytes is not None
        ]
        return max(*peaks, self.job.memory_peak_bytes if self.job else 0) if peaks else None

    @property
    def available_bytes(self) -> float | None:
        """The memory that the job can use on the GPU where that is least, after what other jobs hold there."""
        available = (
            capacity_bytes - self.held_by_others_bytes(track)
            for track in self.tracks
            if (capacity_bytes := usable_bytes(track))
        )
        return min(available, default=None)

    # The GPUs

    @property
    def card(self) -> Card | None:
        """The catalog's entry for the job's GPUs, or None if they are not in it or are of different models."""
        cards = {track.card for track in self.tracks}
        return cards.pop() if len(cards) == 1 else None

    @property
    def capabilities(self) -> Capabilities:
        return capabilities_of(self.card, self.tracks[0].gpu.device if self.tracks else None)

    @property
    def is_throttled(self) -> bool:
        """Whether heat or a power brake slows any of the GPUs, so that the speed seen is not the model's own."""
        return any(throttle_reasons(track.last_reading.throttle_mask).is_fault for track in self.tracks)

    @property
    def is_shared(self) -> bool:
        """Whether any of the GPUs runs more than one job."""
        return any(len(track.tenants) > 1 for track in self.tracks)

    @property
    def billing(self) -> str:
        """How the GPUs are paid for: "rented", "owned" or "allocation"."""
        return billing(self.config, self.tracks, bool(self.job and self.job.slurm_job))

    # The kind of job

    def from_commands(self, parse: Callable[[str], T | None]) -> T | None:
        """Return what a function of `commandline` finds in the job's command lines, or None without a job."""
        return self.job.from_commands(parse) if self.job else None

    @cached_property
    def settings(self) -> Settings:
        """The job's settings. Without a job, all are unknown."""
        return self.job.settings if self.job else Settings(JobSettings(""))

    @property
    def has_commands(self) -> bool:
        """Whether the job's command lines are visible."""
        return bool(self.job and self.job.commands)

    @cached_property
    def batch(self) -> int | None:
        """The batch size: as measured inside the job, or else as the user gave it, or else from its settings."""
        if self.probe and self.probe.batch_size:
            return self.probe.batch_size
        return self.origin.batch_size or self.settings.value("batch_size")

    @property
    def accumulation_steps(self) -> int:
        """The steps of gradient accumulation: as measured inside the job, or else from its settings, or else 1."""
        if self.probe and self.probe.accumulation_steps:
            return self.probe.accumulation_steps
        return self.settings.value("accumulation_steps") or 1

    @cached_property
    def training_model(self) -> "TrainingModel | None":
        """The transformer that the job trains, as the memory estimator takes it, or None if that is unknown."""
        if not (self.job and self.settings.get("model")) or self.workload.kind != "train":
            return None
        from gputop.advisor.training_model import training_model

        return training_model(self.job)

    @cached_property
    def stated_precision(self) -> str | None:
        """The precision: as measured inside the job, or else as the user gave it, or else from its settings."""
        return self.measured_precision or self.origin.precision or self.settings.value("precision")

    @property
    def measured_precision(self) -> str | None:
        """The precision that gputop's probe saw inside the job, if it is one that gputop advises on."""
        return self.probe.precision if self.probe and self.probe.precision in commandline.PRECISIONS else None

    @cached_property
    def looks_like_decoding(self) -> bool:
        """Whether the counters look like LLM decoding: busy SMs that read memory, and do almost no arithmetic."""
        sm_pct, dram_pct, tensor_pct = map(self.mean, ("sm_active_pct", "dram_pct", "tensor_pct"))
        if not sm_pct or dram_pct is None or tensor_pct is None:
            return False
        fp32_pct = self.mean("fp32_pct")
        arithmetic_pct = max(tensor_pct, fp32_pct or 0)
        is_arithmetic_known = arithmetic_pct >= 1 or fp32_pct is not None
        # Without a counter for the FP32 units they may be busy unseen, so more memory traffic is required.
        least_dram_share = DECODING_DRAM_SHARE if is_arithmetic_known else BANDWIDTH_BOUND_SHARE
        return dram_pct >= least_dram_share * sm_pct and arithmetic_pct <= DECODING_ARITHMETIC_SHARE * dram_pct

    @cached_property
    def workload(self) -> "Workload":
        """The job as the speed estimator takes it."""
        from gputop.estimate.speed import Workload

        return Workload(
            kind=self._workload_kind(),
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

    def _workload_kind(self) -> str | None:
        """Return "train", "llm-decode", "infer" or None. What was seen inside the job overrules its command line."""
        trains, infers = map(self.from_commands, (commandline.says_training, commandline.says_inference))
        if self.settings.get("trains"):
            trains = self.settings.value("trains")
        if self.probe and self.probe.workload:
            trains, infers = self.probe.workload == "train", self.probe.workload == "infer"
        if trains:
            return "train"
        if self.looks_like_decoding:
            return "llm-decode"
        return "infer" if infers else None

    @cached_property
    def server(self) -> str | None:
        """The name of the inference server that this job is, such as "vLLM", or None."""
        if self.server_log:
            return self.server_log.name
        # A server that runs on this host, on unknown GPUs, may be this job if the job's command line is hidden.
        is_unidentified = bool(self.tracks) and not self.has_commands
        if self.surroundings.server_on_unknown_gpus and is_unidentified and self.may_serve:
            return self.surroundings.server_on_unknown_gpus
        return self.from_commands(commandline.inference_server)

    @property
    def may_serve(self) -> bool:
        """Whether the job could be an inference server, even if not one that gputop recognises.

        The command line decides. If that is not visible, nearly full memory counts, because servers preallocate it.
        """
        if self.probe and self.probe.workload == "train":
            return False
        if self.has_commands:
            return bool(self.from_commands(commandline.says_serving))
        return (self.memory_peak_bytes or 0) >= PREALLOCATED_SHARE * (self.available_bytes or inf)

    @property
    def may_be_desktop(self) -> bool:
        """Whether the load on the first GPU could come from drawing a desktop, and not from a compute job.

        It could if only graphics processes use the GPU. Where no job is known, as in a log, it also could if the load
        is small and the card is a desktop model or has no name.
        """
        track = self.tracks[0]
        can_drive_display = track.card.desktop if track.card else track.gpu.device.name is None
        is_small = (track.memory_peak_bytes or inf) < DESKTOP_BYTES and track.activity.level_pct < DESKTOP_PCT
        return track.only_graphics or (not track.tenants and can_drive_display and is_small)

    @property
    def is_not_python(self) -> bool:
        """Whether the job is known not to be Python, so that advice on batches, loaders or autocast is useless.

        A job in which gputop's PyTorch probe runs is Python, whatever its command line says.
        """
        return self.has_commands and not self.probe and not self.from_commands(commandline.is_python)

    # Words for evidence

    def length(self, seconds: float) -> str:
        """Return a duration as text. In a log without timestamps, it is given as a number of readings."""
        return length(seconds, self.origin.interval_unknown)

    @property
    def load_summary(self) -> str:
        """A line of evidence, such as "utilization 40%, steady over 30 s"."""
        return f"utilization {percent(self.util_pct)}, {self.phase} over {self.length(self.window_s)}"


def usable_bytes(track: GpuTrack) -> float | None:
    """Return the memory that a GPU offers. For a log that gives no total, it is the catalog's figure."""
    return track.capacity_bytes or (track.card.usable_bytes if track.card else None)
