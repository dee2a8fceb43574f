"""What a job's model and settings imply without the probe: how its memory is split, and its MFU."""

from typing import NamedTuple

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.throughput import peak_tflops_of
from gputop.advisor.training_model import TrainingModel, training_model
from gputop.estimate.memory.recipe import Recipe, Stage
from gputop.estimate.memory.running_job import device_bytes
from gputop.estimate.memory.states import model_states
from gputop.estimate.models.shape import Shape
from gputop.samples.progress import BATCHES, OPTIMIZER_STEPS


class ModelFigures(NamedTuple):
    """Estimates for one GPU of a job that trains a known transformer. Unknown is None."""

    parameters: int
    is_shape_assumed: bool  # no config was found, so the dimensions are typical of the size in the model's name
    weights_bytes: int | None = None
    gradients_bytes: int | None = None
    optimizer_bytes: int | None = None
    other_bytes: int | None = None  # the rest of the measured peak: activations, the allocator's cache and CUDA's own
    # Both hold if every sample has the greatest length that the settings allow, and are lower otherwise.
    max_tokens_per_s: float | None = None  # of all the job's ranks on this host
    max_mfu_pct: float | None = None


def model_figures(session: Session, job: Job) -> ModelFigures | None:
    """Return the estimates for a job, or None if its model is unknown or it is not known to train."""
    is_training = job.settings.value("trains") or job.progress or job.settings.get("accumulation_steps")
    model = training_model(job) if is_training else None
    if model is None:
        return None
    figures = ModelFigures(model.shapes[0].parameters, model.shapes[0].assumed)
    likeliest = _likeliest(model, job.memory_peak_bytes)
    if likeliest is None:
        return figures
    shape, recipe = likeliest
    figures = _with_memory(figures, shape, recipe, job.memory_peak_bytes)
    tokens_per_s = _max_tokens_per_s(job, model, recipe)
    if tokens_per_s is None:
        return figures
    peak_tflops = peak_tflops_of(session.tracks_of(job), job.settings.value("precision"))
    flops_per_s = tokens_per_s * _flops_per_token(shape, model.recipes[0].seq_len, recipe.mode)
    mfu_pct = 100 * flops_per_s / (peak_tflops * 1e12 * len(job.gpus)) if peak_tflops else None
    if mfu_pct and mfu_pct > 100:  # the samples must be much shorter than the limit, so the bound says nothing
        return figures
    return figures._replace(max_tokens_per_s=tokens_per_s, max_mfu_pct=mfu_pct)


def _likeliest(model: TrainingModel, peak_bytes: int) -> tuple[Shape, Recipe] | None:
    """Return the shape and settings that best explain the job's memory, or None if none does.

    For a job on no GPU they are the most usual ones.
    """
    if not peak_bytes:
        return model.shapes[0], model.recipes[0]
    possible = [(candidate.shape, candidate.worst) for candidate in model.candidates(peak_bytes)]
    if not model.max_length:  # then some length explains the memory with any settings, and the most usual come first
        return next(iter(possible), None)
    return min(possible, key=lambda pair: abs(device_bytes(*pair) - peak_bytes), default=None)


def _with_memory(figures: ModelFigures, shape: Shape, recipe: Recipe, peak_bytes: int) -> ModelFigures:
    """Return the figures with the split of the job's measured peak, unless the model alone would exceed that."""
    states = model_states(shape, recipe, Stage(shape.layers))
    weights, gradients, optimizer = map(round, (states.weights_bytes, states.gradients_bytes, states.optimizer_bytes))
    other = peak_bytes - weights - gradients - optimizer
    if other < 0:
        return figures
    return figures._replace(
        weights_bytes=weights, gradients_bytes=gradients, optimizer_bytes=optimizer, other_bytes=other
    )


def _max_tokens_per_s(job: Job, model: TrainingModel, recipe: Recipe) -> float | None:
    """Return the job's tokens a second if every sample is as long as it may be, or None if a factor is unknown."""
    progress, accumulation = job.progress, job.settings.value("accumulation_steps")
    if not (progress and progress.steps_per_s and model.max_length):
        return None
    if progress.counts == BATCHES or accumulation == 1:
        batches_per_step = 1
    elif progress.counts == OPTIMIZER_STEPS and accumulation:
        batches_per_step = accumulation
    else:
        return None
    return progress.steps_per_s * batches_per_step * recipe.batch * recipe.data * model.max_length


def _flops_per_token(shape: Shape, seq_len: int, mode: str) -> float:
    """Return the operations of one token, forward and backward, as MFU counts them: without any recomputation."""
    passes_over_weights = 3 if mode == "train" else 2  # frozen weights get no gradient
    in_matrices = passes_over_weights * 2 * (shape.body_parameters + shape.output_parameters)
    in_attention = 3 * 4 * shape.layers * shape.heads * shape.head_size * seq_len
    return in_matrices + in_attention
