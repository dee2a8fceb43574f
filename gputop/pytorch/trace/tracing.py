"""Chooses which module to build for a source, and how many of its layers to run."""

import importlib.util
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from gputop.estimate.memory.formula import WORKSPACE_BYTES
from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import weight_quantization
from gputop.pytorch.trace import function, layers, standin
from gputop.pytorch.trace.model import TraceableModel, needs_loss
from gputop.pytorch.trace.step import StepTrace, trace_step
from gputop.pytorch.trace.traced import BuiltModel, ModelSource, ReportProgress, Traced, UntraceableError

# The fewest layers to trace in full training. Other modes need one more, as their first layer differs: with adapters
# the backward pass stops partway through it, and in inference no earlier layer's results are still held.
FEWEST_LAYERS = 2
MAX_REASON_LENGTH = 300  # characters: some errors list every model that transformers has
NO_LOSS_NOTE = "With no optimizer there is no loss: the outputs are summed."
NEEDS_TRANSFORMERS = "Tracing this model needs transformers: pip install transformers"


class Tracing:
    """Measures one model's memory on fake tensors for any job settings. `Tracer` runs one in a child process."""

    def __init__(
        self, source: ModelSource, report: ReportProgress = lambda share, text: None, cuda: bool = True
    ) -> None:
        """`report` is told of progress. With `cuda` false, traces follow the CPU's kernels and not CUDA's."""
        self.source, self._report, self._cuda = source, report, cuda
        self._models: dict[str, TraceableModel] = {}

    def build(self) -> BuiltModel:
        """Build the model's class in transformers without running it, and return its full config and parameter count.

        That is quicker than a trace, and works for more models.
        """
        if not self._has_transformers_class():
            raise UntraceableError(NEEDS_TRANSFORMERS)
        self._report(None, "Building the model with transformers")
        try:
            from gputop.pytorch.trace import pretrained

            return pretrained.describe_model(self.source)
        except (Exception, SystemExit) as error:
            raise UntraceableError(self._explain(error)) from None

    def _has_transformers_class(self) -> bool:
        """Say whether the model has a config with a model type, and transformers is installed to build it."""
        config = self.source.config
        return bool(config and "model_type" in config and importlib.util.find_spec("transformers"))

    def trace(self, recipe: Recipe, whole: bool = False) -> Traced:
        """Return the memory of one step with the job's settings, run on fake tensors, or raise UntraceableError.

        Each way to build the model is tried in turn, and the failures before the one that works become notes. With
        `whole`, every layer is run, instead of extrapolating from a few.
        """
        failures: list[str] = []
        for key, build in self._builders(recipe):
            try:
                if key not in self._models:
                    self._models[key] = build()
                traced = self._trace_model(self._models[key], recipe, whole)
            except (Exception, SystemExit) as error:
                failures.append(self._explain(error))
            else:
                notes = [f"Its own class was not traced. {failure}" for failure in failures]
                return traced._replace(notes=(*notes, *traced.notes))
        raise UntraceableError(failures[0] if failures else NEEDS_TRANSFORMERS)

    def _builders(self, recipe: Recipe) -> Iterator[tuple[str, Callable[[], TraceableModel]]]:
        """Yield the ways to build the model, best first, each as a cache key and a function.

        A user's function is the only way if there is one. Otherwise the class in transformers comes first, and then a
        generic transformer with the same dimensions.
        """
        source = self.source
        if source.function:
            self._report(None, f"Calling {source.function}")
            yield "function", partial(function.build_model, source)
            return
        if self._has_transformers_class():
            self._report(None, "Building the model with transformers")
            yield recipe.attention, partial(_build_transformers_class, source, recipe.attention)
        if source.shape:
            yield "stand-in", partial(standin.build_model, source.shape)

    def _explain(self, error: BaseException) -> str:
        """Return a one-line explanation of an error, with its line in the user's file if it came from there."""
        if isinstance(error, UntraceableError):
            return str(error)
        path = Path((self.source.function or "").rpartition(":")[0])
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename) == path.resolve()]
        location = f" at line {lines[-1]} of {path.name}" if lines else ""
        if isinstance(error, DataDependentOutputException | DynamicOutputShapeException):
            return f"The model reads a tensor's values{location}, and a trace has only shapes."
        message = str(error).strip().partition("\n")[0][:MAX_REASON_LENGTH]
        return f"The model raised {type(error).__name__}{location}: {message}"

    def _trace_step(self, model: TraceableModel, recipe: Recipe, share_done: float, description: str) -> StepTrace:
        """Report progress, then trace one step of the model as it is now."""
        self._report(share_done, f"Tracing {description} at batch {recipe.batch}")
        return trace_step(model, recipe, weight_quantization(self.source.shape, recipe), self._cuda)

    def _trace_model(self, model: TraceableModel, recipe: Recipe, whole: bool) -> Traced:
        """Trace one model, from a few of its layers if possible. In generation, add the peak at the last token."""
        stack = next(iter(layers.find_stacks(model.module)), None)
        parameters = sum(parameter.numel() for parameter in model.module.parameters())
        traced = Traced(
            phases={},
            parameters=parameters,
            trainable_parameters=0,
            flops=0,
            what=model.name,
            kind=model.kind,
            notes=model.notes,
            reads_tokens=model.reads_tokens,
            layers=len(stack.layers) if stack else 1,
        )
        result = None if whole or not stack else self._trace_few_layers(model, stack, recipe, traced)
        if result is None:
            step = self._trace_step(model, recipe, 0.5, model.name)
            result = _with_step_totals(traced, step)._replace(phases=step.peaks())
        if model.generates and recipe.mode == "infer" and recipe.new_tokens:
            result.phases["decode"] = _memory_at_last_token(result)
        if recipe.mode != "infer" and not needs_loss(recipe):
            result = result._replace(notes=(*result.notes, NO_LOSS_NOTE))
        return result

    def _trace_few_layers(
        self, model: TraceableModel, stack: layers.Stack, recipe: Recipe, traced: Traced
    ) -> Traced | None:
        """Trace the model with two small numbers of layers, and return `traced` with the results extrapolated to all.

        `stack` is the model's list of repeated layers. Return None if they do not repeat regularly enough for that.
        """
        fewest = FEWEST_LAYERS if recipe.mode == "train" else FEWEST_LAYERS + 1
        depths = layers.choose_depths(stack, model.layer_kinds, fewest)
        if depths is None:
            return None
        steps = []
        for index, depth in enumerate(depths):
            with layers.shortened(stack, depth):
                try:
                    steps.append(self._trace_step(model, recipe, index / 2, f"{depth} layers of {model.name}"))
                except Exception:  # the model may need all its layers; any other fault recurs in the full trace
                    return None
        short, long = steps
        short_depth, long_depth = depths
        period = long_depth - short_depth  # the number of layers after which their pattern repeats
        periods = (len(stack.layers) - long_depth) // period  # the repeats that the longer trace still lacks
        # The extrapolation ignores the last layer in which the two traces match. In a forward pass it ignores up to
        # two: the operators before the first layer may resemble the end of a layer, and so hide where that one begins.
        left_out = dict.fromkeys(("prefill", "forward"), min(short_depth - period, 2))
        peaks = {
            name: layers.extrapolate_peak(short.moments[name], moments, period, periods, left_out.get(name, 1))
            for name, moments in long.moments.items()
        }
        if None in peaks.values():
            return None
        full_depth = long._replace(  # each total is long + periods * (long - short)
            trainable_parameters=long.trainable_parameters * (periods + 1) - short.trainable_parameters * periods,
            flops=long.flops * (periods + 1) - short.flops * periods,
            kept_cache_bytes=long.kept_cache_bytes * (periods + 1) - short.kept_cache_bytes * periods,
        )
        return _with_step_totals(traced, full_depth)._replace(
            phases={name: peak for name, peak in peaks.items() if peak},
            what=f"{model.name}, {long_depth} of {len(stack.layers)} layers",
        )


def _build_transformers_class(source: ModelSource, attention: str) -> TraceableModel:
    """Build a config's class in transformers. The import is late because that is optional and slow to load."""
    from gputop.pytorch.trace import pretrained

    return pretrained.build_model(source, attention)


def _with_step_totals(traced: Traced, step: StepTrace) -> Traced:
    """Return `traced` with a step's totals and notes added."""
    return traced._replace(
        trainable_parameters=step.trainable_parameters,
        flops=step.flops,
        notes=(*traced.notes, *step.notes),
        kept_cache_bytes=step.kept_cache_bytes,
    )


def _memory_at_last_token(traced: Traced) -> Memory:
    """Return the memory at the last generated token, when the KV cache is full.

    Appending to the cache copies one layer's keys, which are half of that layer's cache. That copy and cuBLAS's
    workspace are the only activations.
    """
    weights_bytes, cache_bytes = traced.phases["prefill"].weights_bytes, traced.kept_cache_bytes
    working_bytes = cache_bytes / traced.layers / 2 + WORKSPACE_BYTES
    return Memory(weights_bytes, activations_bytes=working_bytes, kv_cache_bytes=cache_bytes)
