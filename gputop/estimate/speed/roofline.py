"""The model of a step: GPU time is matrix work, memory traffic and other kernels, and it overlaps the host's time.

Only + - * / and ** are used here, and no branches, so that benchmarks/accuracy fits these same functions on arrays.
"""

from typing import NamedTuple

from gputop.estimate.speed.machine import Machine

# A GPU that rests for less of the time than this waits at synchronizations. One that rests more waits for its host.
SERIAL_IDLE = 0.25
UTIL_OVERLAP = 8  # a job that waits for its host takes the longer of the two times, nearly
POWER_KNEE = 3  # how sharply the clock begins to fall with fewer watts; the fit is flat from 2 to 5


class Profile(NamedTuple):
    """A family of models. The first two are times on the reference card in 16 bits, over its other kernels'."""

    matrix: float
    traffic: float
    wide_traffic: float  # how many times as much in 32 bits
    filling: float  # the other kernels speed up with the fp32 peak to this power: small ones cannot fill a wide GPU
    sample: float  # the size of a training step at batch 16
    fixed: float  # GPU time of a training step that no batch changes, such as the optimizer's; in host times


class Constants(NamedTuple):
    """What all families share. A job's size is its GPU time that grows with the batch, over the host's time a step."""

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


class Evidence(NamedTuple):
    """A Workload as numbers. A value whose flag is 0 is 1."""

    infers: float
    decodes: float
    convolves: float
    maybe_tf32: float
    has_batch: float
    batch: float  # over 16; or, if it is unknown and fills the card, the room for it over that of a 24 GB card
    has_memory: float
    memory: float  # over 4 GiB
    has_util: float
    has_sm: float
    starved: float
    busy: float  # the share of the time, if either was observed
    factor: float  # on the batch


class Times(NamedTuple):
    """For a given amount of work: about 1 on the reference card in 16 bits."""

    gpu: float
    host: float


class Step(NamedTuple):
    size: float  # the best guess
    fixed: float
    gpu_ratio: float  # time for the same work, new over old
    host_ratio: float


def _if(flag: float, yes: float, no: float) -> float:
    return flag * yes + (1 - flag) * no


def held_clock(on: Machine, c: Constants) -> float:
    """The share of its boost clock that a card's power limit leaves it."""
    clock: float = (1 + on.watts**-POWER_KNEE) ** (-c.power_exponent / POWER_KNEE)
    return clock


def times(on: Machine, job: Evidence, profile: Profile, c: Constants) -> Times:
    clock = held_clock(on, c)
    kernels = 1 / (clock * on.lanes**profile.filling * on.sm_share)
    # Decoding streams all of the weights for each token, so no cache holds them.
    bandwidth = c.large_cache ** (on.large_cache * (1 - job.decodes)) * c.inline_ecc**on.inline_ecc
    traffic = profile.traffic / (bandwidth * on.bandwidth**c.bandwidth_exponent * on.bandwidth_share)
    matrix = profile.matrix / (clock * on.sm_share)
    fp32_rate = on.fp32_rate * c.shared_lanes**on.shared_lanes * c.no_tensor_cores**on.no_tensor_cores
    in_fp32 = matrix / fp32_rate + kernels + traffic * profile.wide_traffic
    in_tf32 = matrix / _if(on.tf32_rate > 0, on.tf32_rate, fp32_rate) + kernels + traffic * profile.wide_traffic
    in_narrow = matrix / _if(on.no_tensor_cores, fp32_rate, on.narrow_rate) + kernels + traffic * c.fp8_traffic**on.fp8
    strict = on.strict / (1 + c.default_tf32 * job.maybe_tf32)
    gpu = in_fp32**strict * in_narrow**on.narrow * in_tf32 ** (1 - strict - on.narrow)
    gpu *= c.halved_weights ** (on.halvings * job.decodes) / (profile.matrix + 1 + profile.traffic)
    return Times(gpu, c.casts ** (on.narrow * job.convolves) / c.host_generation**on.generation)


def step(old: Times, new: Times, job: Evidence, profile: Profile, c: Constants) -> Step:
    """The size is a weighted geometric mean of what the batch, the memory and the load each suggest."""
    stated = profile.sample * job.batch**c.batch_exponent * _if(job.infers, c.inference_sample, 1)
    usual = job.batch * _if(job.infers, c.usual_inference, c.usual_size)
    by_batch = _if(job.has_batch, stated, usual) * old.gpu / old.host
    by_memory = c.memory_size * job.memory**c.memory_exponent
    by_load = _if(job.has_sm, c.sm_size, c.util_size) * (job.busy / (1.03 - job.busy)) ** c.load_exponent
    memory_weight = c.memory_weight * job.has_memory
    load_weight = c.util_weight * job.has_util + c.sm_weight * job.has_sm
    total = 1 + memory_weight + load_weight
    size = by_batch ** (1 / total) * by_memory ** (memory_weight / total) * by_load ** (load_weight / total)
    fixed = profile.fixed * _if(job.infers, c.inference_fixed, 1)
    return Step(size, fixed, new.gpu / old.gpu, new.host / old.host)


def step_speedup(now: Step, job: Evidence, c: Constants, doubt: float = 1) -> float:
    """New throughput over old, were the job `doubt` times the size guessed."""
    size, observed, factor = now.size * doubt, job.has_util + job.has_sm, job.factor
    gpu = size + now.fixed
    new_gpu = (size * factor * now.gpu_ratio + now.fixed * now.gpu_ratio**c.fixed_exponent) / gpu
    overlapped = 1 / (1 + (SERIAL_IDLE / (1 - job.busy)) ** 2)
    norm = 1 + _if(observed, _if(job.has_sm, c.sm_overlap, UTIL_OVERLAP) * overlapped, c.overlap)
    # An observed load gives the host's time. What the size does not explain of it is a loader's, and grows too.
    host = _if(observed, (job.busy**-norm - 1) ** (1 / norm), 1 / gpu)
    per_sample = observed * _if(job.starved, 1, size / (size + c.loader_size))
    new_host = host * _if(per_sample, factor, now.host_ratio)
    speedup: float = factor * ((1 + host**norm) / (new_gpu**norm + new_host**norm)) ** (1 / norm)
    return speedup
