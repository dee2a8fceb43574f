"""What has been found out about the process, and the report that is made of it."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Iterable
from time import monotonic
from typing import Any

from . import runtime
from .attributes import instance_dict
from .batches import Batch
from .layers import LayerInspection
from .models import QUANTIZED, describe_weights, has_compiled_part
from .spans import CallKind
from .steps import PAUSE_ON_GPU_S, Steps
from .totals import RECENT, WARM_UP_STEPS, Totals

# A survey goes over every layer and weight, which is slow. So each comes at this many times the step count of the
# last, until they are MAX_SURVEY_GAP steps apart.
SURVEY_GROWTH = 4
MAX_SURVEY_GAP = 1024
MAX_EARLY_SURVEYS = 32  # a new kind of call triggers a survey early, unless the job keeps making new ones
VALIDATION_S = 20  # in a job with an optimizer, passes before its first step count as validation for this long


class _IdentityReference(weakref.ref):  # type: ignore[type-arg]
    """A weak reference that is hashed and compared by its own identity, which still works after its target dies."""

    __hash__, __eq__ = object.__hash__, object.__eq__


class Findings:
    """Everything that the probe knows about this process: its steps, models, optimizers and memory."""

    def __init__(self) -> None:
        self.steps = Steps()
        # By id: a weak reference, and the step at which it last stepped.
        self.optimizers: dict[int, tuple[Any, int]] = {}
        self.out_of_memory_errors = 0
        self.manual_samples: int | None = None
        self.latest_call: tuple[CallKind, Batch | None] | None = None  # set as it begins, since it may never return
        self.fault: str | None = None
        self._facts: dict[str, Any] = {}  # of the process; those of each model are with its totals
        self._memory: dict[str, int] = {}
        self._device: Any = None
        self._calls: dict[CallKind, int] = {}  # each recent kind of call, and the last step that made it
        # What `advance` saw when it last ran:
        self._totals, self._count = self.steps.totals, 0
        self._has_work = False  # some step's products had been counted
        self._last_survey_step = self._early_surveys = 0
        self._graphs = self._graphs_of_earlier_models = 0  # that torch.compile had made by the last survey
        self._first_survey_s: float | None = None  # on the monotonic clock

    def advance(self) -> bool:
        """Take in the step that has just ended, if any, and return whether a survey of the weights is due.

        One is due in the warm-up, at growing intervals, when FLOPs are first counted, and when a new kind of call
        appears.
        """
        steps, totals = self.steps, self.steps.totals
        if totals is self._totals and totals.count == self._count:
            return False
        if totals is not self._totals:
            self._begin_model()
        self._count = totals.count
        if totals.count == WARM_UP_STEPS:  # the first step also has whatever ran before it
            self._calls = {}
        known_calls = len(self._calls)
        for call in steps.last.calls:
            self._calls[call] = totals.count
        had_work, self._has_work = self._has_work, totals.flops.latest is not None
        gap = min(self._last_survey_step * (SURVEY_GROWTH - 1), MAX_SURVEY_GAP)
        is_scheduled = totals.count <= WARM_UP_STEPS or totals.count >= self._last_survey_step + gap
        if is_scheduled or had_work != self._has_work:
            self._last_survey_step = totals.count
            return totals.count > 0
        if known_calls == len(self._calls):
            return False
        self._early_surveys += 1
        return self._early_surveys <= MAX_EARLY_SURVEYS

    def _begin_model(self) -> None:
        """Restart the survey schedule for a new model, and forget the optimizers of the previous one."""
        self._totals, self._calls, self._last_survey_step, self._early_surveys = self.steps.totals, {}, 0, 0
        if self._totals.number > 1:
            self._graphs_of_earlier_models = self._graphs
            current = self.steps.last.optimizer
            self.optimizers = {key: (ref, 0) for key, (ref, _) in self.optimizers.items() if ref is current}

    def track_optimizer(self, optimizer: Any) -> Any:
        """Note that the optimizer has stepped, and return a weak reference to it, or None if it is no real optimizer.

        The same reference is returned for as long as the optimizer lives.
        """
        if "param_groups" not in instance_dict(optimizer):
            return None
        reference, _ = self.optimizers.get(id(optimizer), (None, 0))
        if reference is None or reference() is not optimizer:
            reference = _IdentityReference(optimizer)
        self.optimizers[id(optimizer)] = reference, self.steps.count
        return reference

    def ran_out_of_memory(self) -> None:
        """Count an out-of-memory error, and attribute it to the model that was called last."""
        self.out_of_memory_errors += 1
        if self.latest_call:
            call, _ = self.latest_call
            self.steps.record_out_of_memory(call)
            self.advance()

    def wants_inspection(self, call: CallKind) -> bool:
        """Say whether to inspect this call layer by layer.

        Each model is inspected once between surveys, with gradients and without, and again when training begins.
        """
        return bool(call.model.inspected_at.get(call.gradients) != (self._last_survey_step, self.steps.training))

    def store_inspection(self, call: CallKind, inspection: LayerInspection, module: Any) -> None:
        """Store what an inspection found with the model that it inspected."""
        model = call.model
        model.inspected_at[call.gradients] = (self._last_survey_step, self.steps.training)
        model.precisions[call.gradients] = inspection.precisions(module)
        if inspection.problem:
            model.problems[call.gradients] = inspection.problem

    def survey(self, torch: Any) -> None:
        """Update the facts about the weights, precision and settings.

        It must run in the job's own thread, while the gradients exist.
        """
        if torch is None:
            return
        self._first_survey_s = self._first_survey_s or monotonic()
        totals = self.steps.totals
        calls = self._recent_calls()
        optimizers = self._recent_optimizers()
        modules = _alive(model.owner for model in {call.model for call in calls})
        facts, device = describe_weights(torch, modules, optimizers)
        model_was_freed = not modules and (calls or not optimizers)
        if model_was_freed and "parameters" in totals.facts:  # keep the facts from when it was alive
            return
        self._device = device or self._device
        self._facts.update(runtime.settings(torch, self._device), **runtime.rank(torch))
        if self._device is not None:
            self._graphs = runtime.compiled_graphs()
            facts.update(device=self._device.type, compiled=self._is_compiled(modules))
            facts["precision"], facts["autocast"] = self._precision(torch, calls)
            if self._device.type != "cpu":
                self.steps.pause_s = PAUSE_ON_GPU_S
        totals.facts = {**totals.facts, **facts}
        totals.flops.problem = totals.flops.problem or self._flops_problem(calls)

    def _recent_calls(self) -> list[CallKind]:
        """Forget the calls of old steps, and return the rest, or else the calls in progress."""
        oldest_step = self.steps.count - RECENT
        self._calls = {call: step for call, step in self._calls.items() if step >= oldest_step}
        calls = list(self._calls or self.steps.current.calls)
        if not calls and self.latest_call:
            call, _ = self.latest_call
            return [call]
        return calls

    def _recent_optimizers(self) -> list[Any]:
        """Forget the optimizers that have not stepped recently, and return those of the rest that are alive."""
        oldest_step = self.steps.count - RECENT
        self.optimizers = {key: (ref, step) for key, (ref, step) in self.optimizers.items() if step >= oldest_step}
        return _alive(ref for ref, _ in self.optimizers.values())

    def _is_compiled(self, modules: list[Any]) -> bool:
        """Say whether torch.compile has made graphs for the current model, or it reuses an earlier model's."""
        if self._graphs > self._graphs_of_earlier_models:
            return True
        return self._graphs > 0 and any(map(has_compiled_part, modules))

    def _flops_problem(self, calls: list[CallKind]) -> str | None:
        """Return the reason why the observed products are not the model's arithmetic, if there is one."""
        work, facts = self.steps.totals.flops.latest, self.steps.totals.facts
        if work is None:
            return None
        if runtime.has_generated_product_kernels():
            return "torch.compile has written kernels of its own for products or attention, which gputop cannot see"
        if work.recomputes_in_compiled_code and facts.get("trainable_parameters") != facts.get("parameters"):
            return (
                "compiled code computes layers again and some weights are frozen, so its products cannot be told apart"
            )
        return next(filter(None, (call.model.problems.get(call.gradients) for call in calls)), None)

    def _precision(self, torch: Any, calls: list[CallKind]) -> tuple[str | None, bool | None]:
        """Return the precision of the observed products, or else of the layers, and whether autocast chose it."""
        precision, autocast = _precision_of_layers(calls)
        convolves = any(call.model.convolves for call in calls)
        work = self.steps.totals.flops.latest
        if work and work.precision and precision not in QUANTIZED.values():
            if work.precision != precision:  # compiled code casts the weights, which the layers do not show
                # For the same reason, 16-bit products outside an autocast block leave the answer unknown.
                autocast = (work.autocast or None) if work.precision in ("fp16", "bf16") else False
            precision, convolves = work.precision, work.mostly_convolves
        if precision == "fp32" and self._allows_tf32(torch, convolves):
            precision = "tf32"
        return precision, autocast

    def _allows_tf32(self, torch: Any, convolves: bool) -> bool:
        """Say whether fp32 work runs in TF32. Convolutions and matrix products each have their own setting."""
        if "tf32" not in self._facts:  # the device is not a CUDA GPU
            return False
        return runtime.convolves_in_tf32(torch, self._device) if convolves else bool(self._facts["tf32"])

    def read_memory(self, torch: Any) -> None:
        """Update the memory peaks. The job may reset torch's own, so the highest ever read is kept."""
        for name, value in runtime.memory(torch, self._device).items():
            self._memory[name] = max(value, self._memory.get(name, 0))

    def report(self, ended: bool) -> dict[str, Any]:
        """Return the facts and counts for the feed. Unknown values are left out."""
        steps, totals = self.steps, self.steps.totals
        facts = {"pid": os.getpid(), "fault": self.fault, **self._facts, **totals.facts, "model_number": totals.number}
        counts: dict[str, Any] = {**self._memory, "out_of_memory_errors": self.out_of_memory_errors, "ended": ended}
        elapsed_s = monotonic() - self._first_survey_s if self._first_survey_s else 0
        may_be_validating = steps.has_optimizer and not ended and elapsed_s < VALIDATION_S
        first_batch = self._first_training_batch()
        if first_batch:
            facts.update(workload="train", batch_size=first_batch.size, batch_shape=first_batch.shape)
        elif steps.training or steps.manual or not may_be_validating:
            facts.update(self._step_facts(totals))
            counts.update(_step_counts(totals))
            facts["earlier_models"] = [self._earlier_model_report(earlier) for earlier in steps.models.earlier]
        return {"facts": _without_unknowns(facts), "counts": _without_unknowns(counts)}

    def _earlier_model_report(self, totals: Totals) -> dict[str, Any]:
        """Return the facts and counts of a model that the job has moved on from."""
        facts = {**totals.facts, "model_number": totals.number, **self._step_facts(totals)}
        return _without_unknowns({**facts, **_step_counts(totals)})

    def _first_training_batch(self) -> Batch | None:
        """Return the batch of the first training call if the job has got no further, or else None.

        A job that runs out of memory at once then still reports its batch size.
        """
        steps = self.steps
        is_past_first_call = steps.training or steps.manual or steps.last.learns
        if self.latest_call is None or is_past_first_call or not steps.has_optimizer:
            return None
        call, batch = self.latest_call
        return batch if call.gradients and call.training else None

    def _step_facts(self, totals: Totals) -> dict[str, Any]:
        """Return the workload, batch size, loader settings and FLOPs of one model's steps."""
        steps = self.steps
        facts: dict[str, Any] = {"workload": None}
        if steps.training:
            facts["workload"] = "train"
        elif steps.last.forwards:
            facts["workload"] = "infer"
        batches = list(totals.batches)
        if not batches and self.latest_call:
            _, attempted_batch = self.latest_call
            batches = [attempted_batch] if attempted_batch else []
        facts["batch_size"] = size = _usual_value([batch.size for batch in batches]) or self.manual_samples
        facts["batch_shape"] = next((batch.shape for batch in reversed(batches) if batch.size == size), None)
        facts["accumulation_steps"] = _usual_value(list(totals.accumulations))
        if totals.loader and (totals.sums.get("data_wait_s") or not totals.timed):
            facts.update(
                {name: getattr(totals.loader, name) for name in ("workers", "pin_memory", "persistent_workers")}
            )
        facts["flops_per_step"], facts["flops_unknown_reason"] = totals.flops.per_step(totals.timed)
        return facts


