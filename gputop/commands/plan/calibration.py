"""What a snapshot of a short real run tells gputop plan."""

from itertools import product
from pathlib import Path
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.steps import StepTiming, pace_of
from gputop.catalog import Card
from gputop.cli.folding import fold_recording
from gputop.cli.recordings import recording_of
from gputop.cli.setup import CommandContext
from gputop.commands.plan.compute import can_run
from gputop.commands.plan.memory_fit import fits
from gputop.commands.plan.nodes import Layout, Node, usual_node
from gputop.commands.plan.space import SHARDINGS, Pins
from gputop.commands.plan.step import Predictor
from gputop.errors import GputopError
from gputop.estimate.memory.recipe import Recipe
from gputop.samples import ProbeFacts

LEAST_STEPS = 3
SAME_MODEL = 1.25  # heads, adapters and tied weights move the count of parameters by less
FASTEST, SLOWEST = 0.4, 20  # factors on the predicted compute. The first is beyond any card's peak
WAITING_PCT = 10
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "fp8")
HOW = "`gputop run --export FILE -- python train.py` records one."


class Run(NamedTuple):
    path: Path
    card: Card
    facts: ProbeFacts
    pace: StepTiming
    simulated: bool

    @property
    def seq_len(self) -> int | None:
        step = self.pace.step
        return max(round(step.tokens / step.samples), 1) if step.tokens and step.samples else None

    @property
    def gpus(self) -> int:
        return self.facts.world_size or len(self.pace.steps)

    @property
    def is_partial(self) -> bool:
        """Most of its weights were frozen."""
        return 0 < 2 * (self.facts.trainable_parameters or 0) < (self.facts.parameters or 0)


def _error(path: Path, problem: str) -> GputopError:
    return GputopError("no-calibration", f"{path} cannot calibrate a plan: {problem}")


def read_run(setup: CommandContext, path: Path) -> Run:
    """Of several probed jobs, the one that trained for longest."""
    plain = setup._replace(args=type(setup.args)(**vars(setup.args) | {"batch": None, "precision": None}))
    session = fold_recording(plain, recording_of(plain, path))
    probed = [(job, job.steps) for job in (*session.jobs.values(), *session.ended_jobs.values()) if job.steps]
    if not probed:
        raise _error(path, f"it has no job with a probe, so its speed is unknown. {HOW}")
    job, steps = max(probed, key=lambda pair: (pair[1].facts.workload == "train", pair[1].most("timed_s") or 0))
    facts, pace, tracks = steps.facts, pace_of(steps.overall()), session.tracks_of(job)
    cards = {None if track.gpu.health.mig_mode else track.card for track in tracks}
    if facts.workload == "infer":
        raise _error(path, "its job does not train.")
    if facts.device == "cpu" or not tracks:
        raise _error(path, "its job ran on no GPU, so its speed says nothing of a card.")
    if len(cards) > 1 or not (card := cards.pop()):
        raise _error(path, f"it must have run on whole cards of one kind in the catalog, and ran on {tracks[0].label}.")
    if pace is None or pace.step.steps < LEAST_STEPS:
        raise _error(path, f"fewer than {LEAST_STEPS} steps were timed after the warm-up. Let it run for longer.")
    if not (facts.batch_size and (pace.per_s("tokens") or pace.per_s("samples"))):
        raise _error(path, "the probe saw no batch, so it counted neither tokens nor samples.")
    if facts.precision not in (None, *PRECISIONS):
        raise _error(path, f"it ran in {facts.precision}, which is not planned for.")
    return Run(path, card, facts, pace, session.origin.simulated)


def _layout(run: Run, predictor: Predictor, job: Recipe, pins: Pins, nodes: tuple[Node, ...]) -> Layout:
    """The probe sees neither sharding nor checkpointing. The flags say, or else it is the plainest that fits."""
    shape, facts = predictor.shape, run.facts
    own = (node for node in nodes if node.card == run.card and node.most_stages(run.gpus))
    node = next(own, usual_node(run.card, run.gpus))
    recipe = job._replace(
        precision=facts.precision or job.precision,
        batch=facts.batch_size or 1,
        seq_len=run.seq_len or job.seq_len,
        accumulation=facts.accumulation_steps or 1,
        data=run.gpus,
    )
    if not can_run(run.card, recipe.precision):
        raise _error(run.path, f"the catalog has no {recipe.precision} rate for the {run.card.label}.")
    switches = (False, True) if pins.checkpointing is None else (pins.checkpointing,)
    shardings = ("ddp",) if run.gpus == 1 else (pins.sharding,) if pins.sharding else SHARDINGS
    layouts = [
        Layout(recipe._replace(checkpointing=checkpointing, sharding=sharding), (node,), (shape.layers,))
        for checkpointing, sharding in product(switches, shardings)
    ]
    return next((layout for layout in layouts if fits(shape, layout)), layouts[-1])


def calibrate(
    run: Run, predictor: Predictor, job: Recipe, pins: Pins, nodes: tuple[Node, ...]
) -> tuple[Predictor, Layout, list[str]]:
    shape, seen = predictor.shape, run.facts.parameters
    shares = (1, run.gpus, *(2, 2 * run.gpus) * (job.mode == "qlora"))  # sharded, or packed two to a byte
    if seen and not any(1 / SAME_MODEL < seen * share / shape.parameters < SAME_MODEL for share in shares):
        sizes = f"{units.amount(seen)} parameters, and {shape.name} has {units.amount(shape.parameters)}"
        raise _error(run.path, f"its model has {sizes}.")
    if run.is_partial and job.mode == "train":
        raise _error(run.path, "most of its weights were frozen. Give --mode lora or qlora.")
    layout = _layout(run, predictor, job, pins, nodes)
    recipe = layout.recipe
    here = run.pace.per_s("tokens") or (run.pace.per_s("samples") or 0) * recipe.seq_len
    tokens_per_s = here * run.gpus / len(run.pace.steps)  # the other hosts' ranks keep the same pace
    found, predicted = predictor.calibrated(layout, tokens_per_s), predictor.tokens_per_s(layout)
    ran = f"{units.large(round(tokens_per_s))} tokens/s on {run.gpus} × {run.card.label}"
    ratio = f"{tokens_per_s / predicted:.2f}× the prediction"
    if not FASTEST < found.slowness < SLOWEST:
        raise _error(run.path, f"it made {ran}, {ratio}. Check MODEL, --mode and --seq-len.")
    how = f"{recipe.sharding} and " * (run.gpus > 1) + ("checkpointing" if recipe.checkpointing else "no checkpointing")
    notes = [f"Calibrated on {ran}, {ratio}. That run is taken to have used {how}; the flags say otherwise."]
    if run.seq_len is None:
        notes.append(f"The probe counted no tokens, so a sample is taken to have {recipe.seq_len:,}.")
    if (waited_pct := run.pace.step.pct(run.pace.step.data_wait_s) or 0) > WAITING_PCT:
        notes.append(f"That run waited for data {waited_pct:.0f}% of the time, which slows every layout here too.")
    return found, layout, notes
