"""The model of a step: GPU time is matrix work, memory traffic and other kernels, and it overlaps the host's time.

Only + - * / and ** are used here, and no branches, so that benchmarks/accuracy fits these same functions on arrays.
"""

from typing import NamedTuple

from gputop.estimate.speed.machine import Machine

# A GPU that is idle for less of the time than this waits at synchronizations. Beyond it, it waits for its host.
SERIAL_IDLE = 0.25
UTIL_OVERLAP = 8  # a job that waits for its host takes the longer of the two times, nearly
BUSY_CEILING = 1.03  # a little over 1, so that the odds of being busy stay finite at full load
POWER_KNEE = 3  # how sharply the clock begins to fall with fewer watts; the fit is flat from 2 to 5


class Profile(NamedTuple):
    """The fitted parameters of the speed model for one family of neural networks, such as CNNs.

    `matrix` and `traffic` are the times of matrix products and of memory traffic on the reference card (an A100) in 16
    bits, relative to the time of all other kernels.
    """

    matrix: float
    traffic: float
    wide_traffic: float  # how many times as much memory traffic there is in 32 bits
    filling: float  # the other kernels speed up with the fp32 peak to this power: small ones cannot fill a wide GPU
    sample: float  # the GPU time of a training step at batch 16 that grows with the batch, over the host's time
    fixed: float  # the GPU time that does not, such as the optimizer's, also over the host's time


class Constants(NamedTuple):
    """The fitted parameters that all families share.

    A job's size is the GPU time of a step that grows with the batch, over the host's time for a step.
    """

    # Achievable rates against the peaks
    power_exponent: float  # the clock held goes with the watts for each SM to this power, where they are short
    bandwidth_exponent: float  # over 1, as the caches grow with the bandwidth
    large_cache: float  # factors on the bandwidth
    inline_ecc: float
    shared_lanes: float  # factors on the fp32 matrix rate
    no_tensor_cores: float
    halved_weights: float  # decoding time left each time that the weights are halved
    fp8_traffic: float
    default_tf32: float  # odds that a CNN's "fp32" is TF32, as in cuDNN by default
    # The host
    host_generation: float  # newer cards launch faster, and sit in faster hosts
    casts: float  # a CNN in mixed precision launches more kernels, to convert types and layouts
    overlap: float  # of GPU and host time: 0 adds them, and infinity takes the longer
    sm_overlap: float  # the same, where SM activity was seen
    loader_size: float  # a job of this size that leaves the GPU waiting does half of its host work per sample
    # Guesses of the size, and their weights against the one from the batch
    usual_size: float  # where the batch is unknown
    usual_inference: float
    batch_exponent: float  # under 1, as people give large batches to small samples
    inference_sample: float  # over a training step's
    inference_fixed: float
    fixed_exponent: float  # fixed GPU time follows the card's speed to this power
    memory_size: float
    memory_exponent: float
    memory_weight: float
    load_exponent: float
    util_size: float
    util_weight: float
    sm_size: float
    sm_weight: float


class JobFeatures(NamedTuple):
    """A `Workload` as numbers. Flags are 0 or 1, and a value whose `has_` flag is 0 is only a placeholder."""

    infers: float
    decodes: float
    convolves: float
    maybe_tf32: float  # its "fp32" may really be TF32
    has_batch: float
    batch: float  # divided by 16; for an unknown batch that fills the GPU, its memory relative to that on a 24 GB card
    has_memory: float
    memory: float  # divided by 4 GiB
    has_util: float  # only utilization was observed
    has_sm: float  # SM activity was observed
    starved: float
    busy: float  # the share of the time, by whichever of those two was observed
    factor: float  # by which the batch changes


class Times(NamedTuple):
    """The GPU's and the host's time for a given amount of work. Both are about 1 on the reference card in 16 bits."""

    gpu: float
    host: float


