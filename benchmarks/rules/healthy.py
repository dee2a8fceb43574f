"""Sessions with nothing wrong, each of which looks like something that is."""

import math
from bisect import bisect_right
from collections.abc import Callable

from benchmarks.rules import machines
from benchmarks.rules.activity import REST, Job, Load, spread
from benchmarks.rules.hardware_faults import slowed, with_health
from benchmarks.rules.stage import Case, Draw, Kind, Stage, Truth
from gputop.samples import Gpu
from scripts.simulate import level

TRAINING_ADVICE = ("batch-size", "precision")
SERVERS = (  # the launcher, if the process on the GPU has one; and that process
    ("python /opt/venv/bin/vllm serve meta-llama/Llama-3.1-8B --port 8000", "VLLM::EngineCore"),
    ("python -m sglang.launch_server --model-path Qwen/Qwen2.5-7B", "sglang::scheduler"),
    ("text-generation-launcher --model-id mistralai/Mistral-7B", "python /opt/bin/text-generation-server serve"),
    ("/usr/local/bin/ollama serve", "/usr/local/bin/ollama runner --model /models/blob --port 40123"),
    (None, "/opt/tritonserver/bin/tritonserver --model-repository /models"),
)


def _done(stage: Stage, about: str, *misleading: str) -> Case:
    """Run every job to the end of the session, and return it as healthy. The `misleading` rules must stay silent."""
    for job in stage.jobs:
        job.run(stage.rng, stage.seconds)
    return stage, Truth(about, misleading=misleading)


def _decoding(stage: Stage, util: float) -> Load:
    """Draw the load of LLM decoding. It is bound by memory bandwidth, so the tensor cores are nearly idle."""
    between = stage.rng.uniform
    full = Load(100, between(0.25, 0.7), between(30, 70), between(2, 12), between(1, 4), between(25, 75), 100)
    return full.on_gpu(util / 100)


def _server(stage: Stage, util: float) -> Job:
    """Add an inference server that decodes at this utilization."""
    launcher, command = stage.rng.choice(SERVERS if len(stage.gpus) == 1 else SERVERS[:3])
    job = Job(command, stage.gpus, _decoding(stage, util), level(stage.rng.uniform(0.86, 0.96)), launcher=launcher)
    stage.jobs.append(job)
    return job


def _served(stage: Stage, about: str, *excused: str) -> Case:
    """Return a server's session as healthy. Where its command is visible, advice on training is wrong."""
    advice = TRAINING_ADVICE if stage.view.host else ()
    return stage, Truth(about, misleading=advice, excused=excused)


def idle_server(draw: Draw) -> Case:
    """Return a session of an idle server. Only its process tree tells it from a forgotten notebook."""
    stage = Stage(draw, (400, 900), (1, 1, 2, 4), needs="host")
    job = _server(stage, 90)
    job.run(stage.rng, stage.rng.choice((0, stage.rng.uniform(20, 120))))
    job.do(stage.seconds, REST._replace(main_cpu=stage.rng.choice((1, 100))))  # some poll their queue
    return _served(stage, "an idle inference server", "idle-holder")  # worth a word, and no warning


def bursty_server(draw: Draw) -> Case:
    stage = Stage(draw, (300, 900), (1, 1, 2, 4))
    rng, job = stage.rng, _server(stage, stage.rng.uniform(80, 98))
    busy_s, quiet_s = spread(rng, 2, 25), spread(rng, 4, 40)
    while job.now_s < stage.seconds:
        job.do(rng.uniform(0.1, 0.6), job.work._replace(util=100, power=0.9, sm=85, tensor=55))  # prefill
        job.do(0.5 + rng.expovariate(1 / busy_s), job.work.on_gpu(rng.uniform(0.75, 1)))
        job.do(min(rng.expovariate(1 / quiet_s), 150), REST._replace(main_cpu=2))
    return _served(stage, f"a server with requests of about {busy_s:.0f} s, about {quiet_s:.0f} s apart")


