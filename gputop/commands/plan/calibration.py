"""Calibrate the speed model on a snapshot of a short real run."""

import argparse
from itertools import product
from pathlib import Path
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.steps import StepTiming, timing_of
from gputop.catalog import Card
from gputop.cli.context import CommandContext
from gputop.cli.from_recording import recording_of
from gputop.cli.read_recording import fold_recording
from gputop.commands.plan.layout import Layout, usual_node
from gputop.commands.plan.memory_fit import fits
from gputop.commands.plan.search_space import SHARDINGS, SearchSpace
from gputop.commands.plan.step_time import SpeedModel
from gputop.errors import GputopError
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape
from gputop.estimate.training.compute_time import can_run
from gputop.samples import ProbeFacts

LEAST_STEPS = 3  # timed after the warm-up
SIZE_TOLERANCE = 1.25  # heads, adapters and tied weights change the count of parameters by a smaller factor
LEAST_COMPUTE_FACTOR = 0.4  # a run that takes less than this share of the predicted time is beyond any card's peak
MOST_COMPUTE_FACTOR = 20  # one that takes this many times longer is another job
NOTABLE_DATA_WAIT_PCT = 10
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "fp8")


class CalibrationRun(NamedTuple):
    """A real training job, timed by gputop's probe inside its process, as read from a saved recording."""

    path: Path
    card: Card
    facts: ProbeFacts
    timing: StepTiming
    simulated: bool

    @property
    def seq_len(self) -> int | None:
        """Return the mean number of tokens in a sample, or None unless both tokens and samples were counted."""
        step = self.timing.step
        return max(round(step.tokens / step.samples), 1) if step.tokens and step.samples else None

    @property
    def gpus(self) -> int:
        """Return the job's GPUs on all hosts: its world size, or else the ranks that were timed."""
        return self.facts.world_size or len(self.timing.steps)

    @property
    def is_mostly_frozen(self) -> bool:
        """Say whether fewer than half of the parameters were trained, as with LoRA."""
        return 0 < 2 * (self.facts.trainable_parameters or 0) < (self.facts.parameters or 0)

    def tokens_per_s(self, seq_len: int) -> float:
        """Return the speed of the whole job. If only samples were counted, each is taken to have `seq_len` tokens."""
        on_this_host = self.timing.per_s("tokens") or (self.timing.per_s("samples") or 0) * seq_len
        return on_this_host * self.gpus / len(self.timing.steps)  # the ranks on other hosts keep the same pace


def _error(path: Path, problem: str) -> GputopError:
    return GputopError("no-calibration", f"{path} cannot calibrate a plan: {problem}")


def read_calibration_run(context: CommandContext, path: Path) -> CalibrationRun:
    """Read the recording at `path`, and return the job in it whose training steps were timed for longest.

    Steps are timed by gputop's probe, which runs inside the job. Raise GputopError if no job can calibrate a plan.
    """
    # --batch and --precision describe the planned job here, and must not be applied to the recorded one.
    context = context._replace(args=argparse.Namespace(**vars(context.args) | {"batch": None, "precision": None}))
    session = fold_recording(context, recording_of(context, path))
    timed_jobs = [(job, job.steps) for job in (*session.jobs.values(), *session.ended_jobs.values()) if job.steps]
    if not timed_jobs:
        hint = "`gputop run --export FILE -- python train.py` records one."
        raise _error(path, f"it has no job with a probe, so its speed is unknown. {hint}")
    # Prefer a job that trains, and among those the one that was timed for longest.
    preferences = [(steps.facts.workload == "train", steps.most("timed_s") or 0) for _, steps in timed_jobs]
    job, steps = timed_jobs[preferences.index(max(preferences))]
    gpu_histories = session.tracks_of(job)
    if steps.facts.workload == "infer":
        raise _error(path, "its job does not train.")
    if steps.facts.device == "cpu" or not gpu_histories:
        raise _error(path, "its job ran on no GPU, so its speed says nothing about a card.")
    card = gpu_histories[0].card
    if card is None or any(history.card != card or history.gpu.health.mig_mode for history in gpu_histories):
        ran_on = gpu_histories[0].label
        raise _error(path, f"it must have run on whole cards of one kind in the catalog, and ran on {ran_on}.")
    timing = _usable_timing(path, steps.facts, timing_of(steps.overall()))
    return CalibrationRun(path, card, steps.facts, timing, session.origin.simulated)


def _usable_timing(path: Path, facts: ProbeFacts, timing: StepTiming | None) -> StepTiming:
    """Return a recorded job's step timing. Raise GputopError unless it gives a speed in a supported precision.

    `facts` is what gputop's probe, which runs inside the job, reported about it.
    """
    if timing is None or timing.step.steps < LEAST_STEPS:
        raise _error(path, f"fewer than {LEAST_STEPS} steps were timed after the warm-up. Let it run for longer.")
    if not (facts.batch_size and (timing.per_s("tokens") or timing.per_s("samples"))):
        raise _error(path, "the probe saw no batch, so it counted neither tokens nor samples.")
    if facts.precision is not None and facts.precision not in PRECISIONS:
        raise _error(path, f"it ran in {facts.precision}, which `gputop plan` does not cover.")
    return timing


