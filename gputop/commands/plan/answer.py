"""From the front to an answer: each layout's time and cost with their ranges, the pick, and what would fit."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from gputop.advisor.gpu_choice.pick import NEAR_FACTOR
from gputop.commands.plan.memory_fit import fits, layout_bytes
from gputop.commands.plan.nodes import Layout
from gputop.commands.plan.search import search
from gputop.commands.plan.space import Pins, Space
from gputop.commands.plan.step import Predictor
from gputop.commands.plan.uncertainty import Speed, speed
from gputop.estimate.memory.job import TrainingJob, ambiguous_fit_reason, flags_for
from gputop.estimate.ranges import Estimate

SHORTEST_SEQUENCE = 256
MOST_GPUS_SUGGESTED = 1024
START_S = 600  # assumed: to boot and load the model, for which nobody rents 64 GPUs to run for two minutes


class Question(NamedTuple):
    space: Space
    predictor: Predictor
    tokens: float
    budget_usd: float | None = None
    deadline_s: float | None = None
    run: Layout | None = None  # the one that calibrated the predictor
    notes: tuple[str, ...] = ()
    simulated: bool = False  # that run was
    asked: TrainingJob | None = None  # the job with what the user left open; the space holds its heaviest recipe


class Plan(NamedTuple):
    layout: Layout
    speed: Speed
    time_s: Estimate
    gpu_hours: Estimate
    cost_usd: Estimate | None
    needed_bytes: tuple[float, ...]  # on a GPU of each stage, with the margin
    fits: bool

    @property
    def spend(self) -> Estimate:
        return self.cost_usd or self.gpu_hours

    @property
    def splits_model(self) -> bool:
        """By tensor or pipeline parallelism, which few trainers offer."""
        return self.layout.recipe.gpus > self.layout.recipe.data


class Answer(NamedTuple):
    front: Sequence[Plan]  # from the soonest to the cheapest
    pick: Plan | None = None
    within_limits: bool = False  # or else the pick is the nearest
    too_large: Plan | None = None  # the layout that was pinned, if it does not fit
    remedies: tuple[str, ...] = ()  # flags, each of which would make something fit
    plain: Plan | None = None  # where the pick splits the model, that among the layouts that do not
    reason: str | None = None  # why the verdict is unknown: something fits only one way of what was left open

    @property
    def verdict(self) -> str:
        return "yes" if self.front else "unknown" if self.reason else "no"


def plan_of(question: Question, layout: Layout) -> Plan:
    predicted, shape = speed(question.predictor, layout, question.run), question.predictor.shape
    value, high, low = (question.tokens / rate for rate in predicted.tokens_per_s)

    def over_time(per_hour: float) -> Estimate:
        return Estimate(*(per_hour * seconds / 3600 for seconds in (value, low, high)))

    usd_per_hour = layout.usd_per_hour if question.space.in_dollars else None
    costs = over_time(layout.recipe.gpus), over_time(usd_per_hour) if usd_per_hour else None
    memory = tuple(layout_bytes(shape, layout)), fits(shape, layout)
    return Plan(layout, predicted, Estimate(value, low, high), *costs, *memory)


def excess(question: Question, time_s: float, spend: float) -> tuple[float, float]:
    """Over the deadline and over the budget, as factors."""
    return time_s / (question.deadline_s or inf), spend / (question.budget_usd or inf)


def answer(question: Question, layouts: Sequence[Layout]) -> Answer:
    """A pick that splits the model comes with one that does not."""
    space, pins = question.space, question.space.pins
    if not layouts:
        return _nothing_fits(question)
    found = _picked(question, layouts)
    if not (found.pick and found.pick.splits_model) or (pins.tensor or 1) * (pins.pipeline or 1) > 1:
        return found
    plain = search(space._replace(pins=pins._replace(tensor=1, pipeline=1)), question.predictor)
    return found._replace(plain=_picked(question, [point.layout for point in plain]).pick) if plain else found


def _nothing_fits(question: Question) -> Answer:
    space, asked = question.space, question.asked
    pinned = pinned_layout(space, question.predictor.shape.layers)
    found = Answer([], too_large=pinned and plan_of(question, pinned), remedies=tuple(_remedies(question)))
    if asked and asked.heavier and search(space._replace(job=asked.recipe), question.predictor, any_will_do=True):
        lighter = flags_for(asked.recipe, asked.open_settings)
        return found._replace(reason=ambiguous_fit_reason(asked), remedies=(lighter, *found.remedies))
    return found


def _picked(question: Question, layouts: Sequence[Layout]) -> Answer:
    """A deadline asks for the cheapest that meets it, and a budget alone for the soonest that it buys."""
    front = [plan_of(question, layout) for layout in layouts]
    over = {plan: max(excess(question, plan.time_s.value, plan.spend.value)) for plan in front}
    within = [plan for plan in front if over[plan] <= 1]
    if not within:
        return Answer(front, min(front, key=over.__getitem__))
    if question.deadline_s or question.budget_usd:
        return Answer(front, within[-1 if question.deadline_s else 0], True)
    paid = {plan: plan.spend.value * (1 + START_S / plan.time_s.value) for plan in front}
    near = [plan for plan in front if paid[plan] <= NEAR_FACTOR * min(paid.values())]
    return Answer(front, min(near, key=lambda plan: plan.splits_model), True)


def pinned_layout(space: Space, layers: int) -> Layout | None:
    """Where the card, their number and the micro-batch are given. What is not is taken to be off."""
    pins = space.pins
    if len(space.nodes) > 1 or not (pins.gpus and pins.batch):
        return None
    tensor, depth = pins.tensor or 1, pins.pipeline or 1
    data = pins.gpus // tensor // depth
    if not (batches := list(space.batches(data))):
        return None
    recipe = space.job._replace(
        batch=pins.batch,
        accumulation=batches[0][1],
        checkpointing=bool(pins.checkpointing),
        data=data,
        tensor=tensor,
        pipeline=depth,
        sharding=pins.sharding if pins.sharding and data > 1 else "ddp",
    )
    return Layout(recipe, space.nodes * depth, tuple((layers + depth - 1 - at) // depth for at in range(depth)))


def _changes(space: Space, asked: TrainingJob | None) -> Iterator[list[tuple[str, Space]]]:
    """Each kind of change, from its smallest step."""
    job, pins = space.job, space.pins

    def of_job(**changed: object) -> Space:
        return space._replace(job=job._replace(**changed))  # type: ignore[arg-type]

    if pins != Pins(gpus=pins.gpus):
        yield [("the batch, sharding and checkpointing left to the search", space._replace(pins=Pins(pins.gpus)))]
    if not space.pins.gpus:
        factors = [2**n for n in range(1, 8) if 2**n * space.widths()[-1] <= MOST_GPUS_SUGGESTED]
        yield [
            (
                f"--max-gpus {n * space.widths()[-1]}" if space.rented_sizes else f"{n} times as many nodes",
                space._replace(
                    nodes=tuple(node._replace(copies=n * node.copies) for node in space.nodes),
                    most_gpus=n * space.most_gpus,
                ),
            )
            for n in factors
        ]
    if job.mode == "train" and job.optimizer in ("adam", "adamw"):
        yield [("--optimizer adamw8bit", of_job(optimizer="adamw8bit"))]
    lengths = (job.seq_len >> n for n in (1, 2, 3, 4))
    yield [(f"--seq-len {n}", of_job(seq_len=n)) for n in lengths if n >= SHORTEST_SEQUENCE]
    lighter = {"train": ("lora", "qlora"), "lora": ("qlora",)}.get(job.mode, ())
    mixed = asked.recipe.mixed if asked else job.mixed  # frozen weights stay in 16 bits, unless the user says otherwise
    yield [(f"--mode {mode}", of_job(mode=mode, mixed=mixed)) for mode in lighter]


def _remedies(question: Question) -> Iterator[str]:
    for steps in _changes(question.space, question.asked):
        working = (words for words, space in steps if search(space, question.predictor, any_will_do=True))
        yield from filter(None, [next(working, None)])