def saturated_server(draw: Draw) -> Case:
    stage = Stage(draw, gpus=(1, 1, 2, 4, 8))
    rng, job = stage.rng, _server(stage, stage.rng.uniform(94, 100))
    while job.now_s < stage.seconds:
        job.do(rng.expovariate(2), job.work._replace(util=100, power=1.05, sm=88, tensor=58))
        job.do(rng.expovariate(0.7), job.work)
    return _served(stage, "a saturated inference server")


def llm_decoding(draw: Draw) -> Case:
    stage = Stage(draw)
    for index in stage.gpus:
        work, options = _decoding(stage, stage.rng.uniform(55, 99)), f"--dtype {stage.machine.half}"
        job = stage.training(work, stage.rng.uniform(0.2, 0.8), (index,), workers=0)
        job.command, job.dip_share = f"python generate.py --max-new-tokens 512 {options}", 0
    return _done(stage, "LLM decoding in plain scripts", *("precision",) * stage.view.host)


def kv_cache(draw: Draw) -> Case:
    stage = Stage(draw, (300, 900), (1,))
    rng = stage.rng
    weights, period_s = rng.uniform(0.25, 0.6), spread(rng, 10, 120)
    job = stage.training(_decoding(stage, rng.uniform(70, 99)), weights, workers=0)
    job.command = f"python generate.py --dtype {stage.machine.half}"
    starts = [job.now_s - rng.uniform(0, period_s) * (job.started_s < 0)]
    while starts[-1] < stage.seconds:
        starts.append(starts[-1] + period_s * rng.uniform(0.6, 1))
    loaded, rate = job.memory, rng.uniform(0.05, 0.95 - weights) / period_s
    job.memory = lambda t: loaded(t) + rate * max(t - starts[max(bisect_right(starts, t) - 1, 0)], 0)
    return _done(stage, f"a KV cache that grows and is freed about every {period_s:.0f} s")


def plain_training(draw: Draw) -> Case:
    stage = Stage(draw)
    job = stage.training(stage.good_work().on_gpu(stage.rng.uniform(0.8, 1)))
    return _done(stage, f"training at {job.work.util:.0f}%")


def preallocated(draw: Draw) -> Case:
    stage = Stage(draw)
    name, share = stage.rng.choice((("JAX", 0.755), ("TensorFlow", 0.96), ("TensorFlow", 0.985)))
    job = stage.training(stage.good_work().on_gpu(stage.rng.uniform(0.6, 1)), options="", workers=0)
    job.work = job.work._replace(main_cpu=stage.rng.uniform(120, 450))  # their input pipelines are threads
    job.command, job.launcher, job.memory = f"python train_{name.lower()}.py", None, level(share)
    if len(job.gpus) > 1:
        job.launcher = f"mpirun -np {len(job.gpus)} {job.command}"
    return _done(stage, f"{name} holding {share:.0%} of the memory")


def full_memory(draw: Draw) -> Case:
    stage = Stage(draw)
    stage.training(memory=stage.rng.uniform(0.96, 0.985))
    return _done(stage, "memory flat at about 97%", "batch-size")


def _pausing(draw: Draw, longest_s: float, pause: Callable[[Stage, Job, float], None], what: str) -> Case:
    """Return a session with regular pauses of up to `longest_s`, which take too little of the time to matter."""
    pause_s, share = spread(draw.rng, 15, longest_s), draw.rng.uniform(0.04, 0.085)
    period_s = pause_s / share
    periods = draw.rng.choice((1, 2, 3) if period_s < 700 else (1, 2) if period_s < 2000 else (1,))
    stage = Stage(draw, (periods * period_s,) * 2, (1, 2, 4, 8, 8))
    job = stage.training()
    due_s = max(stage.rng.uniform(0.1, 0.85) * period_s, job.now_s + 20)
    while due_s + pause_s < stage.seconds:
        job.run(stage.rng, due_s)
        pause(stage, job, pause_s * stage.rng.uniform(0.9, 1))
        due_s += period_s
    return _done(stage, f"{what} of {pause_s:.0f} s that take {share:.0%} of the time")


