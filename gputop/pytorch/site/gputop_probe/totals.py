"""The totals of each model that a process has gone through, and when its steps have moved on to another model."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from .batches import Batch
from .flops import FlopEstimator

WARM_UP_STEPS = 2  # the first has no beginning; in the second, optimizer state is new and graphs are compiled again
RECENT = 32  # steps or batches from which the usual one is taken
EARLIER_MODELS_KEPT = 16


class Loader(NamedTuple):
    """A data loader's settings, and the `id` of its current iterator."""

    iterator: int
    batch_size: int | None
    workers: int
    pin_memory: bool
    persistent_workers: bool


class Totals:
    """The steps of one model, or of several that work together, as the two halves of a GAN do."""

    def __init__(self, number: int = 1) -> None:
        self.number = number  # among the process's models, from 1
        self.count = self.timed = 0  # all steps, and those after the warm-up
        self.sums: dict[str, float] = defaultdict(int)
        self.batches: deque[Batch] = deque(maxlen=RECENT)
        self.accumulations: deque[int] = deque(maxlen=RECENT)
        self.loader: Loader | None = None
        self.flops = FlopEstimator()
        self.facts: dict[str, Any] = {}  # on its weights and precision
        self.members: Counter[Hashable] = Counter()  # the steps in which each module ran, without the first step
        self.is_resumed = False  # the job has come back to it from another model

    @property
    def is_established(self) -> bool:
        """Say whether some module has run in enough steps for a change of modules to mean a new model.

        A job that makes new modules at each step never gets there, and so counts as one model.
        """
        return max(self.members.values(), default=0) >= WARM_UP_STEPS

    def add_members(self, members: Collection[Hashable], optimizer: Hashable) -> None:
        """Count a step for each of its modules, and forget the rarest when there are too many.

        The optimizer is listed too, so that the model is still recognized if its calls are later hidden, as by
        compiling.
        """
        if self.count:  # the first step also has whatever ran before it
            self.members.update(members)
        if optimizer:
            self.members.setdefault(optimizer, 0)
        if len(self.members) > 2 * RECENT + len(members):
            self.members = Counter(dict(self.members.most_common(RECENT + len(members))))

    def include(self, other: Totals) -> None:
        """Add the totals of another model, which has turned out to be part of this one."""
        self.number = min(self.number, other.number)
        self.count += other.count
        self.timed += other.timed
        for name, value in other.sums.items():
            self.sums[name] += value
        self.flops.include(other.flops)
        self.members.update(other.members)


class ModelSequence:
    """The models of a process in the order in which it took steps with them."""

    def __init__(self) -> None:
        self.latest = Totals()
        self.earlier: list[Totals] = []

    def follow(self, modules: Sequence[Hashable]) -> bool:
        """Choose the totals for a step, given the modules that it trains or infers with in the order of their calls.

        Return whether the step is the first of another model. That is so when the last module is a new one: what came
        before it may be a leftover of the old model, whereas a GAN's generator is followed by its discriminator.
        """
        latest = self.latest
        if not modules or not latest.count:
            return False
        # The earlier models that this step goes back to.
        returning = [totals for totals in self.earlier if any(module in totals.members for module in modules)]
        is_new_module = modules[-1] not in latest.members
        takes_turns = returning and latest.is_resumed  # the job goes back for the second time in a row
        if is_new_module and latest.is_established and not takes_turns:
            self.earlier = [*self.earlier, latest][-EARLIER_MODELS_KEPT:]
            self.latest = Totals(latest.number + 1)
            self.latest.members[modules[-1]] = 0
            self.latest.is_resumed = any(modules[-1] in totals.members for totals in returning)
            return True
        stays_separate = latest.is_resumed and not is_new_module  # it only matches its own earlier totals
        if returning and not stays_separate:
            self._merge_from(returning)
        return False

    def _merge_from(self, returning: list[Totals]) -> None:
        """Merge into the latest totals the first earlier model that is related to them, and all after it.

        A model is related if the job has returned to it, or if it shares a module with the latest.
        """
        latest = self.latest
        related = (totals for totals in self.earlier if totals in returning or totals.members.keys() & latest.members)
        first = self.earlier.index(next(related))
        for totals in self.earlier[first:]:
            latest.include(totals)
        del self.earlier[first:]
        latest.is_resumed = False
