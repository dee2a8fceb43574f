"""A job, or a part of its model, that computes on the CPU although the machine has a GPU."""

import re
from collections.abc import Mapping
from math import inf
from typing import TYPE_CHECKING

from gputop.advisor.advice import Advice, Grade, first_actionable
from gputop.advisor.observation import Observation
from gputop.advisor.session.history import mean
from gputop.advisor.session.job import Job
from gputop.commandline import is_interactive, says_preparing
from gputop.units import GIB, duration, percent, size

if TYPE_CHECKING:
    from gputop.samples.stacks import Place

RULE = "on-cpu"
BUSY_CPU_PCT = 25  # of a core. A process that only waits or polls takes less
CONTEXT_BYTES = 1.5 * GIB  # a job that holds more has its model on the GPU
SEEN_S = 15  # of an idle GPU, beside a model that is seen to run
STARTING_S = 240  # for this long, a busy CPU beside an idle GPU is taken for a job's start
UNCHANGED_S = 120  # without writing, compiling or filling its RAM, as a job does while it prepares its data
WARM_UP_WORK_S = 5  # a job that has worked on the GPU for longer does use it
TINY_MODEL_PCT = 0.3  # even a tiny model on the GPU gives this mean utilization
MOSTLY = 0.5  # of a thread's time
LEAST_STEP_RATES = 3
SPLITTING_SERVERS = ("Ollama", "llama.cpp")  # they put the layers that do not fit on the CPU, with no error
SPLIT_MOST_UTIL_PCT, FULL_SHARE = 50, 0.8
# A thread that drives the GPU is busy for about as long as the GPU is. This many times that is other work.
CPU_OVER_GPU = 1.5
SEVERAL_CORES_PCT = 200
_PREPARING_ACTIVITIES = ("framework", "saving", "loading", "loader-wait")
_PREPARING_NAMES = re.compile(r"(?i)tokeniz|preproc|prepare|dataset|load")

CHECK_DEVICE = (
    "Check that the model and its inputs are moved to the GPU, and that the framework's build can use it: "
    "torch.cuda.is_available(), or the providers of an ONNX Runtime session. Check CUDA_VISIBLE_DEVICES too."
)


