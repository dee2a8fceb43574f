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
from .padding import PaddingCounter
from .spans import CallKind
from .steps import PAUSE_ON_GPU_S, Steps
from .totals import RECENT_STEPS, WARM_UP_STEPS, Totals

# Refreshing the facts goes over every layer and weight, which is slow. So each refresh comes at this many times the
# step count of the last, until they are MAX_STEPS_BETWEEN_REFRESHES steps apart.
REFRESH_GROWTH = 4
MAX_STEPS_BETWEEN_REFRESHES = 1024
MAX_EARLY_REFRESHES = 32  # a new kind of call triggers a refresh early, unless the job keeps making new ones
VALIDATION_S = 20  # in a job with an optimizer, passes before its first step count as validation for this long


class _IdentityReference(weakref.ref):  # type: ignore[type-arg]
    """A weak reference that is hashed and compared by its own identity, which still works after its target dies."""

    __hash__, __eq__ = object.__hash__, object.__eq__


class Findings:
    """Everything that the probe knows about this process: its steps, models, optimizers and memory."""

    def __init__(self) -> None:
        self.steps = Steps()
        # By the optimizer's id: a weak reference to it, and the number of the last step that used it.
        self.optimizers: dict[int, tuple[Any, int]] = {}
        self.out_of_memory_errors = 0
        # A model on a GPU gets its masks there, so they are also counted as they leave the loader.
        self.model_padding, self.loader_padding = PaddingCounter(), PaddingCounter()
        self.manual_samples: int | None = None
        self.latest_call: tuple[CallKind, Batch | None] | None = None  # set as it begins, since it may never return
        self.fault: str | None = None
        self._process_facts: dict[str, Any] = {}  # each model's own facts are with its totals
        self._memory: dict[str, int] = {}
        self._device: Any = None
        self._last_step_by_call: dict[CallKind, int] = {}  # only recent kinds of call
        # What `note_step_end` saw when it last ran:
        self._seen_totals, self._seen_step_count = self.steps.totals, 0
        self._has_counted_flops = False  # of at least one step
        self._last_refresh_step = self._early_refreshes = 0
        self._compiled_graphs = self._graphs_of_earlier_models = 0  # torch.compile's, at the last refresh
        self._first_refresh_s: float | None = None  # on the monotonic clock

    def note_step_end(self) -> bool:
        """Note the step that has just ended, if any, and return whether `refresh_facts` is due.

        That reads every weight and is slow. So it is due only in the warm-up, at growing intervals after it, when FLOPs
        are first counted, and when the job makes a new kind of model call.
        """
        steps, totals = self.steps, self.steps.totals
        if totals is self._seen_totals and totals.count == self._seen_step_count:
            return False
        if totals is not self._seen_totals:
            self._begin_model()
        self._seen_step_count = totals.count
        if totals.count == WARM_UP_STEPS:  # forget step 1, which includes the calls made before the loop began
            self._last_step_by_call = {}
        known_call_count = len(self._last_step_by_call)
        for call in steps.last_step.calls:
            self._last_step_by_call[call] = totals.count
        had_counted_flops, self._has_counted_flops = self._has_counted_flops, totals.flops.latest_work is not None
        steps_to_wait = min(self._last_refresh_step * (REFRESH_GROWTH - 1), MAX_STEPS_BETWEEN_REFRESHES)
        is_scheduled = totals.count <= WARM_UP_STEPS or totals.count >= self._last_refresh_step + steps_to_wait
        if is_scheduled or had_counted_flops != self._has_counted_flops:
            self._last_refresh_step = totals.count
            return totals.count > 0
        if known_call_count == len(self._last_step_by_call):
            return False
        self._early_refreshes += 1
        return self._early_refreshes <= MAX_EARLY_REFRESHES

    def _begin_model(self) -> None:
        """When the job moves to another model, restart the `refresh_facts` schedule and forget the old optimizers."""
        self._seen_totals, self._last_step_by_call = self.steps.totals, {}
        self._last_refresh_step = self._early_refreshes = 0
        if self._seen_totals.number > 1:  # it is not the process's first model
            self._graphs_of_earlier_models = self._compiled_graphs
            current = self.steps.last_step.optimizer  # a weak reference. It is kept, with its step number reset to 0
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
            self.note_step_end()

    def wants_inspection(self, call: CallKind) -> bool:
        """Say whether to watch this model call layer by layer, which finds its precision but is slow.

        That is done once after each `refresh_facts` and once more when training begins, separately for calls with
        gradients and without.
        """
        return bool(call.model.inspected_at.get(call.gradients) != (self._last_refresh_step, self.steps.training))

    def store_inspection(self, call: CallKind, inspection: LayerInspection, module: Any) -> None:
        """Store on the called model what watching it layer by layer found, and when that was.

        The results are its precisions and any reason why its FLOPs cannot be counted. Calls with gradients and without
        are kept apart.
        """
        model = call.model
        model.inspected_at[call.gradients] = (self._last_refresh_step, self.steps.training)
        model.precisions[call.gradients] = inspection.precisions(module)
        if inspection.problem:
            model.problems[call.gradients] = inspection.problem

    def refresh_facts(self, torch: Any) -> None:
        """Read the reported facts again from the recently used models and optimizers: weights, precision and settings.

        It must run in the job's own thread, while the gradients exist.
        """
        if torch is None:
            return
        self._first_refresh_s = self._first_refresh_s or monotonic()
        totals = self.steps.totals
        calls = self._recent_calls()
        optimizers = self._recent_optimizers()
        modules = _alive(model.owner for model in {call.model for call in calls})
        facts, device = describe_weights(torch, modules, optimizers)
        model_was_freed = not modules and (calls or not optimizers)
        if model_was_freed and "parameters" in totals.facts:  # keep the facts from when it was alive
            return
        self._device = device or self._device
        self._process_facts.update(runtime.settings(torch, self._device), **runtime.rank(torch))
        if self._device is not None:
            self._compiled_graphs = runtime.compiled_graphs()
            facts.update(device=self._device.type, compiled=self._is_compiled(modules))
            facts["precision"], facts["autocast"] = self._precision(torch, calls)
            if self._device.type != "cpu":
                self.steps.min_pause_s = PAUSE_ON_GPU_S
        totals.facts = {**totals.facts, **facts}
        totals.flops.problem = totals.flops.problem or self._flops_problem(calls)

    def _recent_calls(self) -> list[CallKind]:
        """Return the kinds of model call made in recent steps, and forget older ones.

        If there are none, return those of the unfinished step, or else the last call that began.
        """
        oldest_step = self.steps.count - RECENT_STEPS
        self._last_step_by_call = {call: step for call, step in self._last_step_by_call.items() if step >= oldest_step}
        calls = list(self._last_step_by_call or self.steps.current_pass.calls)
        if not calls and self.latest_call:
            call, _ = self.latest_call
            return [call]
        return calls

    def _recent_optimizers(self) -> list[Any]:
        """Forget the optimizers that have not stepped recently, and return those of the rest that are alive."""
        oldest_step = self.steps.count - RECENT_STEPS
        self.optimizers = {key: (ref, step) for key, (ref, step) in self.optimizers.items() if step >= oldest_step}
        return _alive(ref for ref, _ in self.optimizers.values())

    def _is_compiled(self, modules: list[Any]) -> bool:
        """Say whether torch.compile has made graphs for the current model, or it reuses an earlier model's."""
        if self._compiled_graphs > self._graphs_of_earlier_models:
            return True
        return self._compiled_graphs > 0 and any(map(has_compiled_part, modules))

    def _flops_problem(self, calls: list[CallKind]) -> str | None:
        """Return the reason why the observed matrix products do not add up to the model's FLOPs, or None if they do."""
        work, facts = self.steps.totals.flops.latest_work, self.steps.totals.facts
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
        """Return the precision that the model computes in, such as "bf16", and whether autocast chose it.

        It comes from the matrix products of the last observed step. Without those, or if the weights are quantized, it
        comes from inspecting the layers. None means unknown.
        """
        precision, autocast = _precision_of_layers(calls)
        convolves = any(call.model.convolves for call in calls)
        work = self.steps.totals.flops.latest_work
        if work and work.precision and precision not in QUANTIZED.values():
            if work.precision != precision:  # compiled code casts the weights, which the layers do not show
                # Those casts may be autocast's, so 16-bit products outside an autocast block make it unknown.
                autocast = (work.autocast or None) if work.precision in ("fp16", "bf16") else False
            precision, convolves = work.precision, work.mostly_convolves
        if precision == "fp32" and self._allows_tf32(torch, convolves):
            precision = "tf32"
        return precision, autocast

    def _allows_tf32(self, torch: Any, convolves: bool) -> bool:
        """Say whether fp32 work runs in TF32. Convolutions and matrix products each have their own setting."""
        if "tf32" not in self._process_facts:  # the device is not a CUDA GPU
            return False
        return runtime.convolves_in_tf32(torch, self._device) if convolves else bool(self._process_facts["tf32"])

    def read_memory(self, torch: Any) -> None:
        """Update the memory peaks. The job may reset torch's own, so the highest ever read is kept."""
        for name, value in runtime.memory(torch, self._device).items():
            self._memory[name] = max(value, self._memory.get(name, 0))

    def report(self, ended: bool) -> dict[str, Any]:
        """Return the facts and counts that this process reports to gputop. Unknown values are left out.

        `ended` says that this is the last report. A job that has an optimizer but has not trained yet may be validating
        first, so for `VALIDATION_S` its forward passes are not reported as inference steps.
        """
        steps, totals = self.steps, self.steps.totals
        facts = {
            "pid": os.getpid(),
            "fault": self.fault,
            **self._process_facts,
            **totals.facts,
            "model_number": totals.number,
        }
        counts: dict[str, Any] = {**self._memory, "out_of_memory_errors": self.out_of_memory_errors, "ended": ended}
        counts.update(self.model_padding.counts or self.loader_padding.counts)
        elapsed_s = monotonic() - self._first_refresh_s if self._first_refresh_s else 0
        may_be_validating = steps.has_optimizer and not ended and elapsed_s < VALIDATION_S
        first_batch = self._first_training_batch()
        if first_batch:
            facts.update(workload="train", batch_size=first_batch.size, batch_shape=first_batch.shape)
        elif steps.training or steps.job_marks_steps or not may_be_validating:
            facts.update(self._step_facts(totals))
            counts.update(_step_counts(totals))
            facts["earlier_models"] = [self._earlier_model_report(earlier) for earlier in steps.models.earlier]
        return {"facts": _without_unknowns(facts), "counts": _without_unknowns(counts)}

    def _earlier_model_report(self, totals: Totals) -> dict[str, Any]:
        """Return the facts and counts of a model that the job has moved on from."""
        facts = {**totals.facts, "model_number": totals.number, **self._step_facts(totals)}
        return _without_unknowns({**facts, **_step_counts(totals)})

    def _first_training_batch(self) -> Batch | None:
        """Return the batch of the first training forward pass while no step has followed it, and otherwise None.

        A job that runs out of memory at once then still reports its batch size.
        """
        steps = self.steps
        is_past_first_call = steps.training or steps.job_marks_steps or steps.last_step.has_training_call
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
        elif steps.last_step.forwards:
            facts["workload"] = "infer"
        batches = list(totals.batches)
        if not batches and self.latest_call:
            _, attempted_batch = self.latest_call
            batches = [attempted_batch] if attempted_batch else []
        facts["batch_size"] = size = _usual_value([batch.size for batch in batches]) or self.manual_samples
        facts["batch_shape"] = next((batch.shape for batch in reversed(batches) if batch.size == size), None)
        facts["accumulation_steps"] = _usual_value(list(totals.accumulations))
        steps_use_loader = totals.sums.get("data_wait_s") or not totals.timed_steps  # assumed during the warm-up
        if totals.loader and steps_use_loader:
            facts.update(
                {name: getattr(totals.loader, name) for name in ("workers", "pin_memory", "persistent_workers")}
            )
        facts["flops_per_step"], facts["flops_unknown_reason"] = totals.flops.per_step(totals.timed_steps)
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
    """Return a model's step counts and its sums of seconds, samples and tokens, for the report.

    A sum of 0 means that the activity was never seen, so it is left out as unknown. Only the paused and timed seconds
    can truly be 0.
    """
    sums = {name: round(value, 6) for name, value in totals.sums.items() if value or name in ("paused_s", "timed_s")}
    return {"steps": totals.count, "timed_steps": totals.timed_steps, **sums}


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
