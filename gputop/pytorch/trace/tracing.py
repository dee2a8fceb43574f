"""From a source to its trace: which module stands for it, and how many of its layers are run."""

import importlib.util
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from gputop.estimate.memory.formula import WORKSPACE_BYTES
from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import quantization
from gputop.pytorch.trace import function, layers, standin
from gputop.pytorch.trace.step import Step, step
from gputop.pytorch.trace.subject import Subject, needs_loss
from gputop.pytorch.trace.traced import Built, Report, Source, Traced, UntraceableError

# In full training. Other modes take one more, as their first layer differs: with adapters the backward pass stops part
# of the way through it, and in inference no earlier layer's results are still held.
FEWEST_LAYERS = 2
MAX_REASON = 300  # characters: some errors list every model that transformers has
NEEDS_TRANSFORMERS = "Tracing this model needs transformers: pip install transformers"


class Tracing:
    """It keeps the modules that it has built. `Tracer` runs one in a process of its own."""

    def __init__(self, source: Source, report: Report = lambda share, words: None, cuda: bool = True) -> None:
        self.source, self._report, self._cuda = source, report, cuda
        self._built: dict[str, Subject] = {}

    def build(self) -> Built:
        """Build the config's own class, which is quicker than a trace and works for more models."""
        if not self._has_own_class():
            raise UntraceableError(NEEDS_TRANSFORMERS)
        self._report(None, "Building the model with transformers")
        try:
            from gputop.pytorch.trace import pretrained

            return pretrained.built(self.source)
        except (Exception, SystemExit) as error:
            raise UntraceableError(self._reason(error)) from None

    def _has_own_class(self) -> bool:
        config = self.source.config
        return bool(config and "model_type" in config and importlib.util.find_spec("transformers"))

    def trace(self, recipe: Recipe, whole: bool = False) -> Traced:
        """With `whole`, every layer is run."""
        failures: list[str] = []
        for key, build in self._builders(recipe):
            try:
                if key not in self._built:
                    self._built[key] = build()
                traced = self._trace(self._built[key], recipe, whole)
            except (Exception, SystemExit) as error:
                failures.append(self._reason(error))
            else:
                notes = [f"Its own class was not traced. {failure}" for failure in failures]
                return traced._replace(notes=(*notes, *traced.notes))
        raise UntraceableError(failures[0] if failures else NEEDS_TRANSFORMERS)

    def _builders(self, recipe: Recipe) -> Iterator[tuple[str, Callable[[], Subject]]]:
        source = self.source
        if source.function:
            self._report(None, f"Calling {source.function}")
            yield "function", partial(function.subject, source)
            return
        if self._has_own_class():
            self._report(None, "Building the model with transformers")
            yield recipe.attention, partial(_own_class, source, recipe.attention)
        if source.shape:
            yield "stand-in", partial(standin.subject, source.shape)

    def _reason(self, error: BaseException) -> str:
        if isinstance(error, UntraceableError):
            return str(error)
        path = Path((self.source.function or "").rpartition(":")[0])
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename) == path.resolve()]
        where = f" at line {lines[-1]} of {path.name}" if lines else ""
        if isinstance(error, DataDependentOutputException | DynamicOutputShapeException):
            return f"The model reads a tensor's values{where}, and a trace has only shapes."
        message = str(error).strip().partition("\n")[0][:MAX_REASON]
        return f"The model raised {type(error).__name__}{where}: {message}"

    def _step(self, subject: Subject, recipe: Recipe, share: float, what: str) -> Step:
        self._report(share, f"Tracing {what} at batch {recipe.batch}")
        return step(subject, recipe, quantization(self.source.shape, recipe), self._cuda)

    def _trace(self, subject: Subject, recipe: Recipe, whole: bool) -> Traced:
        stack = next(iter(layers.stacks(subject.module)), None)
        parameters = sum(parameter.numel() for parameter in subject.module.parameters())
        traced = Traced({}, parameters, 0, 0, subject.name, subject.kind, subject.notes, subject.reads_tokens)
        traced = traced._replace(layers=len(stack.layers) if stack else 1)
        found = None if whole or not stack else self._extrapolated(subject, stack, recipe, traced)
        if found is None:
            run = self._step(subject, recipe, 0.5, subject.name)
            phases = {name: max((each.memory for each in moments), key=sum) for name, moments in run.moments.items()}
            found = _with(traced, run)._replace(phases=phases)
        if subject.generates and recipe.mode == "infer" and recipe.new_tokens:
            found.phases["decode"] = _last_token(found)
        if recipe.mode != "infer" and not needs_loss(recipe):
            found = found._replace(notes=(*found.notes, "With no optimizer there is no loss: the outputs are summed."))
        return found

    def _extrapolated(self, subject: Subject, stack: layers.Stack, recipe: Recipe, traced: Traced) -> Traced | None:
        depths = layers.depths(stack, subject.layer_kinds, FEWEST_LAYERS + (recipe.mode != "train"))
        if depths is None:
            return None
        runs = []
        for index, depth in enumerate(depths):
            with layers.shortened(stack, depth):
                try:
                    runs.append(self._step(subject, recipe, index / 2, f"{depth} layers of {subject.name}"))
                except Exception:  # it may count on having them all; any other fault shows again in the whole
                    return None
        short, long = runs
        period = depths[1] - depths[0]
        periods = (len(stack.layers) - depths[1]) // period
        # The operators before the first layer may resemble the end of a layer, and so hide where that one begins.
        left_out = dict.fromkeys(("prefill", "forward"), min(depths[0] - period, 2))
        peaks = {
            name: layers.extended(short.moments[name], moments, period, periods, left_out.get(name, 1))
            for name, moments in long.moments.items()
        }
        if None in peaks.values():
            return None
        grown = long._replace(
            trainable_parameters=long.trainable_parameters * (periods + 1) - short.trainable_parameters * periods,
            flops=long.flops * (periods + 1) - short.flops * periods,
            kept_cache_bytes=long.kept_cache_bytes * (periods + 1) - short.kept_cache_bytes * periods,
        )
        return _with(traced, grown)._replace(
            phases={name: peak for name, peak in peaks.items() if peak},
            what=f"{subject.name}, {depths[1]} of {len(stack.layers)} layers",
        )


def _own_class(source: Source, attention: str) -> Subject:
    from gputop.pytorch.trace import pretrained

    return pretrained.subject(source, attention)


def _with(traced: Traced, run: Step) -> Traced:
    return traced._replace(
        trainable_parameters=run.trainable_parameters,
        flops=run.flops,
        notes=(*traced.notes, *run.notes),
        kept_cache_bytes=run.kept_cache_bytes,
    )


def _last_token(traced: Traced) -> Memory:
    """Return the memory with a full cache. One layer's keys exist twice as they grow, beside cuBLAS's workspace."""
    weights_bytes, cache_bytes = traced.phases["prefill"].weights_bytes, traced.kept_cache_bytes
    working_bytes = cache_bytes / traced.layers / 2 + WORKSPACE_BYTES
    return Memory(weights_bytes, activations_bytes=working_bytes, kv_cache_bytes=cache_bytes)