def on_cpu(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report a job that leaves the GPU unused while it computes, or a server whose model is partly on the CPU."""
    job = observation.job
    if job is None or first_actionable(earlier, "hang", "gpu-fault"):
        return None
    unused_s = _seconds_without_gpu_work(observation, job)
    if unused_s is None:
        return _split_model(observation, job) if observation.server in SPLITTING_SERVERS else None
    if unused_s < SEEN_S or job.from_commands(is_interactive):
        return None
    if observation.tracks:
        seen = f"utilization 0% for {duration(unused_s)}, with {size(observation.memory_peak_bytes)} held"
    else:
        seen = "it is on no GPU, although this machine has one"
    if proof := _sign_of_model_running(observation, job):
        evidence, grade = proof
        title = "Move the job to the GPU: it computes on the CPU"
        return Advice(RULE, "warning", title, (seen, evidence), CHECK_DEVICE, confidence="high", grade=grade)
    if not _only_computes(observation, job, unused_s):
        return None
    evidence = f"its process takes {percent(_cpu_pct(job))} of a core, and is not compiling, writing or filling its RAM"
    action = f"{CHECK_DEVICE} If it is only preparing its data, do that before it takes a GPU."
    title = "Check the job's device: it seems to compute on the CPU"
    return Advice(RULE, "suggestion", title, (seen, evidence), action, confidence="medium")


def _seconds_without_gpu_work(observation: Observation, job: Job) -> float | None:
    """Return for how long the job has been seen not to use a GPU, or None if it has used one or may be using one."""
    if not observation.tracks:
        return observation.time_s - job.began_s if observation.surroundings.host.has_other_gpus else None
    idle_since_s = 0.0
    for track in observation.tracks:
        activity, health = track.activity, track.gpu.health
        if activity.idle_since_s is None or activity.worked_s > WARM_UP_WORK_S or track.gpu.status != "ok":
            return None
        if health.mig_mode or health.encoder_pct or health.decoder_pct:  # utilization does not show such work
            return None
        if (mean(track.history.since("util_pct", activity.idle_since_s)) or 0) >= TINY_MODEL_PCT:
            return None
        idle_since_s = max(idle_since_s, activity.idle_since_s)
    return observation.time_s - idle_since_s


def _sign_of_model_running(observation: Observation, job: Job) -> tuple[str, Grade] | None:
    """Return a line of evidence that the job's model is running, with its grade, or None if there is none."""
    if observation.probe and observation.step:
        return ("its model's tensors are on the CPU", "probe") if observation.probe.device == "cpu" else None
    if _holds_a_model(observation):  # it runs on the GPU, however seldom
        return None
    model_share = sum(share for place, share in _shares_by_place(job).items() if place.activity == "model")
    if model_share >= MOSTLY:
        return f"its main thread spends {percent(100 * model_share)} of its time in the model", "job"
    is_stepping = job.progress and job.progress.counts and len(job.step_rates.rates) >= LEAST_STEP_RATES
    if is_stepping and _cpu_pct(job) >= BUSY_CPU_PCT:
        return "it keeps logging training steps, with a busy CPU", "job"
    return None


def _only_computes(observation: Observation, job: Job, unused_s: float) -> bool:
    """Return whether the job has long kept the CPU busy, with no sign that it is starting or preparing its data."""
    if _holds_a_model(observation) or _cpu_pct(job) < BUSY_CPU_PCT or job.from_commands(says_preparing):
        return False
    if len({placed.pid for placed in job.placements}) > 1:  # ranks that wait for one another spin on the CPU
        return False
    if sum(usage.workers_cpu_pct or 0 for usage in job.usage.values()) > _cpu_pct(job):  # as a data set's `map` has
        return False
    if sum(share for place, share in _shares_by_place(job).items() if _is_preparing(place)) >= MOSTLY:
        return False
    changed_at_s = max(job.wrote_at_s or 0, job.compiled_at_s or 0, job.rss_grew_at_s)
    age_s = observation.time_s - (job.root.started_s or job.began_s)
    is_busy_throughout = observation.time_s - job.asleep_at_s >= SEEN_S
    is_unchanged = min(observation.time_s - changed_at_s, unused_s) >= UNCHANGED_S
    return age_s >= STARTING_S and is_unchanged and is_busy_throughout


def _holds_a_model(observation: Observation) -> bool:
    """Return whether the job holds more GPU memory than a CUDA context takes, or an unknown amount."""
    return bool(observation.tracks) and (observation.memory_peak_bytes or inf) > CONTEXT_BYTES


def _cpu_pct(job: Job) -> float:
    """Return the recent CPU use of the job's GPU process or, if it has none, the last of its busiest process."""
    if host_use := job.host_use:
        return host_use.main_cpu_pct
    return max((usage.cpu_pct or 0 for usage in job.usage.values()), default=0)


def _shares_by_place(job: Job) -> "dict[Place, float]":
    """Return the share of the main thread's recent time in each place. It is empty if too few stacks were read."""
    times = job.profile.main.recent if job.profile and job.profile.main else None
    if times is None or (sampled_s := times.sampled_s) < SEEN_S / 2:
        return {}
    return {place: seconds / sampled_s for place, seconds in times.seconds.items()}


def _is_preparing(place: "Place") -> bool:
    return place.activity in _PREPARING_ACTIVITIES or bool(_PREPARING_NAMES.search(f"{place.function} {place.call}"))


def _split_model(observation: Observation, job: Job) -> Advice | None:
    """Return advice if a server's GPUs have little to do even during requests, while its CPU works far more."""
    if not observation.tracks or not observation.settled or observation.util_pct is None:
        return None
    from gputop.advisor.rules.larger_batch import working_util_pct  # it is slow to import

    gpu_count, cpu_pct = len(observation.working), _cpu_pct(job)
    busy_pct = observation.gaps.busy_pct if observation.gaps else working_util_pct(observation)
    least_cpu_pct = max(BUSY_CPU_PCT, CPU_OVER_GPU * gpu_count * observation.util_pct)
    if gpu_count * busy_pct > SPLIT_MOST_UTIL_PCT or cpu_pct < least_cpu_pct:
        return None
    full_share = (observation.memory_peak_bytes or 0) / (observation.available_bytes or inf)
    if full_share >= FULL_SHARE:
        cure = "make it fit with a smaller quantization or a shorter context, or use a GPU with more memory"
    elif cpu_pct >= SEVERAL_CORES_PCT:
        cure = "put more layers on the GPU, which has room: --n-gpu-layers, or num_gpu in Ollama"
    else:
        return None
    check = "`ollama ps` shows the split" if observation.server == "Ollama" else "Its log gives the layers on the GPU"
    return Advice(
        RULE,
        "suggestion",
        "Get the whole model onto the GPU: a part of it seems to run on the CPU",
        (
            observation.load_summary,
            f"memory is {percent(100 * full_share)} full, and {observation.server} takes {percent(cpu_pct)} of a core",
        ),
        f"{check}. If some of the model is on the CPU, {cure}.",
        confidence="medium",
    )