def _refuse_other_job(run: CalibrationRun, shape: Shape, mode: str) -> None:
    """Raise GputopError if the run was of a model of another size, or was not full training when the plan is."""
    # The run's parameters were counted inside one process. That sees only one GPU's shard of a sharded model, and
    # counts two packed 4-bit weights as one. So the count may be too low by any of these factors.
    undercounts = (1, run.gpus, 2, 2 * run.gpus) if mode == "qlora" else (1, run.gpus)
    if counted := run.facts.parameters:
        size_ratios = (counted * factor / shape.parameters for factor in undercounts)
        if not any(1 / SIZE_TOLERANCE < ratio < SIZE_TOLERANCE for ratio in size_ratios):
            sizes = f"{units.amount(counted)} parameters, and {shape.name} has {units.amount(shape.parameters)}"
            raise _error(run.path, f"its model has {sizes}.")
    if run.is_mostly_frozen and mode == "train":
        raise _error(run.path, "most of its weights were frozen. Give --mode lora or qlora.")


def _recipe_of_run(run: CalibrationRun, job: Recipe) -> Recipe:
    """Return the planned job's settings with the precision, batch and number of GPUs of the recorded run."""
    recipe = job._replace(
        precision=run.facts.precision or job.precision,
        batch=run.facts.batch_size or 1,
        seq_len=run.seq_len or job.seq_len,
        accumulation=run.facts.accumulation_steps or 1,
        data=run.gpus,
    )
    if not can_run(run.card, recipe.precision):
        raise _error(run.path, f"the catalog has no {recipe.precision} rate for the {run.card.label}.")
    return recipe


def _layout_of_run(run: CalibrationRun, shape: Shape, space: SearchSpace) -> Layout:
    """Return the machines and settings that the recorded run most likely had.

    A recording shows neither sharding nor checkpointing. The flags give them, or else the simplest that fit in memory
    are assumed. If none fit, those that take the least memory are.
    """
    matching_nodes = (node for node in space.nodes if node.card == run.card and node.most_stages(run.gpus))
    node, recipe = next(matching_nodes, usual_node(run.card, run.gpus)), _recipe_of_run(run, space.job)
    shardings: tuple[str, ...] = ("ddp",)
    if run.gpus > 1:
        shardings = (space.fixed.sharding,) if space.fixed.sharding else SHARDINGS
    layouts = [
        Layout(recipe._replace(checkpointing=checkpointing, sharding=sharding), (node,), (shape.layers,))
        for checkpointing, sharding in product(space.fixed.checkpointing_choices, shardings)
    ]
    return next((layout for layout in layouts if fits(shape, layout)), layouts[-1])


def calibrate(run: CalibrationRun, speed_model: SpeedModel, space: SearchSpace) -> tuple[SpeedModel, Layout, list[str]]:
    """Return the speed model scaled to the real run, that run's layout, and notes for the user.

    Raise GputopError if the run is not of the planned job, or if its speed is implausibly far from the prediction.
    """
    _refuse_other_job(run, speed_model.shape, space.job.mode)
    layout = _layout_of_run(run, speed_model.shape, space)
    tokens_per_s = run.tokens_per_s(layout.recipe.seq_len)
    calibrated = speed_model.calibrated(layout, tokens_per_s)
    speed = f"{units.large(round(tokens_per_s))} tokens/s on {run.gpus} × {run.card.label}"
    comparison = f"{speed}, {tokens_per_s / speed_model.tokens_per_s(layout):.2f}× the prediction"
    if not LEAST_COMPUTE_FACTOR < calibrated.compute_factor < MOST_COMPUTE_FACTOR:
        raise _error(run.path, f"it ran at {comparison}. Check MODEL, --mode and --seq-len.")
    return calibrated, layout, _calibration_notes(run, layout.recipe, comparison)


def _calibration_notes(run: CalibrationRun, recipe: Recipe, comparison: str) -> list[str]:
    """Tell the user how fast the run was, what was assumed about it, and whether it waited for data."""
    assumed = "checkpointing" if recipe.checkpointing else "no checkpointing"
    if run.gpus > 1:
        assumed = f"{recipe.sharding} and {assumed}"
    notes = [f"Calibrated on {comparison}. That run is assumed to have used {assumed}; if not, give its flags."]
    if run.seq_len is None:
        notes.append(f"The probe counted no tokens, so a sample is taken to have {recipe.seq_len:,}.")
    data_wait_pct = run.timing.step.pct(run.timing.step.data_wait_s) or 0
    if data_wait_pct > NOTABLE_DATA_WAIT_PCT:
        notes.append(f"That run waited for data {data_wait_pct:.0f}% of the time, which slows every layout here too.")
    return notes