def short_checkpoints(draw: Draw) -> Case:
    return _pausing(draw, 240, lambda stage, job, seconds: job.save(stage.rng, seconds), "saves")


def short_evaluations(draw: Draw) -> Case:
    intensity = draw.rng.uniform(0.1, 0.6)
    return _pausing(draw, 90, lambda stage, job, seconds: job.evaluate(stage.rng, seconds, intensity), "evaluations")


def long_compile(draw: Draw) -> Case:
    """Return a session with a long compile. It lasts over 4 minutes only where the host's figures show what it is."""
    stage = Stage(draw, (700, 1000))
    rng, job = stage.rng, stage.training(warm_up=True)
    seconds, in_children = rng.uniform(60, 480 if stage.view.host else 180), rng.random() < 0.7
    until_s = job.now_s + seconds
    while job.now_s < until_s:
        job.do(rng.uniform(5, 30), Load(main_cpu=100))  # tracing
        job.do(rng.uniform(5, 30), Load(main_cpu=4, compiler_cpu=600) if in_children else Load(main_cpu=250))
        if rng.random() < 0.2:
            job.do(rng.uniform(0.3, 2), job.work.on_gpu(0.5))  # timing candidate kernels
    return _done(stage, f"a compile of {seconds:.0f} s {'in child processes' if in_children else 'in the process'}")


def memory_step(draw: Draw) -> Case:
    stage = Stage(draw, (400, 900))
    rng, job = stage.rng, stage.training(memory=stage.rng.uniform(0.35, 0.65))
    steps = [(rng.uniform(60, stage.seconds - 60), rng.uniform(0.04, 0.16)) for _ in range(rng.choice((1, 1, 2)))]
    base, over_s = job.memory, rng.uniform(0.5, 8)
    job.memory = lambda t: base(t) + sum(size * min(max(t - at_s, 0) / over_s, 1) for at_s, size in steps)
    return _done(stage, f"{len(steps)} step(s) up in memory")


def allocator_growth(draw: Draw) -> Case:
    """Return a session whose allocator's cache grows at each new longest batch: often at first, then seldom."""
    stage = Stage(draw, (400, 900))
    rng, job = stage.rng, stage.training(memory=stage.rng.uniform(0.4, 0.65), warm_up=True)
    base, from_s, growth, settles_s = job.memory, job.now_s, rng.uniform(0.05, 0.3), spread(rng, 8, 60)
    block = growth / rng.choice((6, 15, 60))
    job.memory = lambda t: base(t) + growth * (1 - math.exp(min(from_s - t, 0) / settles_s)) // block * block
    return _done(stage, f"an allocator that takes {growth:.0%} more, levelling off over {3 * settles_s:.0f} s")


def at_the_power_limit(draw: Draw) -> Case:
    stage = Stage(draw)
    stage.training(stage.good_work()._replace(util=100, power=1.15))
    return _done(stage, "full load at the default power limit", "gpu-downgrade")


def harmless_limit(draw: Draw) -> Case:
    stage = Stage(draw, needs="named")
    stage.training(stage.good_work()._replace(power=stage.rng.uniform(0.3, 0.42)))
    limit_w = round(stage.machine.model.limit_w * stage.rng.uniform(0.78, 0.9))
    stage.quirks = dict.fromkeys(stage.gpus, with_health(0, power_limit_w=limit_w))
    return _done(stage, "a lowered power limit that the job never reaches", "power-cap")


def idle_links(draw: Draw) -> Case:
    stage = Stage(draw, gpus=(2, 4), cards=[c for c in machines.ALL if c not in machines.NVLINKED], needs="detailed")
    job = stage.training(gpus=(stage.rng.choice(stage.gpus),), warm_up=True)
    job.ended_s = stage.seconds * stage.rng.uniform(0.6, 1.2)
    return _done(stage, "one job comes and goes among empty cards at PCIe generation 1")


