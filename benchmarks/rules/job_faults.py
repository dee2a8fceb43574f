"""Sessions in which the hardware is sound, and the job waits, sticks or leaks."""

from benchmarks.rules.activity import GPU_FIELDS, REST, SPIN, Job, Load, blend, spread
from benchmarks.rules.sensors import DRIVER_SAMPLE_S, RESERVED_SHARE
from benchmarks.rules.stage import CHOICES, SIZING, Case, Draw, Expected, Kind, Stage, Truth
from scripts.simulate import level

PATIENCE_S = 300  # a healthy save lasts up to 4 minutes, and a leak, a hang or an idle holder is given 5
LEAST_GROWTH_MIB, FEWEST_BLOCKS = 200, 8  # less could be an allocator's odd extra block
SOON_S = 600
NOT_A_FIX_FOR_WAITING = ("batch-size", "gpu-downgrade", "gpu-upgrade")


def hang(draw: Draw) -> Case:
    stage = Stage(draw, (480, 1000), (1, 2, 2, 4, 4, 8))
    rng, job = stage.rng, stage.training()
    job.odd_rank = rng.randrange(len(job.gpus))
    if job.started_s > 0 or rng.random() < 0.7:
        job.run(rng, rng.uniform(job.now_s + 40, stage.seconds - rng.choice((350, 350, 350, 150))))
    onset_s, alone = job.now_s, len(job.gpus) == 1
    about, odd = rng.choice(
        (
            ("every rank spins in a kernel", SPIN),
            ("one rank is deadlocked on the host", REST),
            ("one rank is deadlocked on the host", REST)
            if alone
            else ("one rank loops on the host", Load(main_cpu=100)),
        )
    )
    job.do(stage.seconds, SPIN, odd)
    # With no healthy stretch to compare with, 150 W is low only for a card whose limit is known.
    shows = stage.seconds - onset_s > PATIENCE_S + 2 * stage.interval_s and (onset_s > 0 or stage.view.named)
    # A GPU at rest is a hang only to someone who knows of ranks that wait for it.
    at_rest = odd is not SPIN and (alone or not stage.view.host)
    expected = Expected("hang", job.gpus, onset_s, shows, "idle-holder" if at_rest and alone else None)
    return stage, Truth(
        f"{about}, for {stage.seconds - onset_s:.0f} s", (expected,), CHOICES, ("idle-holder",) * at_rest
    )


def straggler(draw: Draw) -> Case:
    """Return a session with one slow rank. Only a process tree shows that the GPUs wait for one another."""
    stage = Stage(draw, gpus=(2, 4, 4, 8, 8), needs="host" if draw.rng.random() < 0.7 else None)
    rng, job = stage.rng, stage.training()
    job.odd_rank, speed = rng.choice(stage.gpus), rng.uniform(0.35, 0.72)
    onset_s, on_host = stage.onset(job), rng.random() < 0.5
    slow = job.work.on_gpu(speed)._replace(main_cpu=100) if on_host else job.work
    job.run(rng, stage.seconds, blend(job.work, SPIN, speed), slow)
    about = f"one rank {'is held up on the host' if on_host else 'has more work'}; the job runs at {speed:.0%}"
    expected = Expected("straggler", (job.odd_rank,), onset_s, stage.view.host)
    return stage, Truth(about, (expected,), ("gpu-downgrade", "gpu-upgrade") * stage.view.host)


def idle_holder(draw: Draw) -> Case:
    stage = Stage(draw, (420, 1200), (1, 1, 1, 2, 4))
    rng, index = stage.rng, stage.rng.choice(stage.gpus)
    command = rng.choice(("python -m ipykernel_launcher -f kernel-5f1c.json", "python", "python -m pdb train.py"))
    job = Job(command, (index,), stage.good_work(), level(rng.uniform(0.15, 0.9)), started_s=-spread(rng, 900, 4e5))
    stage.jobs.append(job)
    worked = rng.random() < 0.4
    if worked:
        job.run(rng, rng.uniform(20, stage.seconds - 380))
    onset_s = job.now_s
    job.do(stage.seconds, REST._replace(main_cpu=rng.choice((0, 0, 1))))
    for other in stage.gpus:
        if other != index and rng.random() < 0.6:
            stage.training(gpus=(other,)).run(rng, stage.seconds)
    # Unless it is known to be a notebook, work that stops with its memory held may as well have hung.
    unclear = worked and not (stage.view.host and "ipykernel" in command)
    expected = Expected("idle-holder", (index,), onset_s, or_rule="hang" if unclear else None)
    return stage, Truth(f"`{command}` holds {job.memory(0):.0%} and does nothing", (expected,), SIZING)


