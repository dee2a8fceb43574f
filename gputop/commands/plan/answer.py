"""Turn the Pareto front into an answer: each layout's time and cost with their ranges, and the one to recommend."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from gputop.advisor.gpu_choice.pick import NEAR_FACTOR
from gputop.commands.plan.layout import Layout
from gputop.commands.plan.memory_fit import fits, layout_bytes
from gputop.commands.plan.remedies import remedies
from gputop.commands.plan.request import PlanRequest
from gputop.commands.plan.search import FrontPoint, anything_fits, search
from gputop.commands.plan.search_space import SearchSpace
from gputop.commands.plan.uncertainty import SpeedEstimate, estimate_speed
from gputop.estimate.memory.job import ambiguous_fit_reason, flags_for
from gputop.estimate.ranges import Estimate

START_UP_S = 600  # assumed: to boot and load the model. It is why nobody rents 64 GPUs to run for two minutes


class Plan(NamedTuple):
    """One way to run the job on GPUs (its layout), with the time, cost and memory of the whole training run."""

    layout: Layout
    speed: SpeedEstimate
    time_s: Estimate
    gpu_hours: Estimate
    cost_usd: Estimate | None  # None where layouts are compared by GPU-hours
    needed_bytes: tuple[float, ...]  # on a GPU of each stage, with the margin
    fits: bool

    @property
    def spend(self) -> Estimate:
        """Return the cost by which plans are compared: dollars if there are prices, and else GPU-hours."""
        return self.cost_usd or self.gpu_hours

    @property
    def splits_model(self) -> bool:
        """Say whether the plan needs tensor or pipeline parallelism, which few trainers offer."""
        return self.layout.recipe.gpus > self.layout.recipe.data


class PlanAnswer(NamedTuple):
    """The result of `gputop plan`."""

    front: Sequence[Plan]  # the Pareto front of time and cost, the fastest first; empty if nothing fits
    pick: Plan | None = None  # the recommended plan
    within_limits: bool = False  # the pick meets the deadline and the budget; otherwise it comes nearest to them
    too_large: Plan | None = None  # the one layout that the flags describe, if it does not fit
    remedies: tuple[str, ...] = ()  # changes, each of which would make something fit
    data_parallel_pick: Plan | None = None  # if the pick splits the model, the best plan that does not
    reason: str | None = None  # why the verdict is unknown: it depends on a setting that the user did not give

    @property
    def verdict(self) -> str:
        """Return whether anything fits: "yes", "no" or "unknown"."""
        if self.front:
            return "yes"
        return "unknown" if self.reason else "no"


def _plan_of(request: PlanRequest, layout: Layout) -> Plan:
    """Estimate the time, cost and memory of the whole run on one layout."""
    speed, shape = estimate_speed(request.speed_model, layout, request.calibration_layout), request.speed_model.shape
    rate = speed.tokens_per_s
    time_s = Estimate(request.tokens / rate.value, low=request.tokens / rate.high, high=request.tokens / rate.low)

    def over_the_run(per_hour: float) -> Estimate:
        return Estimate(*(per_hour * seconds / 3600 for seconds in time_s))

    usd_per_hour = layout.usd_per_hour if request.space.in_dollars else None
    return Plan(
        layout,
        speed,
        time_s,
        gpu_hours=over_the_run(layout.recipe.gpus),
        cost_usd=over_the_run(usd_per_hour) if usd_per_hour else None,
        needed_bytes=tuple(layout_bytes(shape, layout)),
        fits=fits(shape, layout),
    )


def answer_request(request: PlanRequest, front: Sequence[FrontPoint]) -> PlanAnswer:
    """Recommend one plan (the "pick") from `front`, the Pareto front of time against cost.

    If it needs tensor or pipeline parallelism that the user did not ask for, also find the best data-parallel plan.
    """
    if not front:
        return _answer_when_nothing_fits(request)
    answer, fixed = _answer_with_pick(request, front), request.space.fixed
    user_asked_for_split = (fixed.tensor or 1) > 1 or (fixed.pipeline or 1) > 1
    if user_asked_for_split or not (answer.pick and answer.pick.splits_model):
        return answer
    data_parallel_space = request.space._replace(fixed=fixed._replace(tensor=1, pipeline=1))
    if data_parallel_front := search(data_parallel_space, request.speed_model):
        return answer._replace(data_parallel_pick=_answer_with_pick(request, data_parallel_front).pick)
    return answer


def _answer_with_pick(request: PlanRequest, front: Sequence[FrontPoint]) -> PlanAnswer:
    """Return the plans of the Pareto front, which runs from the fastest to the cheapest, and recommend one.

    With a deadline, that is the cheapest within the limits. With only a budget, it is the fastest within it, and with
    neither the best value. If no plan is within the limits, it is the one that exceeds them by the smallest factor.
    """
    plans = [_plan_of(request, point.layout) for point in front]

    def share_of_limits(plan: Plan) -> float:
        """Return the larger of the plan's time over the deadline and its cost over the budget."""
        return max(plan.time_s.value / (request.deadline_s or inf), plan.spend.value / (request.budget_usd or inf))

    within_limits = [plan for plan in plans if share_of_limits(plan) <= 1]
    if not within_limits:
        return PlanAnswer(plans, min(plans, key=share_of_limits))
    if request.deadline_s:
        return PlanAnswer(plans, within_limits[-1], within_limits=True)
    if request.budget_usd:
        return PlanAnswer(plans, within_limits[0], within_limits=True)
    return PlanAnswer(plans, _best_value(plans), within_limits=True)