class StepModel(NamedTuple):
    """A job's present step, and how its two parts change on the new machine."""

    size: float  # the GPU time that grows with the batch, over the host's time
    fixed: float  # the GPU time that does not, in the same unit
    gpu_ratio: float  # time for the same work, new over old
    host_ratio: float


def _mix(flag: float, yes: float, no: float) -> float:
    """Return `yes` if the flag is 1 and `no` if it is 0, or a blend between. Unlike an `if`, this works on arrays."""
    return flag * yes + (1 - flag) * no


def held_clock(machine: Machine, constants: Constants) -> float:
    """Return the share of its boost clock that a GPU can hold within its power limit.

    It is near 1 where `machine.watts`, the TDP for each SM and GHz relative to an A100's, is well over 1. Below that,
    it bends smoothly into a fitted power law.
    """
    clock: float = (1 + machine.watts**-POWER_KNEE) ** (-constants.power_exponent / POWER_KNEE)
    return clock


def work_times(machine: Machine, job: JobFeatures, profile: Profile, constants: Constants) -> Times:
    """Return the GPU's and the host's time for a given amount of the job's work on this machine."""
    is_mixed_precision_cnn = machine.narrow * job.convolves  # 1 or 0; a half if the precision is unknown
    cast_factor = constants.casts**is_mixed_precision_cnn  # it launches more kernels, to convert types and layouts
    host_time = cast_factor / constants.host_generation**machine.generation  # each GPU generation has a faster host
    return Times(_gpu_time(machine, job, profile, constants), host_time)


def _gpu_time(machine: Machine, job: JobFeatures, profile: Profile, constants: Constants) -> float:
    """Return the time of the job's matrix products, other kernels and memory traffic, relative to an A100 in 16 bits.

    "Narrow" means 16 bits or fewer, and "wide" 32 bits. Flags are 1 or 0, so `factor**flag` applies a fitted factor
    only where the flag is set. That takes the place of an `if`, so that the same code can be fitted on arrays.
    """
    clock = held_clock(machine, constants)
    matrix_work = profile.matrix / (clock * machine.sm_share)
    kernels = 1 / (clock * machine.lanes**profile.filling * machine.sm_share)  # `lanes` is the fp32 peak rate
    traffic = profile.traffic / _effective_bandwidth(machine, job, constants)
    wide_traffic, narrow_traffic = traffic * profile.wide_traffic, traffic * constants.fp8_traffic**machine.fp8

    fp32_rate = (
        machine.fp32_rate
        * constants.shared_lanes**machine.shared_lanes
        * constants.no_tensor_cores**machine.no_tensor_cores
    )
    in_fp32 = matrix_work / fp32_rate + kernels + wide_traffic
    in_tf32 = matrix_work / _mix(machine.tf32_rate > 0, machine.tf32_rate, fp32_rate) + kernels + wide_traffic
    in_narrow = matrix_work / _mix(machine.no_tensor_cores, fp32_rate, machine.narrow_rate) + kernels + narrow_traffic

    # The precision may be uncertain, so take a geometric mean of the three, weighted by how likely each is.
    # `strict` says that fp32 was asked for, but cuDNN may run a CNN in TF32 all the same.
    fp32_weight = machine.strict / (1 + constants.default_tf32 * job.maybe_tf32)
    time = in_fp32**fp32_weight * in_narrow**machine.narrow * in_tf32 ** (1 - fp32_weight - machine.narrow)
    # An LLM decodes faster for each time that quantization has halved its weights.
    quantized_factor = constants.halved_weights ** (machine.halvings * job.decodes)
    relative_time: float = time * (quantized_factor / (profile.matrix + 1 + profile.traffic))
    return relative_time


