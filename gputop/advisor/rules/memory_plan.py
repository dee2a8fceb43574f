"""Share a job's spare GPU memory among the changes that need it, so that all the advice fits when taken together."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import combinations
from math import prod
from typing import NamedTuple

from gputop.advisor.advice import Advice, Confidence
from gputop.advisor.observation import Observation
from gputop.advisor.rules.batch_memory import BatchMemory
from gputop.advisor.rules.larger_batch import LargerBatch, choose_batch
from gputop.advisor.rules.obstacle import settings_obstacle, sizing_obstacle, waiting_evidence
from gputop.advisor.rules.setting_changes import (
    ATTENTION,
    FASTER_VALUES,
    QUANTIZATION,
    RULE_OF,
    costly_settings,
    speedup_of,
)
from gputop.estimate.ranges import Estimate
from gputop.units import gib


class MemoryPlan(NamedTuple):
    """The changes that together give the most speed in the memory that there is."""

    memory: BatchMemory  # its `changes` name the settings to change. Attention is among them only if others need it
    batch: LargerBatch | None  # None if no larger one fits beside those changes

    @property
    def batch_factor(self) -> float:
        return self.batch.factor if self.batch and self.batch.is_worthwhile else 1


@lru_cache(maxsize=1)  # several rules ask in turn
def memory_plan(observation: Observation, may_raise_batch: bool) -> MemoryPlan:
    """Return the fastest combination of changes that safely fits. Among equals it is the one with the fewest."""
    names = costly_settings(observation)
    subsets = (frozenset(subset) for size in range(len(names) + 1) for subset in combinations(names, size))
    memories = (BatchMemory(observation, changes) for changes in subsets)
    plans = [
        MemoryPlan(memory, choose_batch(observation, memory) if may_raise_batch else None)
        for memory in memories
        if not memory.changes or (memory.changes != {ATTENTION} and memory.fits())
    ]
    return max(plans, key=lambda plan: _speedup(observation, plan))


def _speedup(observation: Observation, plan: MemoryPlan) -> float:
    """Return the product of the speedups of a plan's changes. Attention's is left out, as it needs no memory."""
    batch_speedup = plan.batch.speedup.value if plan.batch and plan.batch.is_worthwhile else 1
    return batch_speedup * prod(speedup_of(observation, name).value for name in plan.memory.changes - {ATTENTION})


def _planned_bytes(plan: MemoryPlan) -> Estimate:
    """Return the memory that the job would use with all of the plan's changes."""
    estimate = plan.memory.at_factor(plan.batch_factor)
    assert estimate  # the plan fits, so the job's memory is known
    return Estimate(*map(round, estimate))


def plan_evidence(observation: Observation, plan: MemoryPlan) -> str:
    """Return a line of evidence on the memory that the job would use with all of the advised changes."""
    likely, _, most = map(gib, _planned_bytes(plan))
    has_several_changes = len(plan.memory.changes) + (plan.batch_factor > 1) > 1
    condition = "with all the changes advised" if has_several_changes else "with the change"
    return f"{condition}, ~{likely} of {gib(observation.available_bytes)} GiB would be used, and at most {most}"


def spend_memory_advice(
    observation: Observation, earlier: Mapping[str, Advice], name: str, title: str, what: str, action: str
) -> Advice | None:
    """Return the advice to turn off a setting that saves memory, or a remark on why it should stay.

    `name` is the setting's. `title` and `action` are the advice's, and `what` names the thing, as "Checkpointing" does.
    """
    rule, setting = RULE_OF[name], observation.settings.get(name)
    if setting is None or name not in costly_settings(observation):
        return None
    if obstacle := settings_obstacle(rule, observation, earlier):
        return obstacle
    if not observation.memory_peak_bytes or not observation.available_bytes:
        return Advice(rule, "info", f"{what} costs speed, but the room in memory is unknown", grade="job")
    is_batch_judged = "batch-size" not in observation.config.mute and not sizing_obstacle(rule, observation, earlier)
    plan = memory_plan(observation, is_batch_judged)
    memory = plan.memory
    evidence = [f"{what.lower()} is on ({setting.source}), and {memory.evidence[0]}"]
    if name not in memory.changes:
        return Advice(rule, "info", _why_it_stays(observation, name, what), tuple(evidence), grade="job")
    evidence += [plan_evidence(observation, plan), _basis(observation, memory), *waiting_evidence(earlier)]
    changes = {name: FASTER_VALUES[name]}
    if ATTENTION in memory.changes:
        changes[ATTENTION] = FASTER_VALUES[ATTENTION]
        action += " There is room only with sdpa in place of eager attention, so change both."
    return Advice(
        rule,
        "suggestion",
        title,
        tuple(evidence),
        action,
        observation.settings.paste(changes),
        confidence=_confidence(observation, memory),
        grade="job",
        suggest=changes,
        changes_results=name == QUANTIZATION,
        effect={"speedup": speedup_of(observation, name), "memory_bytes": _planned_bytes(plan)},
    )


def _why_it_stays(observation: Observation, name: str, what: str) -> str:
    """Return the title of the remark on a setting that the plan leaves as it is."""
    alone = BatchMemory(observation, frozenset({name}))
    if alone.fits():
        return f"{what} could go, but the other changes advised gain more from that memory"
    needed_bytes = alone.at_factor(1)
    if alone.knows_model and needed_bytes and needed_bytes.low > (observation.available_bytes or 0):
        return f"{what} is needed: without it the job would take ~{gib(needed_bytes.value)} GiB"
    return f"{what} costs speed, but it is not sure that the job fits without it"


def _basis(observation: Observation, memory: BatchMemory) -> str:
    """Return a line of evidence on what the predicted memory rests on."""
    model = observation.training_model
    if not (model and memory.knows_model):
        return "the model is unknown, so that allows for the worst case"
    source = "typical dimensions for the model's size" if model.shapes[0].assumed else "the model's config"
    if model.max_length:
        return f"that is computed from {source}, for samples of up to {model.max_length:,} tokens"
    return f"that is computed from {source}, for samples no longer than those so far"


def _confidence(observation: Observation, memory: BatchMemory) -> Confidence:
    """Return how sure the advice is. It is surest if the model's config and the length of the samples are known."""
    model = observation.training_model
    if not (model and memory.knows_model):
        return "low"
    return "high" if model.max_length and not model.shapes[0].assumed else "medium"