def throttle_blips(draw: Draw) -> Case:
    """Return a session with single throttled readings, as during a clock change or when a card touches its target."""
    stage = Stage(draw, (300, 900), needs="detailed")
    stage.training()
    mask, count = stage.rng.choice((0x8, 0x20)), max(int(stage.seconds / stage.interval_s / 120), 1)
    moments = [stage.rng.uniform(0, stage.seconds) for _ in range(min(count, 4))]

    def blips(t: float, gpu: Gpu) -> Gpu:
        return slowed(gpu, mask, 0.95) if any(0 <= t - at_s < stage.interval_s for at_s in moments) else gpu

    stage.quirks[stage.rng.choice(stage.gpus)] = blips
    return _done(stage, f"{len(moments)} single reading(s) with clock reason {mask:#x}")


def harmless_errors(draw: Draw) -> Case:
    stage = Stage(draw, cards=machines.WITH_ECC, needs="detailed")
    stage.training()
    before, every_s, replays = stage.rng.randrange(40), spread(stage.rng, 100, 600), stage.rng.randrange(300)
    stage.quirks[stage.rng.choice(stage.gpus)] = lambda t, gpu: gpu._replace(
        health=gpu.health._replace(ecc_corrected=before + int(t / every_s), pcie_replays=replays)
    )
    return _done(stage, "a few corrected ECC errors, and PCIe replays from long ago")


def independent_jobs(draw: Draw) -> Case:
    stage = Stage(draw, gpus=(3, 4, 8))
    for index in stage.gpus:
        if index == 0 or stage.rng.random() < 0.85:
            work = stage.good_work().on_gpu(stage.rng.uniform(0.55, 1))
            job = stage.training(work._replace(power=work.power * stage.rng.uniform(0.5, 1)), gpus=(index,))
            job.ended_s = stage.seconds * stage.rng.uniform(0.6, 3)
    return _done(stage, "a different job on each GPU")


def uneven_ranks(draw: Draw) -> Case:
    stage = Stage(draw, gpus=(2, 4, 8))
    job = stage.training(stage.good_work()._replace(power=stage.rng.uniform(0.6, 0.85)))
    job.unevenness, job.memory_unevenness = stage.rng.uniform(0.04, 0.08), stage.rng.uniform(0.05, 0.3)
    if pipeline := stage.rng.random() < 0.6:
        job.step_s, job.dip_share = stage.rng.uniform(2, 8), stage.rng.uniform(0.08, 0.16)  # the bubble
        job.command += f" --pipeline-model-parallel-size {len(job.gpus)}"
    return _done(stage, "pipeline stages" if pipeline else "ranks that differ a little in power and much in memory")


def desktop(draw: Draw) -> Case:
    stage = Stage(draw, (400, 900), (1,), machines.GEFORCE)
    rng, total_mib = stage.rng, stage.machine.model.total_mib
    for command in ("/usr/lib/xorg/Xorg vt2", "/usr/bin/gnome-shell", "/usr/lib/firefox/firefox"):
        job = Job(command, (0,), REST, level(rng.uniform(90, 450) / total_mib), kind="graphics", memory_unevenness=0)
        stage.jobs.append(job)
        while job.now_s < stage.seconds:
            job.do(rng.expovariate(1 / 40), Load(util=rng.uniform(0, 3), main_cpu=2))
            job.do(rng.expovariate(1 / 6), Load(util=rng.uniform(5, 35), power=0.04, dram=4, main_cpu=25))
    return _done(stage, "a desktop with no job", *TRAINING_ADVICE, "gpu-upgrade", "gpu-downgrade", "power-cap")


KINDS: tuple[Kind, ...] = (
    *(idle_server, bursty_server, saturated_server, llm_decoding, kv_cache, plain_training, preallocated, full_memory),
    *(short_checkpoints, short_evaluations, long_compile, memory_step, allocator_growth, at_the_power_limit),
    *(harmless_limit, idle_links, throttle_blips, harmless_errors, independent_jobs, uneven_ranks, desktop),
    short_checkpoints,  # twice: it is the commonest look-alike, and that of four rules
)