def _best_value(plans: Sequence[Plan]) -> Plan:
    """Return the fastest of the plans that cost nearly the least, with start-up paid for too.

    `plans` has the fastest first. One that needs no tensor or pipeline parallelism is preferred.
    """
    spends = [plan.spend.value * (1 + START_UP_S / plan.time_s.value) for plan in plans]
    nearly_cheapest = [plan for plan, spend in zip(plans, spends) if spend <= NEAR_FACTOR * min(spends)]
    return next((plan for plan in nearly_cheapest if not plan.splits_model), nearly_cheapest[0])


def _answer_when_nothing_fits(request: PlanRequest) -> PlanAnswer:
    """Return the answer for a job that fits in memory nowhere, with the changes that would make it fit.

    The search assumed the heavier value of each setting that the user did not give, such as --mixed. If the job fits
    with the lighter values, the verdict is unknown and `reason` says why.
    """
    space, speed_model, job = request.space, request.speed_model, request.job
    layout = _fixed_layout(space, speed_model.shape.layers)
    answer = PlanAnswer([], too_large=_plan_of(request, layout) if layout else None, remedies=tuple(remedies(request)))
    if job.heavier and anything_fits(space._replace(job=job.recipe), speed_model):
        lighter_flags = flags_for(job.recipe, job.open_settings)
        return answer._replace(reason=ambiguous_fit_reason(job), remedies=(lighter_flags, *answer.remedies))
    return answer


def _fixed_layout(space: SearchSpace, layers: int) -> Layout | None:
    """Return the one layout that the flags describe, if they give the card, the GPUs and the micro-batch.

    Any other setting that they do not give is taken to be off.
    """
    fixed = space.fixed
    if len(space.nodes) > 1 or not (fixed.gpus and fixed.batch):
        return None
    tensor, depth = fixed.tensor or 1, fixed.pipeline or 1
    replicas = fixed.gpus // tensor // depth
    if (accumulation := dict(space.batches(replicas)).get(fixed.batch)) is None:
        return None
    recipe = space.job._replace(
        batch=fixed.batch,
        accumulation=accumulation,
        checkpointing=bool(fixed.checkpointing),
        data=replicas,
        tensor=tensor,
        pipeline=depth,
        sharding=fixed.sharding if fixed.sharding and replicas > 1 else "ddp",
    )
    even_split = tuple((layers + depth - 1 - position) // depth for position in range(depth))  # extra layers go first
    return Layout(recipe, space.nodes * depth, even_split)
