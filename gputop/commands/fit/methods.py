"""Choose how `gputop fit` estimates the memory: by a trace, else by the formula, else by a lower bound alone."""

import argparse

from gputop.cli.training_job.open_choices import unknown_size_reason
from gputop.commands.fit.answer import FitAnswer, ModelSummary, NoEstimate, Prices, judge_job, judge_without_estimate
from gputop.commands.fit.predictors import FormulaPredictor, TracePredictor
from gputop.errors import GputopError, usage_error
from gputop.estimate.memory.cache import final_cache_bytes
from gputop.estimate.memory.job import TrainingJob
from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import adapter_parameters, least_memory, weight_quantization
from gputop.estimate.models.model import Model
from gputop.estimate.models.shape import Shape
from gputop.pytorch.trace.client import Tracer
from gputop.pytorch.trace.spread import memory_per_gpu, with_images
from gputop.pytorch.trace.traced import ModelSource, TorchMissingError, Traced, UntraceableError

IMAGE_CHANNELS = 3


def answer_by_best_method(
    args: argparse.Namespace, model: Model, job: TrainingJob, prices: Prices, tracer: Tracer
) -> tuple[ModelSummary, FitAnswer | NoEstimate]:
    """Estimate the job's memory by the best method that works, and judge it on each GPU in `prices`.

    The best is a trace, which runs the model's code in PyTorch without allocating memory. Next is a formula from a
    transformer's dimensions. If neither can be used, the result is a NoEstimate that says why.
    """
    if reason := unknown_size_reason(args, model, job.recipe):
        return _summary_without_shape(model), judge_without_estimate(job, reason, None, prices)
    notes = list(model.notes)
    why_no_trace = "Without --formula, it is traced if torch and transformers are installed."
    if not args.formula:
        try:
            return _answer_by_trace(args, model, job, prices, tracer)
        except (TorchMissingError, UntraceableError) as error:
            if model.function:
                raise GputopError(error.code, f"{model.name} can only be traced. {error}") from None
            why_no_trace = str(error)
            notes.append(f"This is the formula's answer, not a trace. {why_no_trace}")
    if model.function:
        raise usage_error(f"The formula is for transformers, and {model.name} can only be traced.")
    if model.unknown or model.shape is None:
        reason, lower_bound = f"{model.unknown} {why_no_trace}", _lower_bound(args, model, job.recipe)
        return _summary_without_shape(model), judge_without_estimate(job, reason, lower_bound, prices)
    summary = _formula_summary(model.name, model.shape, job.recipe, notes)
    return summary, judge_job(FormulaPredictor(model.shape), model.shape, job, prices)


def _summary_without_shape(model: Model) -> ModelSummary:
    """Describe a model whose memory could not be estimated."""
    return ModelSummary(model.name, model.parameters, reads_tokens=bool(model.shape), notes=list(model.notes))


def _lower_bound(args: argparse.Namespace, model: Model, recipe: Recipe) -> Memory | None:
    """Return the least memory that a model of this size can take, or None if its size is unknown."""
    if not model.parameters:
        return None
    user_chose_precision = args.precision or args.mixed
    lightest = recipe if user_chose_precision else recipe._replace(precision="bf16", mixed=False)
    return least_memory(model.parameters, weight_quantization(model.shape, recipe), lightest)


def _formula_summary(name: str, shape: Shape, recipe: Recipe, notes: list[str]) -> ModelSummary:
    """Describe the model for the output, where its memory was computed from its dimensions and not traced."""
    summary = ModelSummary(name, shape.parameters, reads_tokens=True, notes=notes, shape=shape)
    if recipe.mode == "infer":
        cache_bytes = final_cache_bytes(shape, recipe) / recipe.pipeline
        return summary._replace(trainable_parameters=0, final_cache_bytes=cache_bytes)
    if recipe.optimizer == "none":
        summary = summary._replace(notes=[*notes, "With no optimizer there is no loss: the outputs are summed."])
    trainable = shape.parameters if recipe.mode == "train" else adapter_parameters(shape, recipe)
    return summary._replace(trainable_parameters=trainable)


class _TraceCache:
    """Keeps the traces of a model, which find its memory by running its code, so that no settings are traced twice.

    A trace is always of one GPU and no images. The effect of images and of more GPUs is added by arithmetic.
    """

    def __init__(self, tracer: Tracer, shape: Shape | None) -> None:
        self._tracer, self._shape = tracer, shape
        self._traces: dict[Recipe, Traced] = {}

    def on_one_gpu(self, recipe: Recipe) -> Traced:
        """Return the traced memory of a job with these settings on one GPU, plus the computed memory of its images."""
        traceable = recipe._replace(data=1, tensor=1, pipeline=1, sharding="ddp", images=0, image_size=None)
        if traceable not in self._traces:
            self._traces[traceable] = self._tracer.trace(traceable)
        traced = self._traces[traceable]
        return with_images(traced, self._shape, recipe) if self._shape and recipe.images else traced

    def phases(self, recipe: Recipe) -> list[Memory]:
        """Return the peak memory of each phase of a step, such as forward and backward.

        With several GPUs, return a single item: the overall peak of the fullest GPU.
        """
        traced = self.on_one_gpu(recipe)
        return list(traced.phases.values()) if recipe.gpus == 1 else [memory_per_gpu(traced, self._shape, recipe)]


def _trace_source(args: argparse.Namespace, model: Model, job: TrainingJob) -> ModelSource:
    """Return what the tracer is to build, with the shape of a sample if --input or --image-size gives one."""
    sample, dtype = args.input or (None, None)
    # For an image model, --image-size gives the sample. A multimodal language model is traced on text alone.
    if sample is None and args.image_size and not job.heaviest.images:
        sample = (IMAGE_CHANNELS, args.image_size, args.image_size)
    return ModelSource(model.config, model.shape, model.function, sample, dtype)


def _answer_by_trace(
    args: argparse.Namespace, model: Model, job: TrainingJob, prices: Prices, tracer: Tracer
) -> tuple[ModelSummary, FitAnswer]:
    """Judge the job by a trace, which finds its memory by running the model's code without allocating any.

    Raise TorchMissingError or UntraceableError if it cannot be traced.
    """
    shape = model.shape
    tracer.source = _trace_source(args, model, job)
    traces = _TraceCache(tracer, shape)
    answer = judge_job(TracePredictor(traces.phases, shape), shape, job, prices)
    traced = traces.on_one_gpu(job.recipe)
    # A stand-in is a generic transformer that was built from the dimensions, so their count of parameters is kept.
    parameters = shape.parameters if shape and traced.kind == "stand-in" else traced.parameters
    summary = ModelSummary(
        model.name,
        parameters,
        reads_tokens=traced.reads_tokens,
        notes=[*model.notes, *traced.notes],
        shape=None if model.unknown else shape,
        trainable_parameters=min(traced.trainable_parameters, parameters),
        traced=traced.what,
        final_cache_bytes=_share_of_cache(traced, answer.memory) * traced.kept_cache_bytes,
    )
    return summary, answer


def _share_of_cache(traced: Traced, fullest_gpu: Memory) -> float:
    """Return the share of the traced KV cache that the fullest GPU holds, where several GPUs split the model."""
    return min(fullest_gpu.kv_cache_bytes / traced.memory.kv_cache_bytes, 1) if traced.memory.kv_cache_bytes else 1