def _leaking(stage: Stage, horizon_s: float, leaving_s: float) -> tuple[Job, Expected]:
    """Add a job whose leak fills the memory in `horizon_s`. Memory rises in steps, as the allocator takes blocks."""
    rng, total_mib = stage.rng, stage.machine.model.total_mib
    share = rng.uniform(0.25, 0.75)
    job = stage.training(memory=share)
    onset_s, base = stage.onset(job, leaving_s), job.memory
    rate, block = (1 - RESERVED_SHARE - share) / horizon_s, rng.choice((2, 20, 20, 128)) / total_mib
    job.memory = lambda t: base(t) + max(t - onset_s, 0) * rate // block * block
    job.ended_s = onset_s + horizon_s
    job.run(rng, stage.seconds)
    watched_s = min(stage.seconds - onset_s, horizon_s)
    grown = watched_s * rate
    shows = watched_s > PATIENCE_S and grown * total_mib >= LEAST_GROWTH_MIB and grown / block >= FEWEST_BLOCKS
    return job, Expected("memory-leak", job.gpus, onset_s, shows)


def slow_leak(draw: Draw) -> Case:
    stage = Stage(draw, (420, 1200))
    left_s = spread(stage.rng, 2 * SOON_S, 8 * 3600)
    _, leak = _leaking(stage, stage.seconds + left_s, 360)
    return stage, Truth(
        f"a leak with about {left_s / 60:.0f} min left at the end", (leak,), ("batch-size",) * leak.shows
    )


def running_out(draw: Draw) -> Case:
    stage = Stage(draw, (300, 700))
    horizon_s = stage.rng.uniform(max(120, 15 * stage.interval_s), 540)
    job, leak = _leaking(stage, horizon_s, 200)
    pressure = Expected("memory-pressure", job.gpus, leak.onset_s, stage.view.named)
    return stage, Truth(f"memory runs out {horizon_s:.0f} s after the onset", (pressure, leak), ("batch-size",))


def _starved(draw: Draw, cause: str) -> Case:
    """Return a session whose GPUs wait for the host between steps, for this cause."""
    stage = Stage(draw, gpus=(1, 1, 1, 2, 4), needs="host" if cause != "unknown" and draw.rng.random() < 0.6 else None)
    rng, ranks = stage.rng, len(stage.gpus)
    workers = {"workers": rng.choice((1, 2, 4)), "main-thread": 0}.get(cause, rng.choice((4, 8)))
    job = stage.training(workers=workers)
    each, waiting = 0.0, Load(main_cpu=2)
    if cause == "workers":
        each = 99
    elif cause == "cpu-quota":
        job.quota_cores = ranks * rng.choice((1, 2, 2, 3))
        each, waiting = 85 * job.quota_cores / ranks / workers, waiting._replace(throttled=rng.uniform(70, 100))
    elif cause == "storage":
        each, waiting = rng.uniform(5, 25), waiting._replace(blocked=rng.uniform(0.6, 0.95))
    elif cause == "main-thread":
        waiting = Load(main_cpu=100)
    else:  # the workers sleep on a socket
        each = rng.uniform(3, 20)
    waiting = waiting._replace(worker_cpu=each)
    working = Load(*job.work[:GPU_FIELDS] + waiting[GPU_FIELDS:])
    working = working._replace(main_cpu=20 if job.quota_cores else 100)
    if job.quota_cores:
        job.work = job.work._replace(main_cpu=20, worker_cpu=each / 2)
    onset_s = job.now_s if cause == "main-thread" else stage.onset(job)
    # Workers deliver together, so the GPU runs through one batch from each and then waits.
    period_s, busy, unsteady = (
        spread(rng, 0.6, 9),
        rng.uniform(0.2, 0.7),
        0.3 if cause in ("storage", "unknown") else 0.08,
    )
    while job.now_s < stage.seconds:
        job.do(period_s * busy, working)
        job.do(period_s * (1 - busy) * rng.lognormvariate(0, unsteady), waiting)
    window_s = 2 * DRIVER_SAMPLE_S if stage.view.live else stage.util_window_s
    gaps_show = period_s * (1 - busy) >= window_s
    host_shows = stage.view.host and cause in ("workers", "cpu-quota", "storage")
    named = cause if stage.view.host else "unknown"
    expected = Expected("input-starved", job.gpus, onset_s, gaps_show or host_shows, cause=named)
    about = f"starved ({cause}): busy {busy:.0%} of every {period_s:.1f} s"
    return stage, Truth(about, (expected,), NOT_A_FIX_FOR_WAITING * expected.shows)


