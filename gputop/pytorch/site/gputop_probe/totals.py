"""The totals of each model that a process has gone through, and when its steps have moved on to another model."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from .batches import Batch
from .flops import FlopEstimator

WARM_UP_STEPS = 2  # the first has no beginning; in the second, optimizer state is new and graphs are compiled again
RECENT_STEPS = 32  # steps or batches from which the usual one is taken
EARLIER_MODELS_KEPT = 16


class Loader(NamedTuple):
    """A data loader's settings, and the `id` of its current iterator."""

    iterator: int
    batch_size: int | None
    workers: int
    pin_memory: bool
    persistent_workers: bool


class Totals:
    """The step counts and summed times of one model, or of several that train together, as the halves of a GAN do."""

    def __init__(self, number: int = 1) -> None:
        self.number = number  # its position among the models that the process has run, from 1
        self.count = self.timed_steps = 0  # all steps, and those after the warm-up
        self.sums: dict[str, float] = defaultdict(int)
        self.batches: deque[Batch] = deque(maxlen=RECENT_STEPS)
        self.accumulations: deque[int] = deque(maxlen=RECENT_STEPS)
        self.loader: Loader | None = None
        self.flops = FlopEstimator()
        self.facts: dict[str, Any] = {}  # on its weights and precision
        self.steps_by_module: Counter[Hashable] = Counter()  # the number of steps in which each ran, without step 1
        self.was_returned_to = False  # the job has come back to it from another model

    @property
    def is_established(self) -> bool:
        """Say whether some module has run in enough steps that a step with another module means a new model.

        A job that makes new modules at each step never gets there, and so counts as one model.
        """
        return max(self.steps_by_module.values(), default=0) >= WARM_UP_STEPS

    def count_step_for_modules(self, modules: Collection[Hashable], optimizer: Hashable) -> None:
        """Count one step for each of the modules that it called, and forget the rarest modules when there are too many.

        The optimizer is listed as if it were a module, so that the model is still recognized if its calls are later
        hidden, as by compiling.
        """
        if self.count:  # skip step 1, which includes the calls made before the loop began
            self.steps_by_module.update(modules)
        if optimizer:
            self.steps_by_module.setdefault(optimizer, 0)
        if len(self.steps_by_module) > 2 * RECENT_STEPS + len(modules):
            self.steps_by_module = Counter(dict(self.steps_by_module.most_common(RECENT_STEPS + len(modules))))

    def include(self, other: Totals) -> None:
        """Add the totals of another model, which has turned out to be trained together with this one."""
        self.number = min(self.number, other.number)
        self.count += other.count
        self.timed_steps += other.timed_steps
        for name, value in other.sums.items():
            self.sums[name] += value
        self.flops.include(other.flops)
        self.steps_by_module.update(other.steps_by_module)


class ModelSequence:
    """The models of a process in the order in which it took steps with them."""

    def __init__(self) -> None:
        self.latest = Totals()
        self.earlier: list[Totals] = []

    def switch_if_new(self, modules: Sequence[Hashable]) -> bool:
        """Start new totals if a step is the first of another model, and return whether it is.

        `modules` are those that the step trains or infers with, in the order of their calls. Only the last one decides:
        those before it may be leftovers of the old model, whereas a GAN's generator is followed by its discriminator.
        If the job turns out to alternate between models, their totals are merged into one.
        """
        latest = self.latest
        if not modules or not latest.count:
            return False
        # The earlier models that this step goes back to.
        revisited = [totals for totals in self.earlier if any(module in totals.steps_by_module for module in modules)]
        is_new_module = modules[-1] not in latest.steps_by_module
        alternates = revisited and latest.was_returned_to  # the job goes back to an earlier model twice in a row
        if is_new_module and latest.is_established and not alternates:
            self.earlier = [*self.earlier, latest][-EARLIER_MODELS_KEPT:]
            self.latest = Totals(latest.number + 1)
            self.latest.steps_by_module[modules[-1]] = 0
            self.latest.was_returned_to = any(modules[-1] in totals.steps_by_module for totals in revisited)
            return True
        # The job is just continuing the model that it came back to.
        stays_separate = latest.was_returned_to and not is_new_module
        if revisited and not stays_separate:
            self._merge_from(revisited)
        return False

    def _merge_from(self, revisited: list[Totals]) -> None:
        """Merge into the latest totals the first earlier model that is related to them, and all models after that one.

        A model is related if it is among `revisited`, whose modules the job has called again, or if it shares a module
        with the latest.
        """
        latest = self.latest
        related = (
            totals
            for totals in self.earlier
            if totals in revisited or totals.steps_by_module.keys() & latest.steps_by_module
        )
        first = self.earlier.index(next(related))
        for totals in self.earlier[first:]:
            latest.include(totals)
        del self.earlier[first:]
        latest.was_returned_to = False