def _effective_bandwidth(machine: Machine, job: JobFeatures, constants: Constants) -> float:
    """Return the memory bandwidth that the job gets, relative to an A100's, with the L2 cache and ECC counted.

    `machine.large_cache`, `machine.inline_ecc` and `job.decodes` are 1 or 0. As exponents, they switch the fitted
    factors in `constants` on or off.
    """
    # Decoding streams all of the weights for each token, so no cache holds them.
    cache_factor = constants.large_cache ** (machine.large_cache * (1 - job.decodes))
    factor = cache_factor * constants.inline_ecc**machine.inline_ecc
    bandwidth: float = factor * machine.bandwidth**constants.bandwidth_exponent * machine.bandwidth_share
    return bandwidth


def model_step(old: Times, new: Times, job: JobFeatures, profile: Profile, constants: Constants) -> StepModel:
    """Estimate how the job's step divides between the GPU and the host, and how each part's time changes.

    `old` and `new` are the times for the same work before and after the change. The step's "size" is the GPU time that
    grows with the batch, divided by the host's time. It cannot be observed, so the job's batch, its memory and its
    GPU's busy share each give a guess by a fitted power law. The result is their weighted geometric mean, in which a
    guess whose input is unknown has no weight. `_mix(flag, a, b)` is `a if flag else b`.
    """
    sample_size = profile.sample * job.batch**constants.batch_exponent * _mix(job.infers, constants.inference_sample, 1)
    usual_size = job.batch * _mix(job.infers, constants.usual_inference, constants.usual_size)
    by_batch = _mix(job.has_batch, sample_size, usual_size) * old.gpu / old.host
    by_memory = constants.memory_size * job.memory**constants.memory_exponent
    busy_odds = job.busy / (BUSY_CEILING - job.busy)
    by_load = _mix(job.has_sm, constants.sm_size, constants.util_size) * busy_odds**constants.load_exponent

    memory_weight = constants.memory_weight * job.has_memory
    load_weight = constants.util_weight * job.has_util + constants.sm_weight * job.has_sm
    total = 1 + memory_weight + load_weight
    size = by_batch ** (1 / total) * by_memory ** (memory_weight / total) * by_load ** (load_weight / total)
    fixed = profile.fixed * _mix(job.infers, constants.inference_fixed, 1)
    return StepModel(size, fixed, new.gpu / old.gpu, new.host / old.host)


def step_speedup(step: StepModel, job: JobFeatures, constants: Constants, size_error: float = 1) -> float:
    """Return the new throughput over the old, for a change of GPU or precision and `job.factor` times the batch.

    `step.size` is the guessed GPU time that grows with the batch, and `step.fixed` the rest, both over the host's time.
    `size_error` multiplies that guess, to show how much an error in it matters. `_mix(flag, a, b)` is `a if flag else
    b`, and blends the two for a fraction.

    Times are in units of the present GPU time. A step takes the p-norm of its GPU and host time: with p = 1 the two add
    up, and with a large p they overlap in full.
    """
    size = step.size * size_error
    is_observed = job.has_util + job.has_sm  # 1 if utilization or SM activity gave `job.busy`, the GPU's busy share
    gpu = size + step.fixed
    new_gpu = (size * job.factor * step.gpu_ratio + step.fixed * step.gpu_ratio**constants.fixed_exponent) / gpu

    waits_for_host = 1 / (1 + (SERIAL_IDLE / (1 - job.busy)) ** 2)  # from 0 for a busy GPU toward 1 for an idle one
    observed_overlap = _mix(job.has_sm, constants.sm_overlap, UTIL_OVERLAP) * waits_for_host
    p = 1 + _mix(is_observed, observed_overlap, constants.overlap)

    # An observed busy share gives the host's time, by solving the p-norm for it. The dataloader's share of that time
    # grows with the batch. The rest is for kernel launches, and changes only with the host.
    host = _mix(is_observed, (job.busy**-p - 1) ** (1 / p), 1 / gpu)
    loader_share = is_observed * _mix(job.starved, 1, size / (size + constants.loader_size))
    new_host = host * _mix(loader_share, job.factor, step.host_ratio)
    speedup: float = job.factor * ((1 + host**p) / (new_gpu**p + new_host**p)) ** (1 / p)
    return speedup