def too_few_workers(draw: Draw) -> Case:
    return _starved(draw, "workers")


def cpu_quota(draw: Draw) -> Case:
    return _starved(draw, "cpu-quota")


def slow_storage(draw: Draw) -> Case:
    return _starved(draw, "storage")


def loading_in_main_thread(draw: Draw) -> Case:
    return _starved(draw, "main-thread")


def slow_stream(draw: Draw) -> Case:
    return _starved(draw, "unknown")


def long_pauses(draw: Draw) -> Case:
    pause_s, share = spread(draw.rng, 15, 150), draw.rng.uniform(0.2, 0.6)
    period_s = pause_s / share
    stage = Stage(draw, (3.3 * period_s + 50, 5 * period_s + 50))
    rng, job, saving = stage.rng, stage.training(), stage.rng.random() < 0.65
    intensity = rng.uniform(0.05, 0.3)
    job.run(rng, job.now_s + rng.uniform(0.3, 1) * (period_s - pause_s))
    onset_s = job.now_s
    while job.now_s < stage.seconds:
        seconds = pause_s * rng.uniform(0.9, 1.1)
        job.save(rng, seconds) if saving else job.evaluate(rng, seconds, intensity)
        job.run(rng, job.now_s + period_s - pause_s)
    shows = min(pause_s, period_s - pause_s) >= 2 * stage.interval_s
    about = f"{'saves' if saving else 'evaluations'} of {pause_s:.0f} s take {share:.0%} of the time"
    excused = ("input-starved",) * (not stage.view.host)
    return stage, Truth(about, (Expected("pause-overhead", job.gpus, onset_s, shows),), excused=excused)


def saving_every_step(draw: Draw) -> Case:
    stage = Stage(draw, (400, 800), (2, 4, 8))
    rng, job = stage.rng, stage.training()
    onset_s, pause_s, step_s = job.now_s, spread(rng, 12, 75), rng.uniform(0.4, 2)
    while job.now_s < stage.seconds:
        job.do(step_s, job.work)
        job.save(rng, pause_s * rng.uniform(0.85, 1.15))
    # Energy and counters cover the whole interval. A log without them can miss every step, and then shows a hang.
    shows = stage.view.live or stage.counters or stage.interval_s <= step_s + stage.machine.power_window_s
    expected = Expected("pause-overhead", job.gpus, onset_s, shows, None if stage.view.host else "input-starved")
    about = f"a save of {pause_s:.0f} s after every step of {step_s:.1f} s"
    return stage, Truth(about, (expected,), NOT_A_FIX_FOR_WAITING * shows, ("hang", "idle-holder") * (not shows))


KINDS: tuple[Kind, ...] = (
    *(hang, hang, straggler, straggler, idle_holder, idle_holder, slow_leak, slow_leak, running_out, running_out),
    *(too_few_workers, cpu_quota, slow_storage, loading_in_main_thread, slow_stream),
    *(long_pauses, long_pauses, saving_every_step),
)
