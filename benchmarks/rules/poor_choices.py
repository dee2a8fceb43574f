"""Sessions that run smoothly, with a precision, a batch, a card or a power limit that could be better."""

from benchmarks.rules import machines
from benchmarks.rules.activity import Load
from benchmarks.rules.stage import Case, Draw, Expected, Kind, Stage, Truth

FEW_GPUS = (1, 1, 1, 2, 4)


def _throughout(stage: Stage, rule: str, shows: bool, about: str, *misleading: str) -> Case:
    """Run the stage's one job to the end, and expect advice from `rule` from the start."""
    (job,) = stage.jobs
    job.run(stage.rng, stage.seconds)
    return stage, Truth(about, (Expected(rule, job.gpus, 0, shows),), misleading)


def _underused(stage: Stage, util: float, sm_share: float) -> Load:
    """Draw the load of small kernels that are launched as fast as one thread can."""
    between, sm = stage.rng.uniform, util * sm_share
    power, tensor, dram = sm / 100 * between(0.5, 0.8), sm * between(0.15, 0.35), sm * between(0.2, 0.4)
    return Load(util, power, sm, tensor, sm * 0.08, dram, main_cpu=100, worker_cpu=between(2, 15))


def _saturated(stage: Stage) -> Load:
    between = stage.rng.uniform
    return stage.good_work()._replace(util=min(between(98, 102), 100), power=between(0.97, 1.15), sm=between(85, 95))


def fp32(draw: Draw) -> Case:
    stage = Stage(draw, gpus=FEW_GPUS)
    ways, between = ("on the command line", "to gputop", "nowhere"), stage.rng.uniform
    (stated,) = stage.rng.choices(ways, (1, 1, 4) if stage.counters else (3, 2, 1))  # most cases can then be scored
    work = stage.good_work()._replace(util=min(between(96, 102), 100), tensor=between(0, 0.4), fp32=between(35, 70))
    options = stage.rng.choice(("--precision fp32", "--dtype float32")) if stated == "on the command line" else ""
    stage.training(work, between(0.3, 0.9), options=options)
    if stated == "to gputop":
        stage.origin = stage.origin._replace(precision="fp32")
    known = stage.counters or stated == "to gputop" or (bool(options) and stage.view.host)
    return _throughout(stage, "precision", known and stage.view.named, f"fp32 training, stated {stated}")


def small_batch(draw: Draw) -> Case:
    """Return a session with a small batch. Without the host's figures, it looks like short waits for a loader."""
    stage = Stage(draw, gpus=FEW_GPUS, needs="host" if draw.rng.random() < 0.6 else None)
    util, memory = stage.rng.uniform(22, 68), stage.rng.uniform(0.06, 0.3)
    stage.training(_underused(stage, util, stage.rng.uniform(0.3, 0.6)), memory).dip_share = 0
    about = f"an even {util:.0f}% in {memory:.0%} of the memory, with a busy main thread"
    return _throughout(stage, "batch-size", stage.view.host, about, "gpu-upgrade", "power-cap")


def oversized_card(draw: Draw) -> Case:
    stage = Stage(draw, gpus=(1,), cards=machines.FLAGSHIPS)
    between, tiny_kernels = stage.rng.uniform, stage.rng.random() < 0.3
    util, sm_share = (between(85, 99), between(0.12, 0.25)) if tiny_kernels else (between(18, 55), between(0.25, 0.55))
    memory_mib = between(2500, 14000)
    stage.training(_underused(stage, util, sm_share), memory_mib / stage.machine.model.total_mib).dip_share = 0
    shows = stage.view.named and (stage.counters or not tiny_kernels)
    about = f"{util:.0f}% utilization, {util * sm_share:.0f}% of the SMs and {memory_mib / 1024:.0f} GiB, rented"
    return _throughout(stage, "gpu-downgrade", shows, about, "power-cap", *("gpu-upgrade",) * shows)


def outclassed_card(draw: Draw) -> Case:
    stage = Stage(draw, gpus=FEW_GPUS, cards=machines.OUTCLASSED)
    stage.training(_saturated(stage), stage.rng.uniform(0.7, 0.95)).dip_share = 0
    about = "a rented card, saturated, where far faster ones are for rent"
    return _throughout(stage, "gpu-upgrade", stage.view.named, about, "gpu-downgrade", "batch-size", "power-cap")


def own_card_flat_out(draw: Draw) -> Case:
    geforce = not draw.counters and draw.rng.random() < 0.7
    cards = machines.GEFORCE if geforce else [c for c in machines.WITH_ECC if c not in ("t4", "l4")]  # no lower limit
    stage = Stage(draw, gpus=FEW_GPUS, cards=cards)
    stage.config = stage.config._replace(billing=None if geforce else "owned")
    stage.training(_saturated(stage))
    return _throughout(stage, "power-cap", stage.view.named, "an owned card at its default limit", "gpu-downgrade")


KINDS: tuple[Kind, ...] = (fp32, *(fp32, small_batch, oversized_card, outclassed_card, own_card_flat_out) * 2)