def _precision_of_layers(calls: list[CallKind]) -> tuple[str | None, bool | None]:
    """Return the precision in which most weights are multiplied, and whether autocast chose it.

    Calls without gradients, such as a teacher model's, count only if there are no others.
    """
    weights: Counter[tuple[str, bool]] = Counter()
    for call in [call for call in calls if call.gradients] or calls:
        weights.update(call.model.precisions.get(call.gradients, ()))
    return weights.most_common(1)[0][0] if weights else (None, None)


def _step_counts(totals: Totals) -> dict[str, Any]:
    """Return a model's step counts and sums. A sum of 0 was never observed, so it is left out as unknown."""
    sums = {name: round(value, 6) for name, value in totals.sums.items() if value or name in ("paused_s", "timed_s")}
    return {"steps": totals.count, "timed_steps": totals.timed, **sums}


def _alive(references: Iterable[Any]) -> list[Any]:
    """Return the targets of the weak references that are still alive."""
    return [target for target in (reference() for reference in references) if target is not None]


def _usual_value(values: list[int]) -> int | None:
    """Return the largest of the values that occur at least half as often as the commonest.

    The plain mode would not do: an epoch's last batch is short, and in a tiny dataset that is every second batch.
    """
    tally = Counter(values)
    return max((value for value, times in tally.items() if 2 * times >= max(tally.values())), default=None)


def _without_unknowns(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
