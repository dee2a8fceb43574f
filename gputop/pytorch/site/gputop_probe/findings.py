"""What has been found out about the process, and the report that is made of it."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Iterable
from time import monotonic
from typing import Any

from . import runtime
from .batches import Batch
from .flops import Flops
from .models import Look, weigh
from .steps import PAUSE_ON_GPU_S, RECENT, WARM_UP_STEPS, Call, Steps

SURVEY_GROWTH = 4  # going over every layer and weight is slow, so it is done ever more seldom:
SURVEY_EVERY = 1024  # until it is this many steps apart
MAX_NEWCOMERS = 32  # a new model brings a survey forward, unless the job keeps making them
VALIDATION_S = 20  # where there is an optimizer, passes without it are taken for a first validation for this long


class Findings:
    def __init__(self) -> None:
        self.steps = Steps()
        self.flops = Flops()
        self.optimizers: dict[
            int, tuple[Any, int]
        ] = {}  # by id: a weak reference, and the step at which it last stepped
        self.out_of_memory_errors = 0
        self.told_samples: int | None = None
        self.attempt: tuple[Call, Batch | None] | None = None  # the latest call, which may never return
        self.fault: str | None = None
        self._facts: dict[str, Any] = {}
        self._memory: dict[str, int] = {}
        self._device: Any = None
        self._calls: dict[Call, int] = {}  # and the last step with each
        self._seen = (0, False)  # the count of steps, and whether they train
        self._surveyed = self._newcomers = 0
        self._first_s: float | None = None

    def is_due(self) -> bool:
        """Whether a step has just ended after which to survey."""
        steps, before = self.steps, self._seen
        self._seen = (steps.count, steps.training)
        if self._seen == before:
            return False
        if steps.count < before[0] or steps.training != before[1]:
            self._calls, self._surveyed = {}, 0
        if steps.count == WARM_UP_STEPS:  # the first step also has whatever ran before it
            self._calls = {}
        known = len(self._calls)
        for call in steps.last.elements:
            self._calls[call] = steps.count
        gap = min(self._surveyed * (SURVEY_GROWTH - 1), SURVEY_EVERY)
        if steps.count <= WARM_UP_STEPS or steps.count >= self._surveyed + gap:
            self._surveyed = steps.count
            return steps.count > 0
        self._newcomers += known < len(self._calls)
        return known < len(self._calls) and self._newcomers <= MAX_NEWCOMERS

    def stepped(self, optimizer: Any) -> None:
        if hasattr(optimizer, "param_groups") and hasattr(optimizer, "state"):
            self.optimizers[id(optimizer)] = weakref.ref(optimizer), self.steps.count

    def wants_look(self, call: Call) -> bool:
        """At each model, once between surveys."""
        return bool(call.model.looked_at.get(call.gradients) != (self._surveyed, self.steps.training))

    def looked(self, call: Call, look: Look, module: Any) -> None:
        call.model.looked_at[call.gradients] = (self._surveyed, self.steps.training)
        call.model.products[call.gradients] = look.products or look.from_outside(module)
        call.model.opaque = not look.products

    def survey(self, torch: Any) -> None:
        """In the job's own thread, while its gradients exist."""
        if torch is None:
            return
        self._first_s = self._first_s or monotonic()
        since = self.steps.count - RECENT
        self._calls = {call: step for call, step in self._calls.items() if step >= since}
        self.optimizers = {key: kept for key, kept in self.optimizers.items() if kept[1] >= since}
        calls: list[Any] = list(self._calls or self.steps.current.elements or (self.attempt or ())[:1])
        optimizers = _alive(reference for reference, _ in self.optimizers.values())
        modules = _alive(model.owner for model in {call.model for call in calls})
        facts, device = weigh(torch, modules, optimizers)
        if "parameters" in self._facts and not modules and (calls or not optimizers):  # the job has let go of them
            return
        self._device = device or self._device
        facts.update(runtime.settings(torch, self._device), **runtime.rank(torch))
        if self._device is not None:
            facts["compiled"] = runtime.has_compiled()
            facts.update({"precision": None, "autocast": None, **self._precision(torch, calls, facts)})
            if self._device.type != "cpu":
                self.steps.pause_s = PAUSE_ON_GPU_S
        self._facts = {**self._facts, **facts}

    def _precision(self, torch: Any, calls: list[Call], facts: dict[str, Any]) -> dict[str, Any]:
        products: Counter[tuple[str, bool]] = Counter()
        for call in [call for call in calls if call.gradients] or calls:
            seen, count = call.model.products.get(call.gradients, Counter()), self.flops.counts.get(call)
            if call.model.opaque and ("fp32", False) in seen:  # autocast may be turned on inside it
                if count and count.precisions:
                    seen = Counter({count.precisions.most_common(1)[0][0]: sum(seen.values())})
                elif facts["compiled"]:
                    return {}
            products.update(seen)
        if not products:
            return {}
        precision, autocast = products.most_common(1)[0][0]
        if precision == "fp32" and "tf32" in facts:
            convolves = self.flops.mostly_convolves(calls)
            if convolves is None:
                convolves = any(call.model.convolves for call in calls)
            if runtime.convolves_in_tf32(torch, self._device) if convolves else facts["tf32"]:
                precision = "tf32"
        return {"precision": precision, "autocast": autocast}

    def read_memory(self, torch: Any) -> None:
        """The job may reset torch's peaks, so the highest that was ever read is kept."""
        for name, value in runtime.memory(torch, self._device).items():
            self._memory[name] = max(value, self._memory.get(name, 0))

    def report(self, ended: bool) -> dict[str, Any]:
        steps = self.steps
        facts = {"pid": os.getpid(), "fault": self.fault, **self._facts}
        # The allocator also counts what cuDNN's benchmark tries, and recovers from.
        failed = 0 if facts.get("cudnn_benchmark") else self._memory.get("out_of_memory_errors", 0)
        errors = max(self.out_of_memory_errors, failed)
        counts: dict[str, Any] = {**self._memory, "out_of_memory_errors": errors, "ended": ended}
        validating = steps.has_optimizer and not ended and monotonic() - (self._first_s or monotonic()) < VALIDATION_S
        first = self._first_training_call()
        if first:
            facts.update(workload="train", batch_size=first.size, batch_shape=first.shape)
        elif steps.training or steps.manual or not validating:
            facts.update(self._step_facts())
            counts.update(self._step_counts())
        return {"facts": _known(facts), "counts": _known(counts)}

    def _first_training_call(self) -> Batch | None:
        """Its batch, if the job has got that far and no further, as when it runs out of memory."""
        steps = self.steps
        if self.attempt is None or steps.training or steps.manual or steps.last.learns or not steps.has_optimizer:
            return None
        call, batch = self.attempt
        return batch if call.gradients and call.training else None

    def _step_facts(self) -> dict[str, Any]:
        steps = self.steps
        facts: dict[str, Any] = {"workload": "train" if steps.training else "infer" if steps.last.forwards else None}
        batches = list(steps.batches) or list(filter(None, (self.attempt or (None, None))[1:]))
        facts["batch_size"] = size = _usual([batch.size for batch in batches]) or self.told_samples
        facts["batch_shape"] = next((batch.shape for batch in reversed(batches) if batch.size == size), None)
        facts["accumulation_steps"] = _usual(list(steps.accumulations))
        if steps.loader and (steps.sums.get("data_wait_s") or not steps.timed):
            facts.update(
                {name: getattr(steps.loader, name) for name in ("workers", "pin_memory", "persistent_workers")}
            )
        flops = self.flops.total(steps.elements if steps.timed else steps.last.elements, steps.training)
        facts["flops_per_step"] = flops and flops / (steps.timed or 1)
        return facts

    def _step_counts(self) -> dict[str, Any]:
        steps = self.steps
        # What was never seen to happen is unknown.
        sums = {name: round(value, 6) for name, value in steps.sums.items() if value or name in ("paused_s", "timed_s")}
        return {"steps": steps.count, "timed_steps": steps.timed, **sums}


def _alive(references: Iterable[Any]) -> list[Any]:
    return [held for held in (reference() for reference in references) if held is not None]


def _usual(values: list[int]) -> int | None:
    """The largest of the common ones: an epoch's last batch is short, and can be every second one."""
    tally = Counter(values)
    return max((value for value, times in tally.items() if 2 * times >= max(tally.values())), default=None)


def _known(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
